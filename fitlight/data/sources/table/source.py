"""A table and its optional labels and statics files, as series whose variables can be looked up by name."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import SECONDS_PER_UNIT, Schema
from fitlight.data.disk import Spool
from fitlight.data.sources.table.long_layout import LongLayout
from fitlight.data.sources.table.options import TableOptions
from fitlight.data.sources.table.origins import Origin
from fitlight.data.sources.table.readings import Readings
from fitlight.data.sources.table.rows import SortedRows, partition_series
from fitlight.data.sources.table.series_ids import (
    RecordingWindows,
    assign_series_by_file,
    assign_series_by_id,
    infer_series_per_file,
)
from fitlight.data.sources.table.table_file import TableFile, Vocabulary
from fitlight.data.sources.table.text_files import MissingColumnError
from fitlight.data.sources.table.times import (
    TimeColumn,
    check_not_serial_dates,
    convert_to_largest_unit,
    parse_positive_span,
    parse_span,
    read_times,
)
from fitlight.data.sources.table.units import check_wide_units
from fitlight.data.sources.table.validation import check_single_recording
from fitlight.data.sources.table.variables import Variable, read_column_partitions

PANDAS_INDEX_PREFIXES = ("Unnamed: ", "__index_level_")
"""The prefixes of the column names that pandas gives to an unnamed index."""


def resolve_series_per_file(origin: Origin, options: TableOptions) -> bool:
    """Return whether each file is one series. The table is read only if `duration` could also split a recording."""
    if options.series_per_file is not None:
        return options.series_per_file
    if options.id or not options.time or len(origin.files) < 2:
        return False
    if options.duration is None:
        return True
    table, times = _open_main_table(origin, options, None)
    return infer_series_per_file(table, times, parse_positive_span(options.duration, times, "duration"))


def _open_table(
    origin: Origin, options: TableOptions, required_columns: list[str], sheet: str | None = None
) -> TableFile:
    return TableFile(origin, required_columns, options.encoding, options.decimal, sheet, options.rename)


def _open_main_table(origin: Origin, options: TableOptions, id_column: str | None) -> tuple[TableFile, TimeColumn]:
    """Return the main table and its times."""
    try:
        table = _open_table(origin, options, [*filter(None, [id_column]), *options.time_columns], options.sheet)
        if id_column:
            table.get_column_index(id_column)
    except MissingColumnError as error:
        if not id_column or len(origin.files) < 2:
            raise
        raise FitlightError(
            f"{error}. If the file names are the ids, set {format_option('series_per_file', True)}"
        ) from error
    if not table.has_rows():
        raise FitlightError(f"{table.path} has no rows, only a header")
    column = table.resolve_time_column(options.time_columns)
    return table, read_times(table, column, options.time_format, options.timezone)


class TableSource:
    """The main table and its auxiliary files.

    A name is resolved as a column of the main table, then as a variable of its long layout, and then as a column of an
    auxiliary file.

    Args:
        origins: The origins by option name: `path`, and optionally `labels` and `statics`.
        options: The table's options.
        training_schema: The schema of the trained models that will read the data, if there are any.
        spool: The storage for intermediate arrays.
        series_per_file: Whether each file of the main table is one series.

    Attributes:
        id_column: The main table's column of ids, if it has one.
        step_length: The step length in the unit of `times`.
        step: The step length in `time_unit`, for the schema.
        duration: The maximum duration of a series, in the unit of `times`.
        windows: The series of one long recording, or None if the series have ids.
        label_names: The label columns, without the class in a label such as outcome=dead.
    """

    def __init__(
        self,
        origins: Mapping[str, Origin],
        options: TableOptions,
        training_schema: Schema | None,
        spool: Spool,
        series_per_file: bool,
    ) -> None:
        origin = origins["path"]
        self.series_per_file = series_per_file
        if not options.time or not (options.id or options.duration or series_per_file):
            raise FitlightError(
                f"a table requires {format_option('id')} and {format_option('time')}: the columns with each row's "
                f"series and time. For one long recording, set {format_option('duration')} instead of an id: "
                "the length of the series to split it into"
            )
        if series_per_file and not origin.files:
            raise FitlightError(f"{format_option('series_per_file')} applies only to files, but the table is a frame")
        self.options = options
        self.training_schema = training_schema
        self.id_column = None if series_per_file else options.id
        self.table, times = _open_main_table(origin, options, self.id_column)
        self.time_name = self.table.names[self.table.resolve_time_column(options.time_columns)]
        self.step_length, self.step, self.time_unit = self._resolve_step(times)
        self.times = times.adjust_for_step(self.step_length)
        self.duration = np.inf if options.duration is None else parse_positive_span(options.duration, times, "duration")

        self.windows = None
        if series_per_file:
            self.ids, series_chunks = assign_series_by_file(self.table, origin.list_file_ids(), spool)
        elif options.id:
            self.ids, series_chunks = assign_series_by_id(self.table, options.id, spool)
        else:
            self.windows = RecordingWindows(
                self.table, self.time_name, self.times, self.step_length, self.duration, spool
            )
            self.ids = [str(number) for number in self.windows.indices.astype(int) + 1]
            series_chunks = self.windows.assign_series(self.times, spool)
        row_counts = sum(np.bincount(load() + 1, minlength=len(self.ids) + 1)[1:] for load in series_chunks)
        partitions = partition_series(np.asarray(row_counts), len(self.table.names))
        self.rows = SortedRows(self.table, series_chunks, self.times, partitions, spool)
        self.auxiliary_rows = {
            option: self._read_auxiliary_rows(origin, option) for option, origin in origins.items() if option != "path"
        }
        self.rows_per_file = [self.rows, *self.auxiliary_rows.values()]

        long_columns = (options.variable or "variable", options.value or "value")
        is_long = (
            options.variable or options.value or all(self.table.find_column(name) is not None for name in long_columns)
        )
        self.long_layout = LongLayout(self.rows, *long_columns, options) if is_long else None
        self.long_variable_names = self.long_layout.names.names if self.long_layout else []
        if not (options.id or options.series_per_file):
            check_single_recording(self.rows, self.long_layout.variable_codes if self.long_layout else None)
        self.label_names = [name if self.has_name(name) else name.partition("=")[0] for name in options.label_columns]

    def _read_auxiliary_rows(self, origin: Origin, option: str) -> SortedRows:
        """Return the rows of the labels or statics file, in the main table's partitions."""
        options = self.options
        if self.series_per_file and not options.id:
            raise FitlightError(
                f"each file of {self.table.path} is one series: set {format_option('series_per_file', True)}, "
                f"and {format_option('id')} to the column of {origin.name} that contains the file names"
            )
        table = _open_table(origin, options, [options.id] if options.id else options.time_columns)
        has_times = any(table.find_column(name) is not None for name in options.time_columns)
        times = self._read_times(table, table.resolve_time_column(options.time_columns)) if has_times else None
        if times and times.kind != self.times.kind:
            raise FitlightError(f"{self.time_name!r} contains {self.times.kind}, but {times.kind} in the {option} file")
        if self.windows and times:
            series_chunks = self.windows.assign_series(times, self.rows.spool)
        else:
            key_name = options.id or self.time_name
            _, series_chunks = assign_series_by_id(table, key_name, self.rows.spool, self.ids, self.series_per_file)
        return SortedRows(table, series_chunks, times, self.rows.partitions, self.rows.spool)

    def _read_times(self, table: TableFile, column: int) -> TimeColumn:
        return read_times(table, column, self.options.time_format, self.options.timezone).adjust_for_step(
            self.step_length
        )

    def _resolve_step(self, times: TimeColumn) -> tuple[float, float, str]:
        """Return the step length in the unit of `times`, then the schema's step length and time unit."""
        step = self.options.step
        has_numeric_step = step is not None and parse_span(step, in_seconds=False) is not None
        expects_numbers = self.training_schema and self.training_schema.reading.get("times") == "numbers"
        if not (times.in_seconds or has_numeric_step or expects_numbers):
            check_not_serial_dates(times, self.time_name)
        if schema := self.training_schema:
            unit = schema.time_unit
            is_convertible = unit in SECONDS_PER_UNIT if times.in_seconds else unit == self.time_name.casefold()
            if step is None and is_convertible:
                return schema.step * (SECONDS_PER_UNIT[unit] if times.in_seconds else 1), schema.step, unit
            if step is None:
                raise FitlightError(
                    f"the models' step is {schema.step:g} {unit}: specify it with {format_option('step')}, "
                    f"in the unit of column {self.time_name!r}"
                )
            if not is_convertible:
                return parse_positive_span(step, times, "step"), schema.step, unit
        if times.in_seconds and step is None:
            raise FitlightError(
                f"column {self.time_name!r} contains {times.kind}, so {format_option('step')} is required, such as 1h"
            )
        length = parse_positive_span(1 if step is None else step, times, "step")
        return (
            (length, *convert_to_largest_unit(length))
            if times.in_seconds
            else (length, length, self.time_name.casefold())
        )

    def _locate_column(self, name: str) -> tuple[SortedRows, int]:
        """Return the rows of the first file that has the column `name`, and its index. Raise if no file has it."""
        rows = next((rows for rows in self.rows_per_file if rows.table.find_column(name) is not None), self.rows)
        return rows, rows.table.get_column_index(name)

    def read_boundaries(self, value: float | str | None, option: str) -> np.ndarray:
        """Return each series' start or end time, or NaN if it is unspecified, shaped [series].

        Args:
            value: A column name, or one time for all series.
            option: "start" or "end".
        """
        if value is None:
            return np.full(len(self.ids), np.nan)
        kind = self.times.kind
        time = None if kind == "timestamps" else parse_span(value, self.times.in_seconds)
        if time is not None and not (isinstance(value, str) and self.has_name(value)):
            return np.full(len(self.ids), time)
        if isinstance(value, str):
            rows, column = self._locate_column(value)
            times = self._read_times(rows.table, column)
            boundaries = self._reduce_per_series(value, rows, (row_times for row_times, _ in times.read_chunks()))
            if times.kind == kind or np.isnan(boundaries).all():
                return boundaries
        expected = {"timestamps": "a column of timestamps", "durations": "durations, such as 24h"}.get(kind, kind)
        raise FitlightError(
            f"{format_option(option)} must specify {expected}, like column {self.time_name!r}, got {value!r}; "
            f"see also {format_option('duration')}"
        )

    def _reduce_per_series(self, name: str, rows: SortedRows, chunks: Iterable[np.ndarray]) -> np.ndarray:
        """Return each series' only number in the column's [row] `chunks`, or NaN, shaped [series]."""
        result = np.empty(len(self.ids))
        for partition, (numbers,) in enumerate(rows.sort_chunks(zip(chunks))):
            series_slice = rows.partitions[partition]
            series = rows.get_series_indices(partition)
            # Only the series indices and the numbers are used, so `series` also fills the unused fields.
            readings = Readings(name, series, series, numbers, series, []).select_where(~np.isnan(numbers))
            if (varying_series := readings.find_varying_series()) is not None:
                raise FitlightError(
                    f"column {name!r} must have one value per series, "
                    f"but varies within {self.ids[series_slice.start + varying_series]}"
                )
            result[series_slice] = readings.get_last_per_series(series_slice.stop - series_slice.start)
        return result

    def read_series_strings(self, name: str, is_selected: np.ndarray) -> np.ndarray:
        """Return the only string in the column `name` for each series in the [series] mask `is_selected`."""
        rows, column = self._locate_column(name)
        vocabulary = Vocabulary()
        chunks = (np.where(codes < 0, np.nan, codes) for codes in rows.table.read_codes(column, vocabulary))
        codes = self._reduce_per_series(name, rows, chunks)
        if (is_missing := np.isnan(codes) & is_selected).any():
            raise FitlightError(f"column {name!r} is empty for series {self.ids[is_missing.argmax()]}")
        return np.array(vocabulary.strings)[codes[is_selected].astype(int)]

    def list_columns(self, rows: SortedRows) -> list[str]:
        """Return the names of a file's columns, except unnamed ones and those that define the long layout."""
        layout = self.long_layout if rows is self.rows else None
        reserved = [layout.variable_column, layout.value_column, *layout.unit_columns] if layout else []
        return [
            name
            for column, name in enumerate(rows.table.names)
            if name and not name.startswith(PANDAS_INDEX_PREFIXES) and column not in reserved
        ]

    def has_name(self, name: str) -> bool:
        """Return whether `name` is a variable of the long layout, or a column of any file."""
        is_long_variable = self.long_layout is not None and self.long_layout.names.find_index(name) is not None
        return is_long_variable or any(rows.table.find_column(name) is not None for rows in self.rows_per_file)

    def read_variables(self, names: Collection[str], optional_names: Collection[str] = ()) -> dict[str, Variable]:
        """Read the variables `names`, without their missing-value codes.

        A long table may lack the `optional_names`, which then have no readings.
        """
        variables = {}
        if self.long_layout:
            if absent := [name for name in names if not self.has_name(name) and name not in optional_names]:
                raise FitlightError(f"{self.table.path} has no variable or column {absent[0]!r}")
            long_names = [
                name
                for name in names
                if self.table.find_column(name) is None
                and (self.long_layout.names.find_index(name) is not None or not self.has_name(name))
            ]
            variables = self.long_layout.read_variables(long_names)
        locations = {name: self._locate_column(name) for name in names if name not in variables}
        # Reading in column order makes use of the prefetched columns.
        for name, (rows, column) in sorted(locations.items(), key=lambda item: item[1][1]):
            vocabulary = Vocabulary()
            variables[name] = Variable(rows.table.names[column], rows, vocabulary.strings, is_column=True)
            for readings in read_column_partitions(rows, column, vocabulary):
                variables[name].append_partition(readings.drop_missing(self.options.get_missing_codes(name)))
        for rows in self.rows_per_file:
            check_wide_units(rows, self.options, variables)
        return variables

    def check_has_times(self, variable: Variable) -> None:
        """Raise if a reading of `variable` has no time."""
        if (series := variable.statistics.first_untimed_series) is not None:
            raise FitlightError(
                f"column {self.time_name!r} is empty where series {self.ids[series]} has a value of {variable.name!r}"
            )
