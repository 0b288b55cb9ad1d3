"""Audit what a model relies on over a cohort, or explain the changes in the predictions of some series.

It needs only the scores file, and no model.
"""

import argparse
import shlex
from pathlib import Path

from fitlight.cli.outputs import check_output_files, save_figure
from fitlight.core.errors import FitlightError
from fitlight.io.files import write_atomically
from fitlight.reporting.page import render_page
from fitlight.reporting.result import open_scores
from fitlight.reporting.text.cohort import iterate_overview
from fitlight.reporting.text.story import build_step_stories, build_stories, format_series_heading, format_warnings
from fitlight.reporting.text.tables import escape_unprintable
from fitlight.results.data import ResultData
from fitlight.results.selection import find_output
from fitlight.results.series_view import SeriesView
from fitlight.results.statistics.audit import DEFAULT_THRESHOLD, Grouping, compute_audit


def run(args: list[str]) -> None:
    """Run `fitlight show` with the command-line arguments `args`."""
    parser = argparse.ArgumentParser("fitlight show", description=__doc__)
    parser.add_argument("scores", type=Path, help="a scores file")
    parser.add_argument("--series", nargs="+", metavar="ID", help="show these series instead of the cohort")
    parser.add_argument("--by", metavar="WHAT", help="compare groups: by label, by alarm, or by a static feature")
    parser.add_argument("--threshold", type=float, help="the minimum risk of an alarm, for --by alarm or --html (0.5)")
    parser.add_argument("--of", metavar="OUTPUT", help="the output to show; by default the one that changed most")
    parser.add_argument("--top", type=int, help="the number of rows (10); with --series, of steps to describe")
    parser.add_argument("--figure", type=Path, metavar="FILE", help="save the series' or the cohort's figure")
    parser.add_argument("--tensorboard", type=Path, metavar="FOLDER", help="add those figures to this log directory")
    parser.add_argument("--html", type=Path, metavar="FILE", help="save a page of --series, or of all series that fit")
    parser.add_argument("--table", type=Path, metavar="FILE", help="save a row per measurement, as .csv or .parquet")
    parser.add_argument("--overwrite", action="store_true", help="replace those files if they exist")
    config = parser.parse_args(args)
    with open_scores(config.scores) as result:
        result.find_rows(config.series or ())  # Raises for an unknown id, before anything is printed.
        if config.top is not None and config.top < 1:
            raise FitlightError(f"--top must be at least 1, got {config.top}")
        if config.series and (config.by or (config.figure and len(config.series) > 1)):
            raise FitlightError(f"--by takes no --series, and --figure at most one, got {len(config.series)} series")
        check_output_files(config.scores, config.figure, config.html, config.table, overwrite=config.overwrite)
        output = find_output(result.schema, config.of)
        if config.threshold is not None and config.by != "alarm":
            if not config.html:
                raise FitlightError(f"--threshold {config.threshold} has no effect without --by alarm or --html")
            compute_audit(result, output).group_series("alarm", config.threshold)  # Raises if the page would omit it.
        threshold = DEFAULT_THRESHOLD if config.threshold is None else config.threshold
        grouping = Grouping(config.by, threshold) if config.by else None
        if config.series:
            _show_series(config, result, output)
        else:
            _show_cohort(config, result, output, grouping)
        if config.tensorboard:
            from fitlight.reporting.plots.tensorboard_export import add_figures  # matplotlib is slow to import

            add_figures(
                config.tensorboard, result, config.series or (), not config.series, output, grouping, config.top
            )
            print(f"figures    tensorboard --logdir {shlex.quote(str(config.tensorboard))}")
        if config.html:
            html, series_count = render_page(result, config.series, output, config.by or "", threshold)
            with write_atomically(config.html, [config.scores]) as temporary_path:
                temporary_path.write_text(html, encoding="utf-8")
            print(f"page       {config.html}, with {series_count:,} of the {len(result):,} series")
        if config.table:
            result.export(config.table, config.series, output)
            print(f"table      {config.table}")


def _show_series(config: argparse.Namespace, result: ResultData, output: int | None) -> None:
    """Print the stories of `config.series`, and save the figure if `config.figure` is set."""
    paragraphs = [escape_unprintable(warning) for warning in format_warnings(result)]
    for series in (SeriesView(result, series_id, output) for series_id in config.series):
        lines = build_stories(series) if "level_step" in result or not config.top else []
        lines += build_step_stories(series, config.top) if config.top else []
        paragraphs.append("\n  ".join(map(escape_unprintable, [format_series_heading(series), *lines])))
    print("\n\n".join(paragraphs))
    if config.figure:
        from fitlight.reporting.plots.series import plot_series

        save_figure(plot_series(SeriesView(result, config.series[0], output)), config.figure, config.scores)


def _show_cohort(config: argparse.Namespace, result: ResultData, output: int | None, grouping: Grouping | None) -> None:
    """Print the cohort's overview, and save the figure if `config.figure` is set."""
    cohort_audit = compute_audit(result, output) if "level_value" in result or grouping else None
    groups = cohort_audit.group_series(*grouping) if cohort_audit and grouping else {}
    print("\n\n".join(iterate_overview(result, cohort_audit, groups, config.top or 10, output)))
    if config.figure:
        from fitlight.reporting.plots.cohort import plot_cohort

        save_figure(plot_cohort(result, output, groups, config.top), config.figure, config.scores)
