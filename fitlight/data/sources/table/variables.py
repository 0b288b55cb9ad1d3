"""A variable across all partitions: a column of a wide table, or the rows of a long table that share a name."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from fitlight.data.disk import ArrayLoader
from fitlight.data.sources.table.readings import BOOLEAN_STRINGS, CensoringRule, Readings
from fitlight.data.sources.table.rows import SortedRows
from fitlight.data.sources.table.table_file import Vocabulary
from fitlight.data.sources.table.text_files import check_no_error_values

NUMERIC_PREFIX_PATTERN = re.compile(r"[<>≤≥=~≈+−$€£(\s-]*[.,]?\d")


@dataclass
class VariableStatistics:
    """Summary statistics of a variable's numbers. Series indices refer to the whole table."""

    reading_counts: np.ndarray
    """[series]."""
    first_timed_rows: np.ndarray
    """[series]: the row index, within its partition, of the first reading that has a time, or inf."""
    last_timed_rows: np.ndarray
    """[series]: the row index of the last such reading, or -1."""
    minimum: float = np.inf
    maximum: float = -np.inf
    total: float = 0.0
    is_integer: bool = True
    first_varying_series: int | None = None
    first_untimed_series: int | None = None
    """The first series that has a reading without a time."""

    @property
    def count(self) -> int:
        return int(self.reading_counts.sum())

    @property
    def is_binary(self) -> bool:
        return self.count > 0 and self.is_integer and self.minimum >= 0 and self.maximum <= 1


@dataclass
class Variable:
    """A variable's spooled readings. Iteration yields the transformed `Readings` of each partition."""

    name: str
    rows: SortedRows
    strings: list[str]
    is_column: bool
    """Whether it is a column, as opposed to a variable of a long table."""
    unit: str = ""
    has_numbers: bool = False
    used_codes: set[int] = field(default_factory=set)
    """The indices of the `strings` that occur."""
    partitions: list[tuple[ArrayLoader, ArrayLoader, ArrayLoader | None]] = field(default_factory=list)
    """Each partition's row indices, numbers and, if it has strings, codes."""
    transforms: tuple[Callable[[Readings], Readings], ...] = ()

    def append_partition(self, readings: Readings) -> None:
        is_string = readings.codes >= 0
        self.has_numbers |= not is_string.all()
        used_strings = readings.get_used_strings()
        check_no_error_values(used_strings.values(), self.name, is_variable=True)
        self.used_codes |= used_strings.keys()
        spool = self.rows.spool
        self.partitions.append(
            (
                spool.store_array(readings.rows),
                spool.store_array(readings.numbers),
                spool.store_array(readings.codes) if is_string.any() else None,
            )
        )

    @property
    def is_text(self) -> bool:
        """Whether it contains strings other than booleans, and nothing that resembles a number."""
        strings = {self.strings[code].casefold() for code in self.used_codes}
        return (
            not self.has_numbers
            and not any(map(NUMERIC_PREFIX_PATTERN.match, strings))
            and not strings <= {*BOOLEAN_STRINGS, "none"}
        )

    def apply_transform(self, transform: Callable[[Readings], Readings]) -> Self:
        """Return a copy that lazily applies `transform` to each partition when it is loaded."""
        return replace(self, transforms=(*self.transforms, transform))

    def convert_to_numbers(self, censored: CensoringRule) -> Self:
        """Return a copy that lazily converts every string to a number, using the table's decimal mark."""
        return self.apply_transform(
            partial(Readings.convert_to_numbers, parse_number=self.rows.table.parse_number, censored=censored)
        )

    def load_partition(self, partition: int) -> Readings:
        """Return the partition's readings, after all `transforms`."""
        load_rows, load_numbers, load_codes = self.partitions[partition]
        rows = load_rows()
        counts = np.diff(np.searchsorted(rows, self.rows.get_first_rows(partition)), append=len(rows))
        series = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        codes = load_codes() if load_codes else np.full(len(rows), -1)
        readings = Readings(self.name, series, rows, load_numbers(), codes, self.strings)
        for transform in self.transforms:
            readings = transform(readings)
        return readings

    def __iter__(self) -> Iterator[Readings]:
        return map(self.load_partition, range(len(self.partitions)))

    def get_last_per_series(self) -> np.ndarray:
        """Return each series' last number, or NaN, shaped [series]."""
        return np.concatenate(
            [
                readings.get_last_per_series(series_slice.stop - series_slice.start)
                for readings, series_slice in zip(self, self.rows.partitions, strict=True)
            ]
        )

    def count_values(self, max_distinct: int) -> Counter[str]:
        """Return the frequency of each value as text. Counting stops once there are more than `max_distinct`."""
        counts: Counter[str] = Counter()
        for readings in self:
            counts.update(readings.count_values(max_distinct + 1))
            if len(counts) > max_distinct:
                break
        return counts

    @cached_property
    def statistics(self) -> VariableStatistics:
        """The summary statistics, which are valid once the `transforms` convert every string to a number."""
        series_count = len(self.rows.row_counts)
        result = VariableStatistics(
            np.zeros(series_count, np.int32), np.full(series_count, np.inf), np.full(series_count, -1.0)
        )
        for partition, (series_slice, readings) in enumerate(zip(self.rows.partitions, self, strict=True)):
            if not len(readings.rows):
                continue
            result.minimum = min(result.minimum, readings.numbers.min())
            result.maximum = max(result.maximum, readings.numbers.max())
            result.total += readings.numbers.sum()
            result.is_integer = result.is_integer and bool((readings.numbers == np.floor(readings.numbers)).all())
            if result.first_varying_series is None and (series := readings.find_varying_series()) is not None:
                result.first_varying_series = series_slice.start + series
            first_rows = self.rows.get_first_rows(partition)
            starts = np.searchsorted(readings.rows, first_rows)
            timed_stops = np.searchsorted(readings.rows, first_rows + self.rows.timed_row_counts[series_slice])
            stops = np.searchsorted(readings.rows, first_rows + self.rows.row_counts[series_slice])
            result.reading_counts[series_slice] = stops - starts
            has_timed = timed_stops > starts
            result.first_timed_rows[series_slice][has_timed] = readings.rows[starts[has_timed]]
            result.last_timed_rows[series_slice][has_timed] = readings.rows[timed_stops[has_timed] - 1]
            if result.first_untimed_series is None and (has_untimed := stops > timed_stops).any():
                result.first_untimed_series = series_slice.start + int(has_untimed.argmax())
        return result


def read_column_partitions(rows: SortedRows, column: int, vocabulary: Vocabulary) -> Iterator[Readings]:
    """Yield each partition's non-empty cells of a column.

    A dash means empty, unless the column also contains + or ++, in which case it is a negative test result.
    """
    for partition, (numbers, codes) in enumerate(rows.sort_chunks(rows.table.read_numbers(column, vocabulary))):
        if "-" in vocabulary.codes and not any(set(string) == {"+"} for string in vocabulary.strings):
            codes[codes == vocabulary.codes["-"]] = -1
        cells = Readings(
            "",
            rows.get_series_indices(partition),
            np.arange(len(codes), dtype=np.int32),
            numbers,
            codes,
            vocabulary.strings,
        )
        yield cells.select_where(~np.isnan(numbers) | (codes >= 0))
