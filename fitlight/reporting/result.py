"""The public `Result`, which explainers return and `open_scores` reads from a file."""

import io
from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Columns
from fitlight.io.files import check_output_path, write_atomically
from fitlight.reporting.text.story import (
    CAVEAT,
    build_main_story,
    build_stories,
    format_series_heading,
    format_warnings,
)
from fitlight.reporting.text.tables import escape_unprintable
from fitlight.results import tidy_table
from fitlight.results.data import ResultData
from fitlight.results.layout import LAYOUT
from fitlight.results.selection import find_features, find_output, select_arrays
from fitlight.results.series_view import SeriesView
from fitlight.results.statistics.audit import compute_audit
from fitlight.results.time_axis import TimeRange, build_time_attributes

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure

SeriesId = str | int
OutputKey = str | int | None
MAX_DISPLAYED_SERIES = 5


class Result(ResultData):
    """Scores with their ids, units and times, in memory or in a file. The arrays are those of the scores file.

    `result["direction"]` and `result.direction` both return an array. The arrays of a file are lazy: slice them to
    read them. The methods share these arguments:

    - `series` is an id, as in `ids`.
    - `time` is a pair `(first, last)` of the data's original times, both inclusive.
    - `features` are names or indices.
    - `output` is a name or an index. For one series, it defaults to the output whose prediction changed most.

    Plots are matplotlib figures, which a notebook displays and `savefig` saves.

    Example:
        >>> import fitlight
        >>> with fitlight.open_scores("scores.h5") as result:
        ...     selection = result.select(result.ids[:2], time=(3, 6))
        >>> selection.scores.shape, selection.to_frame()["time"].unique().tolist()
        ((2, 4, 3), [3.0, 4.0, 5.0, 6.0])
    """

    def __getattr__(self, name: str) -> Any:
        if name in LAYOUT and "attrs" in vars(self) and name in self:
            return self[name]
        raise AttributeError(f"{self.name} has no {name}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the scores file, if the result has one."""
        getattr(self.arrays, "close", lambda: None)()

    def select(
        self,
        series: SeriesId | Sequence[SeriesId] | None = None,
        *,
        time: TimeRange | None = None,
        features: Columns | str | None = None,
    ) -> "Result":
        """Return some series, times and features as a result in memory. An omitted argument selects all.

        A selection of times or features has no stories, as their attributions would no longer sum to the change in the
        prediction. To keep the stories, pass `time` and `features` to `plot` instead.
        """
        series_ids = [series] if isinstance(series, str | int | np.integer) else series
        selection = Result(
            *select_arrays(self, None if series_ids is None else self.find_rows(list(series_ids)), time, features)
        )
        selection.source_files = self.source_files
        return selection

    def table(self, series: Sequence[SeriesId] | None = None) -> dict[str, np.ndarray]:
        """Return a tidy table of `series`, or of all series, as a dict of columns with one row per measurement."""
        return self._build_table(series, all_columns=False)

    def export(self, path: str | Path, series: Sequence[SeriesId] | None = None, output: OutputKey = None) -> None:
        """Stream the rows of `table` to a .csv or .parquet file, without holding them in memory.

        With `output`, the columns of the other outputs are omitted.
        """
        blocks = self._iterate_table_blocks(series, all_columns=False, output=find_output(self.schema, output))
        tidy_table.export_table(blocks, self.schema, Path(path), self.source_files)

    def _build_table(self, series: Sequence[SeriesId] | None, all_columns: bool) -> dict[str, np.ndarray]:
        blocks = list(self._iterate_table_blocks(series, all_columns))
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}

    def _iterate_table_blocks(
        self, series: Sequence[SeriesId] | None, all_columns: bool, output: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield the tidy table's columns in blocks of series. `all_columns` adds those that only `to_frame` has."""
        candidates = (
            "series",
            "start_time",
            "values",
            "scores",
            *tidy_table.PER_OUTPUT_ARRAYS,
            *(tidy_table.DATA_FRAME_ARRAYS if all_columns else ()),
        )
        names = [name for name in candidates if name in self]
        for block in self.iterate_blocks(*names, rows=None if series is None else self.find_rows(series)):
            yield tidy_table.build_columns(dict(zip(names, block, strict=True)), self.schema, all_columns, output)

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per measurement, with its scores, its attribution in its episode, the label and statics."""
        frame = tidy_table.to_arrow_table(self._build_table(None, all_columns=True), self.schema).to_pandas()
        frame.attrs = {"method": self.method, "warnings": self.warnings}
        return frame.astype({"series": "int64"}) if self.schema.reading.get("whole_ids") else frame

    def to_xarray(self) -> "xr.Dataset":
        """Return all arrays as an xarray data set.

        The coordinate `own_time` holds the original times of each series. So does `time` if all series start together.
        Otherwise `time` is relative to the first step. Numeric times have the CF attribute `units`.
        """
        import xarray as xr

        steps = np.arange(self["scores"].shape[1])
        series_times = np.stack([self.get_time_axis(series_id).get_times(steps) for series_id in self.ids])
        coordinates = {
            "series": self.ids,
            "time": series_times[0] if (series_times == series_times[0]).all() else steps * self.schema.step,
            "own_time": (("series", "time"), series_times),
            "feature": self.schema.names,
            "unit": ("feature", [feature.unit for feature in self.schema.features]),
            "output": list(self.schema.outputs),
            **({"subset": self.subsets} if self.subsets else {}),
        }
        arrays = {
            name: (axes, self.read_array(name)) for name, axes in LAYOUT.items() if name in self and name != "series"
        }
        dataset = xr.Dataset(arrays, coordinates, self.attrs)
        for name in ("time", "own_time"):
            if dataset[name].dtype.kind not in "mM":  # xarray sets the units of timestamps and durations on writing.
                dataset[name].attrs.update(build_time_attributes(self.schema))
        return dataset

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write a scores file, which `open_scores` and `fitlight show` read. Replacing a file needs `overwrite`."""
        from fitlight.results.storage.scores_file import write_scores_file

        check_output_path(path := Path(path).expanduser(), overwrite)
        write_scores_file(self, path)

    def save_page(self, path: str | Path, overwrite: bool = False) -> int:
        """Write the offline HTML report, and return the number of series that fit within its size limit."""
        from fitlight.reporting.page import render_page

        check_output_path(path := Path(path).expanduser(), overwrite)
        html, series_count = render_page(self)
        with write_atomically(path, self.source_files) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8")
        return series_count

    def story(self, series: SeriesId, output: OutputKey = None) -> str:
        """Describe the rises and falls of one series' prediction, and their main causes."""
        view = self._get_series_view(series, output)
        return "\n".join(
            map(
                escape_unprintable,
                [*format_warnings(self), format_series_heading(view), *(f"  {line}" for line in build_stories(view))],
            )
        )

    def ranking(self, output: OutputKey = None) -> "pd.DataFrame":
        """Rank the features by how much the model relies on them.

        Returns:
            One row per `feature` and `kind` of attribution of `Why`. `mean size` is the mean absolute attribution, and
            `low` and `high` bound its 95% confidence interval over patients.
        """
        import pandas as pd

        model_audit = compute_audit(self, find_output(self.schema, output))
        mean, margin = model_audit.estimate_reliance(np.ones(len(self)))
        return pd.DataFrame(
            {
                "feature": model_audit.names,
                "kind": model_audit.kinds,
                "mean size": mean,
                "low": (mean - margin).clip(0),
                "high": mean + margin,
            }
        )

    def plot(
        self,
        series: SeriesId | None = None,
        *,
        time: TimeRange | None = None,
        features: Columns | str | None = None,
        output: OutputKey = None,
    ) -> "Figure":
        """Plot the stories, prediction, attributions and scores of one series. Without `series`, plot the cohort."""
        from fitlight.reporting.plots.cohort import plot_cohort
        from fitlight.reporting.plots.series import plot_series

        if series is not None:
            return plot_series(self._get_series_view(series, output), time, self._find_feature_indices(features))
        selection = self if time is None and features is None else self.select(time=time, features=features)
        return plot_cohort(selection, find_output(self.schema, output))

    def plot_waterfall(
        self, series: SeriesId, episode: int | None = None, *, output: OutputKey = None, top: int = 10
    ) -> "Figure":
        """Plot the attributions of `Why` for one series as a waterfall chart.

        Args:
            series: The id of the series.
            episode: The number of a rise or fall, starting at 1. By default the chart runs from a typical patient's
                prediction to that of this series.
            output: The name or index of an output. By default the one whose prediction changed most.
            top: The maximum number of attributions that get a bar of their own.
        """
        from fitlight.reporting.plots.waterfall import plot_waterfall

        view = self._get_series_view(series, output)
        if (level := view.get_level()) is None:
            raise FitlightError(
                f"{self.name} has no attributions of Why, which a waterfall needs: explain with why=True"
            )
        episodes = view.get_episodes()
        if episode is not None and not 1 <= episode <= len(episodes):
            raise FitlightError(
                f"episode must be from 1 to the episode count of series {series}, {len(episodes)}, got {episode}"
            )
        return plot_waterfall(
            episodes[episode - 1] if episode else level, top, f"Series {series}, ", format_warnings(self)
        )

    def plot_ranking(
        self, by: str | None = None, *, output: OutputKey = None, top: int = 15, threshold: float = 0.5
    ) -> "Figure":
        """Plot the features that the model relies on most.

        Args:
            by: The grouping of series to compare: `label`, `alarm`, or the name of a static feature.
            output: The name or index of an output.
            top: The maximum number of rows.
            threshold: The alarm threshold on the prediction, for `by="alarm"`.
        """
        from fitlight.reporting.plots.cohort import plot_cohort_ranking

        return plot_cohort_ranking(self, find_output(self.schema, output), by, top, threshold)

    def plot_effect(self, feature: str | int, *, output: OutputKey = None) -> "Figure":
        """Plot the values of `feature` against their effect on the prediction, over the cohort."""
        from fitlight.reporting.plots.effect import plot_effect

        return plot_effect(self, find_features(self.schema, [feature])[0], find_output(self.schema, output))

    def plot_signal(
        self,
        series: SeriesId,
        features: Columns | str | None = None,
        *,
        time: TimeRange | None = None,
        output: OutputKey = None,
    ) -> "Figure":
        """Plot the readings of one series as lines coloured by score. By default, plot its top four features."""
        from fitlight.reporting.plots.signal import plot_signal

        return plot_signal(self._get_series_view(series, output), time, self._find_feature_indices(features))

    def plot_beside(
        self,
        other: "Result",
        series: SeriesId,
        *,
        time: TimeRange | None = None,
        features: Columns | str | None = None,
        output: OutputKey = None,
    ) -> "Figure":
        """Plot the scores of one series in this result and in `other`, side by side."""
        from fitlight.reporting.plots.comparison import plot_comparison

        view = self._get_series_view(series, output)
        return plot_comparison(
            view, other._get_series_view(series, view.output), time, self._find_feature_indices(features)
        )

    def _get_series_view(self, series: SeriesId, output: OutputKey) -> SeriesView:
        return SeriesView(self, series, find_output(self.schema, output))

    def _find_feature_indices(self, features: Columns | str | None) -> list[int] | None:
        return None if features is None else find_features(self.schema, features)

    def _format_summary(self) -> str:
        return (
            "{:,} series × {:,} steps × {:,} features".format(*self["scores"].shape) + f", explained by {self.method}"
        )

    def _can_display(self) -> bool:
        """Return whether the arrays can be summarised. A closed HDF5 file is falsy."""
        return bool(self.arrays)

    def __repr__(self) -> str:
        if not self._can_display():
            return f"<{type(self).__name__} of {self.attrs.get('method')}>"
        return "\n".join([f"<{type(self).__name__}: {self._format_summary()}>", *format_warnings(self)])

    def _repr_html_(self) -> str | None:
        if not self._can_display():
            return None
        self.plot_ranking(top=8).savefig(png_buffer := io.BytesIO(), format="png")
        rows = [
            f"<tr><th>{escape(series_id)}</th>"
            f"<td style='text-align: left'>{escape(build_main_story(self._get_series_view(series_id, None)))}</td></tr>"
            for series_id in self.most_moved(MAX_DISPLAYED_SERIES)
        ]
        return (
            f"<div class='tex2jax_ignore mathjax_ignore'><p><b>{escape(self._format_summary())}.</b> {CAVEAT}</p>"
            + "".join(f"<p style='color: #c0392b'>{escape(line)}</p>" for line in format_warnings(self))
            + "<img alt='The features, ranked' "
            + f"src='data:image/png;base64,{b64encode(png_buffer.getvalue()).decode()}'>"
            + f"<p>The series that moved most:</p><table>{''.join(rows)}</table></div>"
        )


def open_scores(path: str | Path) -> Result:
    """Open a scores file for reading. Use the result in a `with` block, or `close` it.

    Args:
        path: A file written by `fitlight predict`, a `ScoresWriter` or `Result.save`.

    Example:
        >>> import fitlight
        >>> with fitlight.open_scores("scores.h5") as result:
        ...     series_id = result.most_moved(1)[0]
        ...     result.series(series_id)["scores"].shape  # [time, feature]
        (12, 3)
    """
    from fitlight.results.storage.scores_file import open_scores_file

    file = open_scores_file(path := Path(path).expanduser())
    result = Result(file, file.attrs)
    result.name = str(path)
    result.source_files = [path.resolve()]
    return result
