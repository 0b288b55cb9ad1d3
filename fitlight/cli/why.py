"""Attribute the change of one series' prediction between two times, or its difference from a typical patient's.

The model is run again. It and its data are located through the scores file.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from fitlight.cli.outputs import check_output_files, save_figure
from fitlight.cli.workspace_restoration import restore_workspace
from fitlight.core.errors import FitlightError
from fitlight.explainers.why import Why
from fitlight.reporting.result import open_scores
from fitlight.reporting.text.attribution import describe_attribution, format_terms_table
from fitlight.reporting.text.story import format_warnings
from fitlight.reporting.text.tables import escape_unprintable
from fitlight.results.selection import find_output
from fitlight.results.series_view import SeriesView

PREDICTION_TOLERANCE = 1e-3
"""The relative and absolute tolerance between the restored model's prediction and the stored one."""


def run(args: list[str]) -> None:
    """Run `fitlight why`, with the `Why` settings that the scores file records."""
    parser = argparse.ArgumentParser("fitlight why", description=__doc__)
    parser.add_argument("scores", type=Path, help="a scores file of fitlight predict")
    parser.add_argument("--series", required=True, metavar="ID", help="the id of the series")
    parser.add_argument(
        "--from", dest="start", metavar="TIME", help="a time of the data; by default the baseline is a typical patient"
    )
    parser.add_argument("--to", dest="end", metavar="TIME", help="by default the series' last step")
    parser.add_argument("--of", metavar="OUTPUT", help="the output to explain; by default the one that changed most")
    parser.add_argument("--top", type=int, default=10, help="the number of contributions to list (10)")
    parser.add_argument("--figure", type=Path, metavar="FILE", help="save the waterfall plot")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument("--blackbox", type=Path, metavar="FILE", help="the checkpoint or weights, if they have moved")
    config = parser.parse_args(args)
    with open_scores(config.scores) as scores:
        series = SeriesView(scores, config.series)
        output_index = find_output(scores.schema, config.of)
        check_output_files(config.scores, config.figure, overwrite=config.overwrite)
        step_count = len(series.prediction)
        start = None if config.start is None else series.time_axis.find_step(config.start, step_count)
        end = step_count - 1 if config.end is None else series.time_axis.find_step(config.end, step_count)
        if start is not None and start >= end:
            raise FitlightError(f"--from must be at least a step before --to, got the steps {start} and {end}")
        if config.top < 1:
            raise FitlightError(f"--top must be at least 1, got {config.top}")
        workspace = restore_workspace(config.scores, scores.attrs, config.blackbox)
        settings = json.loads(scores.attrs.get("why", "{}"))

    data = workspace.data
    rows = np.flatnonzero(data.cohort.ids == config.series)
    batch = data.cohort.get_batch(rows, data.scaling) if len(rows) else None
    if batch is None or batch.raw is None or not np.array_equal(batch.raw[0], series.arrays["values"], equal_nan=True):
        raise FitlightError(f"series {config.series} is missing from the data, or differs from that in {config.scores}")
    why = Why(background=workspace.why_background, **workspace.model_arguments, **settings)
    parts = why.explain(
        batch.values, measured=batch.measured, start=start, end=end, raw=batch.raw, schema=series.schema
    )
    if not np.allclose(parts.after[0], series.prediction[end], rtol=PREDICTION_TOLERANCE, atol=PREDICTION_TOLERANCE):
        raise FitlightError(f"the model no longer reproduces the predictions in {config.scores}")
    attribution = replace(parts.get_attribution(0, output_index), time_axis=series.time_axis)
    title = f"Series {config.series}, "
    for caution in format_warnings(scores):
        print(escape_unprintable(caution))
    print(
        f"{escape_unprintable(title + describe_attribution(attribution))}\n\n"
        f"{format_terms_table(attribution, config.top)}"
    )
    if config.figure:
        from fitlight.reporting.plots.waterfall import plot_waterfall  # matplotlib is slow to import

        save_figure(
            plot_waterfall(attribution, config.top, title, format_warnings(scores)), config.figure, config.scores
        )
