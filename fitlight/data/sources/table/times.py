"""Parsing of time columns, which contain numbers, durations or timestamps, and of options that are time spans."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, timezone
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import SECONDS_PER_UNIT
from fitlight.data.sources.table.table_file import TableFile, Vocabulary, map_strings, to_numpy
from fitlight.data.sources.table.text_files import check_no_error_values
from fitlight.data.sources.table.timestamps import (
    build_epoch_sql,
    build_utc_offset_sql,
    find_first_cell,
    infer_timestamp_sql,
)

CLOCK_DURATION_PATTERN = re.compile(r"(?:([+-]?\d+) days?,? *)?([+-]?)(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
"""A duration such as 47:30, or pandas' -1 days +23:00:00."""
UNIT_DURATION_PATTERN = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) *([a-z]+)")
"""A duration such as 90 min."""
EXCEL_FORMAT = "excel"
"""The `time_format` of serial dates, which count the days since 30 December 1899."""
SERIAL_DATE_RANGE = (25_569, 120_000)
"""From 1970 to beyond the shifted dates of MIMIC."""


@dataclass(frozen=True)
class TimeColumn:
    """A column of times. Durations are in seconds, and timestamps are in Unix time."""

    kind: Literal["numbers", "durations", "timestamps"]
    read_chunks: Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]
    """A function that yields each chunk's times, NaN where empty, and UTC offsets in seconds, both shaped [row]."""
    zone: str | None = None
    has_offsets: bool = False
    """Whether the source itself specifies UTC offsets."""
    is_undated: bool = False
    """Whether the values could be times of day, which wrap around at midnight."""

    @property
    def in_seconds(self) -> bool:
        return self.kind != "numbers"

    def adjust_for_step(self, step_length: float) -> "TimeColumn":
        """Return the column in wall-clock time if `step_length` is a whole number of days, and otherwise unchanged.

        In elapsed time, a day with a daylight-saving transition has 23 or 25 hours.
        """
        if self.kind != "timestamps" or step_length % SECONDS_PER_UNIT["day"]:
            return self
        return TimeColumn(
            self.kind,
            lambda: _add_zero_offsets(times + offsets for times, offsets in self.read_chunks()),
            is_undated=self.is_undated,
        )

    def format_time(self, time: float, utc_offset: float = 0, unit: str = "second") -> str:
        """Return a timestamp in ISO 8601 format, a duration as a number of `unit`s, or a number as it is."""
        if self.kind != "timestamps":
            return f"{time / (SECONDS_PER_UNIT[unit] if self.in_seconds else 1) + 0.0:.12g}"
        if not (self.zone or self.has_offsets):
            return str(np.datetime64(round(time), "s"))
        return datetime.fromtimestamp(round(time), timezone(timedelta(seconds=utc_offset))).isoformat()

    def parse_time(self, text: str, unit: str) -> float:
        """Return the time that `format_time` formats as `text`."""
        if self.kind != "timestamps":
            return float(text) * (SECONDS_PER_UNIT[unit] if self.in_seconds else 1)
        time = datetime.fromisoformat(text)
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def read_times(table: TableFile, column: int, time_format: str | None = None, zone: str | None = None) -> TimeColumn:
    """Infer whether a column contains numbers, durations or timestamps, and return a reader for it.

    Args:
        table: The table.
        column: The index of the column.
        time_format: A strptime format, or "excel". By default it is inferred.
        zone: The time zone of timestamps without a UTC offset.
    """
    sql_type = table.sql_types[column]
    try:
        table.db.execute("SET TimeZone = ?", [zone or "UTC"])
    except duckdb.Error as error:
        raise FitlightError(
            f"{format_option('timezone')} must be a time zone, such as Europe/Berlin, got {zone!r}"
        ) from error
    zone = zone and table.db.sql("SELECT current_setting('TimeZone')").fetchall()[0][0]
    if sql_type == "INTERVAL":
        return TimeColumn(
            "durations",
            lambda: _add_zero_offsets(to_numpy(seconds) for (seconds,) in table.query_chunks(f"epoch(c{column})")),
        )
    if sql_type.startswith(("TIMESTAMP", "DATE")):
        has_offsets = sql_type in ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS")
        stored_zone = getattr(table.metadata.arrow_types[column], "tz", None) if has_offsets and not zone else None
        epoch_sql = build_epoch_sql(f"c{column}", zone)
        return _create_timestamp_column(table, epoch_sql, [], "0", zone or stored_zone, has_offsets)
    check_no_error_values((find_first_cell(table, column, "contains(@, '#')") or "").split(), table.names[column])
    sample = find_first_cell(table, column)
    if time_format == EXCEL_FORMAT:
        if sample and not np.isnan(table.parse_number(sample.split()[0])):
            return _create_serial_date_column(table, column, zone)
        time_format = None
    if not time_format and (sample is None or not np.isnan(table.parse_number(sample))):
        return TimeColumn("numbers", lambda: _add_zero_offsets(_read_numeric_times(table, column)))
    if not time_format and sample and _parse_duration(sample) is not None:
        is_undated = not find_first_cell(table, column, r"NOT regexp_full_match(@, '([01]?\d|2[0-3]):[\d:.]+')")
        return TimeColumn("durations", lambda: _add_zero_offsets(_read_durations(table, column)), is_undated=is_undated)
    if not time_format and sample and re.match(r"\d{5}(\.0)? ", sample):
        raise FitlightError(
            f"column {table.names[column]!r} appears to contain Excel serial dates, such as {sample!r}: "
            f"set {format_option('time_format', EXCEL_FORMAT)}"
        )
    epoch_sql, parameters, has_offsets = infer_timestamp_sql(table, column, time_format, zone)
    offset_sql = build_utc_offset_sql(column) if has_offsets else "0"
    times = _create_timestamp_column(table, epoch_sql, parameters, offset_sql, zone, has_offsets)
    return replace(times, is_undated=bool(time_format and not re.search("%-?[dejcxYy]", time_format)))


def _add_zero_offsets(chunks: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((times, np.zeros(len(times), np.int32)) for times in chunks)


def _create_timestamp_column(
    table: TableFile, epoch_sql: str, parameters: list[object], offset_sql: str, zone: str | None, has_offsets: bool
) -> TimeColumn:
    """Create a column from the SQL for a row's Unix time and UTC offset. A `zone` overrides `offset_sql`."""

    def read_chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk in table.query_chunks(f"({epoch_sql})::DOUBLE", offset_sql, parameters=parameters):
            times, offsets = map(to_numpy, chunk)
            if zone:
                from pyarrow.compute import local_timestamp

                seconds = np.nan_to_num(times).astype(np.int64)
                local_times = local_timestamp(pa.array(seconds, pa.timestamp("s", zone)))
                offsets = to_numpy(local_times.cast(pa.int64())) - seconds
            yield times, offsets.astype(np.int32)

    return TimeColumn("timestamps", read_chunks, None if zone and zone[0] in "+-" else zone, has_offsets)


def _create_serial_date_column(table: TableFile, column: int, zone: str | None) -> TimeColumn:
    """Create a column from Excel's serial dates, rounded to seconds. A date may be followed by a time of day."""
    day, time_of_day = (f"replace(split_part(trim(c{column}::VARCHAR), ' ', {part}), ',', '.')" for part in (1, 2))
    pattern = r"\d{1,7}([.,]\d+)?|\d{1,7}([.,]0+)? (0([.,]\d+)?|([01]?\d|2[0-3])(:[0-5]\d){1,2})"
    if invalid := find_first_cell(table, column, f"NOT regexp_full_match(@, '{pattern}')"):
        raise FitlightError(f"column {table.names[column]!r} contains {invalid!r}, which is not an Excel serial date")
    fraction = f"coalesce(try_cast({time_of_day} AS DOUBLE), epoch(try_cast({time_of_day} AS TIME)) / 86400, 0)"
    days = f"(try_cast({day} AS DOUBLE) + {fraction})"
    timestamp = f"(TIMESTAMP '1899-12-30' + to_seconds(round({days} * 86400)))"
    epoch_sql = f"CASE WHEN {table.build_not_null_sql(column)} THEN {build_epoch_sql(timestamp, zone)} END"
    return _create_timestamp_column(table, epoch_sql, [], "0", zone, has_offsets=False)


def check_not_serial_dates(times: TimeColumn, name: str) -> None:
    """Raise if all the numeric `times` of the column `name` lie in `SERIAL_DATE_RANGE`."""
    low, high = SERIAL_DATE_RANGE
    example_time = np.nan
    for row_times, _ in times.read_chunks():
        if ((row_times < low) | (row_times > high)).any():
            return
        example_time = np.fmin.reduce(row_times, initial=example_time)
    if not np.isnan(example_time):
        raise FitlightError(
            f"column {name!r} appears to contain Excel serial dates, such as {example_time:.10g}: set "
            f"{format_option('time_format', EXCEL_FORMAT)}, "
            f"or if they are plain numbers, a numeric {format_option('step')}"
        )


def _read_numeric_times(table: TableFile, column: int) -> Iterator[np.ndarray]:
    """Yield each chunk's times. Raise if one is not a finite number, or if all are dates such as 20240131."""
    name = table.names[column]
    vocabulary = Vocabulary()
    are_all_dates = True
    example_time = None
    for times, _ in table.read_numbers(column, vocabulary):
        invalid = next((string for string in vocabulary.strings if string != "-"), None)
        if invalid or np.isinf(times).any():
            raise FitlightError(
                f"column {name!r} contains {invalid or 'inf'!r}, which is not a number, unlike its other times"
            )
        if len(valid_times := times[~np.isnan(times)]):
            are_all_dates = are_all_dates and _are_compact_dates(valid_times)
            example_time = example_time or valid_times[0]
        yield times
    if example_time and are_all_dates:
        raise FitlightError(
            f"column {name!r} contains dates such as {example_time:.0f}: set {format_option('time_format', '%Y%m%d')}"
        )


def _are_compact_dates(numbers: np.ndarray) -> bool:
    """Return whether all `numbers` have the form YYYYMMDD."""
    if numbers.min() < 19000101 or numbers.max() > 23001231:
        return False
    return bool((np.isin(numbers // 100 % 100, range(1, 13)) & np.isin(numbers % 100, range(1, 32))).all())


def _read_durations(table: TableFile, column: int) -> Iterator[np.ndarray]:
    """Yield each chunk's durations in seconds, with NaN for empty cells."""

    def parse_cell(text: str) -> float:
        if (seconds := _parse_duration(text)) is None:
            raise FitlightError(
                f"column {table.names[column]!r} contains {text!r}, which is not a duration, unlike its other times"
            )
        return seconds

    for (cells,) in table.query_chunks(f"CASE WHEN {table.build_not_null_sql(column)} THEN c{column}::VARCHAR END"):
        yield map_strings(cells, parse_cell, np.nan)


def _parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as 47:30, 1 days 01:30:00 or 90 min, or None if `text` is not one."""
    text = text.strip().lower()
    if match := CLOCK_DURATION_PATTERN.fullmatch(text):
        days, sign, hours, minutes, seconds = match.groups()
        clock_seconds = int(hours) * 3600 + int(minutes) * 60 + float(seconds or 0)
        return int(days or 0) * SECONDS_PER_UNIT["day"] + (-clock_seconds if sign == "-" else clock_seconds)
    # Milliseconds are unsupported, and "ms" must not be parsed as the plural of "m".
    if (match := UNIT_DURATION_PATTERN.fullmatch(text)) and match[2] != "ms":
        prefix = {"hr": "h", "hrs": "h", "s": "second"}.get(match[2], match[2].removesuffix("s"))
        return next(
            (float(match[1]) * length for unit, length in SECONDS_PER_UNIT.items() if unit.startswith(prefix)), None
        )
    return None


def parse_span(text: float | str, in_seconds: bool) -> float | None:
    """Return the time span in `text`, or None if it is invalid.

    If `in_seconds`, `text` must be 0 or a duration such as 30min, and the result is in seconds. Otherwise it must be a
    number.
    """
    if in_seconds:
        return 0.0 if text == 0 else _parse_duration(str(text))
    try:
        return float(text)
    except ValueError:
        return None


def parse_positive_span(value: float | str, times: TimeColumn, option: str) -> float:
    """Return the `value` of `option` in the unit of `times`. Raise unless it is a positive, finite time span."""
    span = parse_span(value, times.in_seconds)
    if span is None or not 0 < span < np.inf:
        expected = (
            f"a duration such as 1h, 30min or 1d, because the times are {times.kind}"
            if times.in_seconds
            else "a positive number in the time column's unit"
        )
        raise FitlightError(f"{format_option(option)} must be {expected}, got {value!r}")
    return span


def convert_to_largest_unit(seconds: float) -> tuple[float, str]:
    """Return a duration as a value and the largest unit in which that value is at least 1, or else in seconds."""
    unit = next((unit for unit, length in SECONDS_PER_UNIT.items() if seconds >= length), "second")
    return seconds / SECONDS_PER_UNIT[unit], unit


def floor_steps(steps: np.ndarray, in_seconds: bool) -> np.ndarray:
    """Round fractional `steps` down, with a tolerance for rounding errors such as 0.3 / 0.1 < 3."""
    return np.floor(steps + (1e-11 if in_seconds else 1e-6))
