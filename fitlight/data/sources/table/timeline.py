"""Assignment of a table's rows to the time steps of their series."""

from collections.abc import Callable

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.cohort import check_cohort_size
from fitlight.data.sources.table.rows import SortedRows
from fitlight.data.sources.table.source import TableSource
from fitlight.data.sources.table.times import floor_steps

DEFAULT_MAX_GAP_STEPS = 72
"""The default limit on consecutive empty steps. For timestamps and durations, the limit is at least one day."""


class Timeline:
    """The time steps of every series. Step k covers [start + k × step length, start + (k + 1) × step length).

    A series extends from its start to its last row before its end. Without such a row, its length is 0. The default
    start is the last wall-clock multiple of the step length that is not after its first row.

    Args:
        source: The table and its options.
        find_ignored_rows: A function that returns the indices of a partition's rows that must not extend a series.

    Attributes:
        starts: [series]: the start time.
        ends: [series]: the exclusive end time.
        utc_offsets: [series]: the UTC offset of the first row, in seconds.
        lengths: [series]: the number of steps.
    """

    def __init__(self, source: TableSource, find_ignored_rows: Callable[[int], np.ndarray]) -> None:
        self.source = source
        self.starts = source.read_boundaries(source.options.start, "start")
        self.ends = source.read_boundaries(source.options.end, "end")
        default_max_gap = max(DEFAULT_MAX_GAP_STEPS, 86400 / source.step_length if source.times.in_seconds else 0)
        self.max_gap = default_max_gap if source.options.max_gap is None else source.options.max_gap
        if source.windows:
            if source.options.start is not None:
                raise FitlightError(
                    f"{format_option('start')} requires {format_option('id')}: a recording is split from its first row"
                )
            self.starts[:] = source.windows.starts
            self.max_gap = np.inf
        self.utc_offsets = np.zeros(len(source.ids))
        # The lengths are floats until `check_cohort_size` has passed, because integers could overflow.
        self.lengths: np.ndarray = np.zeros(len(source.ids))
        for partition in range(len(source.rows.partitions)):
            self._compute_extents(partition, find_ignored_rows(partition))
        if not self.lengths.any():
            raise FitlightError(f"no row has a time in {source.time_name!r} between its series' start and end")
        check_cohort_size(self.lengths, 1)
        self.lengths = self.lengths.astype(np.int64)

    def get_step_indices(self, rows: SortedRows, partition: int) -> np.ndarray:
        """Return each row's index into the concatenated steps of the partition's series, shaped [row].

        It is -1 for a row without a time, or outside its series.
        """
        series_slice = rows.partitions[partition]
        series = rows.get_series_indices(partition)
        times = rows.load_times(partition)
        lengths = self.lengths[series_slice]
        steps = self._count_steps(times - self.starts[series_slice][series])
        is_inside = (steps >= 0) & (steps < lengths[series]) & (times < self.ends[series_slice][series])
        return np.where(is_inside, (np.cumsum(lengths) - lengths)[series] + steps, -1).astype(np.int64)

    def _count_steps(self, spans: np.ndarray) -> np.ndarray:
        """Return the number of whole steps in each time span."""
        return floor_steps(spans / self.source.step_length, self.source.times.in_seconds)

    def _compute_extents(self, partition: int, ignored_rows: np.ndarray) -> None:
        """Set the start, end, UTC offset and length of the partition's series."""
        rows = self.source.rows
        series_slice = rows.partitions[partition]
        times = rows.load_times(partition)
        is_counted = ~np.isnan(times)
        is_counted[ignored_rows] = False
        times = times[is_counted]
        series = rows.get_series_indices(partition)[is_counted] + series_slice.start

        is_first = np.diff(series, prepend=-1) != 0
        first_series = series[is_first]
        offsets = rows.load_utc_offsets(partition)[is_counted][is_first]
        self.utc_offsets[first_series] = offsets
        default_starts = self._count_steps(times[is_first] + offsets) * self.source.step_length - offsets
        self.starts[first_series] = np.where(
            np.isnan(self.starts[first_series]), default_starts, self.starts[first_series]
        )
        self.ends[series_slice] = np.fmin(self.ends[series_slice], self.starts[series_slice] + self.source.duration)

        steps = self._count_steps(times - self.starts[series])
        is_inside = (steps >= 0) & (times < self.ends[series])
        self._check_gaps(series[is_inside], steps[is_inside], times[is_inside])
        np.maximum.at(self.lengths, series[is_inside], steps[is_inside] + 1)

    def _check_gaps(self, series: np.ndarray, steps: np.ndarray, times: np.ndarray) -> None:
        """Raise if a row follows more than `max_gap` empty steps. The arguments are shaped [row]."""
        is_first = np.diff(series, prepend=-1) != 0
        gaps = np.where(is_first, steps, np.diff(steps, prepend=0) - 1)
        if gaps.max(initial=0) > self.max_gap:
            row = int(gaps.argmax())
            previous_time = self.starts[series[row]] if is_first[row] else times[row - 1]
            suffix = " h" if self.source.times.kind == "durations" else ""
            interval = " to ".join(
                self.source.times.format_time(time, self.utc_offsets[series[row]], "hour") + suffix
                for time in (previous_time, times[row])
            )
            raise FitlightError(
                f"in series {self.source.ids[series[row]]}, column {self.source.time_name!r} jumps from {interval}, "
                f"a gap of {gaps[row]:,.0f} empty steps: correct a mistyped time, give a second admission its own id, "
                f"or increase {format_option('step')} or {format_option('max_gap')} ({self.max_gap:g})"
            )
