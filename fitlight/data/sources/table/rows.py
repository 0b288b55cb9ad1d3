"""External sorting of a table's rows by series and time, in partitions that fit in memory one at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.data.disk import ArrayLoader, Spool
from fitlight.data.sources.table.table_file import CHUNK_ROWS, TableFile
from fitlight.data.sources.table.times import TimeColumn

PARTITION_CELLS = 1 << 25


def partition_series(row_counts: np.ndarray, column_count: int) -> list[slice]:
    """Return slices of consecutive series with similar numbers of rows, given [series] `row_counts`."""
    partition_rows = min(CHUNK_ROWS, PARTITION_CELLS // column_count)
    starts = np.flatnonzero(np.diff((np.cumsum(row_counts) - row_counts) // partition_rows, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(row_counts)])]


class SortedRows:
    """A table's rows, sorted by series and time within each partition.

    A chunk is a run of rows in file order, and a partition is all the rows of some consecutive series. Within a
    partition, series and row indices both start at 0. Rows without a time come last in their series.

    Args:
        table: The table.
        series_chunks: Each row's series index per chunk, or -1 for a row to exclude.
        times: The table's time column, if it has one.
        partitions: The series of each partition.
        spool: The storage for intermediate arrays.

    Attributes:
        row_counts: [series]: the number of rows.
        timed_row_counts: [series]: the number of rows that have a time.
    """

    def __init__(
        self,
        table: TableFile,
        series_chunks: Sequence[ArrayLoader],
        times: TimeColumn | None,
        partitions: list[slice],
        spool: Spool,
    ) -> None:
        self.table = table
        self.partitions = partitions
        self.spool = spool
        partition_starts = [series_slice.start for series_slice in partitions]
        # For each chunk: the order that groups its rows by partition, and the boundaries of those groups.
        self._chunk_groupings = []
        for load_series in series_chunks:
            row_partitions = np.searchsorted(partition_starts, load_series(), "right") - 1
            order = np.argsort(row_partitions, kind="stable").astype(np.int32)
            boundaries = np.searchsorted(row_partitions[order], np.arange(len(partitions) + 1))
            self._chunk_groupings.append((spool.store_array(order), boundaries))

        null_times = ((np.full(len(load()), np.nan), np.zeros(len(load()), np.int32)) for load in series_chunks)
        chunks = (
            (load_series(), *time_arrays)
            for load_series, time_arrays in zip(
                series_chunks, times.read_chunks() if times else null_times, strict=True
            )
        )
        self._sort_orders: list[ArrayLoader] = []
        self._times_and_offsets: list[tuple[ArrayLoader, ArrayLoader]] = []
        self.row_counts = np.zeros(partitions[-1].stop, int)
        self.timed_row_counts = np.zeros_like(self.row_counts)
        for series_slice, (series, row_times, offsets) in zip(
            partitions, self._repartition_chunks(chunks), strict=True
        ):
            order = np.lexsort((row_times, series)).astype(np.int32)
            if times and times.is_undated and not np.array_equal(order, np.argsort(series, kind="stable")):
                raise FitlightError(
                    f"the time column of {table.path} has no dates, and its times decrease within a series, as they do "
                    "at midnight: add the dates, or sort the rows if each series lies within one day"
                )
            self._sort_orders.append(spool.store_array(order))
            self._times_and_offsets.append((spool.store_array(row_times[order]), spool.store_array(offsets[order])))
            self.row_counts[series_slice] = np.bincount(
                series - series_slice.start, minlength=series_slice.stop - series_slice.start
            )
            self.timed_row_counts[series_slice] = np.bincount(
                series[~np.isnan(row_times)] - series_slice.start, minlength=series_slice.stop - series_slice.start
            )

    def get_series_indices(self, partition: int) -> np.ndarray:
        """Return each row's series index within the partition, shaped [row]."""
        counts = self.row_counts[self.partitions[partition]]
        return np.repeat(np.arange(len(counts), dtype=np.int32), counts)

    def get_first_rows(self, partition: int) -> np.ndarray:
        """Return the index of each series' first row within the partition, shaped [series]."""
        counts = self.row_counts[self.partitions[partition]]
        return np.cumsum(counts) - counts

    def load_times(self, partition: int) -> np.ndarray:
        """Return each row's time, or NaN, shaped [row]."""
        return self._times_and_offsets[partition][0]()

    def load_utc_offsets(self, partition: int) -> np.ndarray:
        """Return each row's UTC offset in seconds, shaped [row]."""
        return self._times_and_offsets[partition][1]()

    def sort_chunks(self, chunks: Iterable[Sequence[np.ndarray]]) -> Iterator[list[np.ndarray]]:
        """Yield each partition's sorted [row] arrays, given each chunk's. All chunks are consumed first."""
        for load_order, arrays in zip(self._sort_orders, self._repartition_chunks(chunks), strict=True):
            order = load_order()
            yield [array[order] for array in arrays]

    def _repartition_chunks(self, chunks: Iterable[Sequence[np.ndarray]]) -> Iterator[list[np.ndarray]]:
        """Yield each partition's [row] arrays in file order, given each chunk's."""
        with Spool() as spool:
            buckets: list[list[list[ArrayLoader]]] = [[] for _ in self.partitions]
            for (load_order, boundaries), arrays in zip(self._chunk_groupings, chunks, strict=True):
                order = load_order()
                for bucket, (start, stop) in zip(buckets, pairwise(boundaries), strict=True):
                    bucket.append([spool.store_array(array[order[start:stop]]) for array in arrays])
            for bucket in buckets:
                yield [np.concatenate([load() for load in loaders]) for loaders in zip(*bucket, strict=True)]
