"""Export of figures to TensorBoard event files."""

import io
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from fitlight.core.errors import FitlightError
from fitlight.io.files import write_atomically
from fitlight.reporting.plots.cohort import plot_cohort
from fitlight.reporting.plots.series import plot_series
from fitlight.results.data import ResultData
from fitlight.results.series_view import SeriesView
from fitlight.results.statistics.audit import Grouping, compute_audit

MAX_OUTPUT_FIGURES = 10
"""The maximum number of outputs that get a separate cohort figure."""


def write_figures(log_directory: Path, figures: Iterable[tuple[str, Figure]], source_files: Sequence[Path]) -> None:
    """Write (tag, figure) pairs to one new event file, with permissions no wider than those of `source_files`.

    `SummaryWriter` is avoided because it writes in a thread, where a full disk raises an exception that is not handled.
    """
    path = log_directory / f"events.out.tfevents.{time.time():.0f}.figures.{uuid.uuid4().hex[:8]}"
    with write_atomically(path, source_files) as temporary_path, temporary_path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for tag, figure in figures:
            figure.savefig(png := io.BytesIO(), format="png", pil_kwargs={"compress_level": 1})
            event = Event(wall_time=time.time())
            image = event.summary.value.add(tag=tag).image
            image.width, image.height = figure.canvas.get_width_height()
            image.encoded_image_string = png.getvalue()
            writer.write(event.SerializeToString())


def add_figures(
    log_directory: Path,
    result: ResultData,
    series_ids: Sequence[str],
    include_cohort: bool,
    output: int | None = None,
    grouping: Grouping | None = None,
    top: int | None = None,
) -> None:
    """Write a figure for each of `series_ids` to `log_directory`, and the cohort figures if `include_cohort` is set.

    `grouping` selects the groups that the cohort figures compare, and `top` is their maximum number of rows.
    """
    figures = _generate_figures(result, series_ids, include_cohort, output, grouping, top)
    write_figures(log_directory, figures, result.source_files)


def _generate_figures(
    result: ResultData,
    series_ids: Sequence[str],
    include_cohort: bool,
    output: int | None,
    grouping: Grouping | None,
    top: int | None,
) -> Iterator[tuple[str, Figure]]:
    """Yield (tag, figure) pairs. TensorBoard shows one image per tag, so a tag includes what selects its figure."""
    stem = Path(result.name).stem
    source = f"by {result.method}" if stem == "scores" else f"by {result.method} in {_escape_tag(stem)}"
    output_names = [_escape_tag(name) for name in result.schema.outputs]
    suffix = "" if output is None else f", for {output_names[output]}"
    if include_cohort:
        grouping_suffix = f", grouped by {_escape_tag(grouping.describe_groups())}" if grouping else ""
        groups = compute_audit(result, output).group_series(*grouping) if grouping else {}
        yield f"cohort/{source}{suffix}{grouping_suffix}", plot_cohort(result, output, groups, top)
        if result.output_scores_name and output is None:
            for index, name in enumerate(output_names[:MAX_OUTPUT_FIGURES]):
                try:
                    groups = compute_audit(result, index).group_series(*grouping) if grouping else {}
                except FitlightError:  # This output has fewer than two groups.
                    continue
                yield f"cohort/{source}, for {name}{grouping_suffix}", plot_cohort(result, index, groups, top)
    for number, series_id in enumerate(series_ids, 1):
        yield (
            f"series/{number:02d} id {_escape_tag(series_id)} {source}{suffix}",
            plot_series(SeriesView(result, series_id, output)),
        )


def _escape_tag(text: str) -> str:
    """Percent-encode slashes, which would start a tag group, angle brackets and unprintable characters."""
    return "".join(quote(char, safe="") if char in "/<>" or not char.isprintable() else char for char in text)
