"""Conversion between a series' step indices and the times of the source data."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.core.schema import SECONDS_PER_UNIT, Schema

TimeRange = tuple[Any, Any]
"""An inclusive (start, end) pair of times, in the source data's format."""


def build_time_attributes(schema: Schema) -> dict[str, str]:
    """Return the CF attributes of a numeric time coordinate. A step index is dimensionless, which CF writes as "1"."""
    if schema.time_unit == "step":
        return {"long_name": "step", "units": "1"}
    return {"long_name": "time", "units": schema.time_unit}


@dataclass(frozen=True)
class TimeAxis:
    """The time axis of one series. `start_time` is the time of step 0: a number, an ISO 8601 time, or None for 0."""

    schema: Schema
    start_time: str | None = None

    @cached_property
    def origin(self) -> datetime | None:
        """The time of step 0, if the data has timestamps."""
        start_time = self.start_time or ""
        return datetime.fromisoformat(start_time) if re.match(r"\d{4}-", start_time) else None

    @property
    def zone(self) -> tzinfo | None:
        """The data's named time zone, or else the UTC offset of `origin`, if it has one."""
        if name := self.schema.reading.get("zone"):
            return ZoneInfo(name)
        return self.origin.tzinfo if self.origin else None

    @property
    def axis_label(self) -> str:
        """The label of an axis of `get_coordinates`."""
        return f"{self.schema.time_unit}s since {self._format_timestamp(0)}" if self.origin else self.schema.time_unit

    def get_coordinates(self, steps: np.ndarray | int) -> np.ndarray:
        """Return the start of each step in the schema's time unit. With timestamps, it is relative to `origin`."""
        return np.asarray(steps) * self.schema.step + (0 if self.origin else float(self.start_time or 0))

    def format_step(self, step: int) -> str:
        """Return the start of `step` as text, such as "hour 3" or "2024-03-05 13:00"."""
        return (
            self._format_timestamp(step)
            if self.origin
            else f"{self.schema.time_unit} {self.get_coordinates(step):.10g}"
        )

    def format_interval(self, first: int, last: int) -> str:
        """Return a range of steps as text, such as "hours 1 to 3" or "2024-03-05 13:00 to 14:00"."""
        if self.origin:
            start = self._format_timestamp(first)
            repeated_date = f"{start[:10]} "  # It is omitted only if a time of day follows it.
            return f"{start} to {self._format_timestamp(last).removeprefix(repeated_date)}"
        unit = self.schema.time_unit
        plural = f"{unit}s" if unit in (*SECONDS_PER_UNIT, "step") else unit
        return f"{plural} {self.get_coordinates(first):.10g} to {self.get_coordinates(last):.10g}"

    def get_times(self, steps: np.ndarray) -> np.ndarray:
        """Return the start of each step in the source's type: numbers, durations or timestamps.

        NumPy has no time zones, so timestamps that had UTC offsets are returned in UTC.
        """
        coordinates = self.get_coordinates(steps)
        durations = (coordinates * SECONDS_PER_UNIT.get(self.schema.time_unit, 1) * 1e6).round().astype("m8[us]")
        if not self.origin:
            return durations if self.schema.reading.get("times") == "durations" else coordinates.round(9)
        if not self.origin.tzinfo:
            return np.datetime64(self.origin, "us") + durations
        zone = UTC if self.schema.reading.get("has_offsets") else self.zone
        return np.array(
            [self._get_datetime(step).astimezone(zone).replace(tzinfo=None) for step in steps.tolist()], "M8[us]"
        )

    def get_start_time(self, step: int) -> str:
        """Return the `start_time` of a series that starts at `step` of this one."""
        return self._get_datetime(step).isoformat() if self.origin else f"{self.get_coordinates(step):.12g}"

    def find_steps(self, time: TimeRange | None, length: int) -> slice:
        """Return the possibly empty slice of steps that overlap `time`. None, or a bound of None, is unbounded."""
        if time is None:
            return slice(0, length)
        if not isinstance(time, tuple | list) or len(time) != 2:
            raise FitlightError(f"`time` must be a pair of times, such as (12, 36), got {time!r}")
        start = 0 if time[0] is None else min(max(self._parse_step(time[0]), 0), length)
        return slice(start, length if time[1] is None else min(max(self._parse_step(time[1]) + 1, start), length))

    def find_step(self, time: Any, length: int) -> int:
        """Return the step that contains `time`. Raise `FitlightError` if it is outside a series of `length` steps."""
        if not 0 <= (step := self._parse_step(time)) < length:
            raise FitlightError(f"{time} is not a time of this series, which has {self.format_interval(0, length - 1)}")
        return step

    def _get_datetime(self, step: int) -> datetime:
        assert self.origin
        time = self.origin + timedelta(seconds=step * self.schema.step * SECONDS_PER_UNIT.get(self.schema.time_unit, 1))
        return time.astimezone(self.zone) if time.tzinfo else time

    def _format_timestamp(self, step: int) -> str:
        """Return the start of `step` in ISO 8601 format, as a date alone if steps are whole days from midnight."""
        time = self._get_datetime(step)
        if self.schema.time_unit == "day" and not self.schema.step % 1 and time.time() == datetime.min.time():
            return time.date().isoformat()
        # Local time in a named zone is correct all year. A fixed offset ignores daylight saving, so it is printed.
        time = time.replace(tzinfo=None) if self.schema.reading.get("zone") else time
        return time.isoformat(" ", "minutes" if time.second == time.microsecond == 0 else "auto")

    def _parse_step(self, time: Any) -> int:
        """Return the step that contains a number, duration or timestamp, without a bounds check.

        If the data has timestamps, a number or a duration is relative to `origin`.
        """
        text = str(time)
        try:
            if isinstance(time, timedelta):
                coordinate = time.total_seconds() / SECONDS_PER_UNIT[self.schema.time_unit]
            elif self.origin and "-" in text[1:]:
                timestamp = datetime.fromisoformat(text)
                if timestamp.tzinfo and not self.origin.tzinfo:
                    timestamp = timestamp.astimezone(UTC).replace(tzinfo=None)
                elif self.origin.tzinfo and not timestamp.tzinfo:
                    timestamp = timestamp.replace(tzinfo=self.zone)
                coordinate = (timestamp - self.origin).total_seconds() / SECONDS_PER_UNIT[self.schema.time_unit]
            else:
                coordinate = float(text)
            return int(np.floor((coordinate - self.get_coordinates(0)) / self.schema.step + 1e-9))
        except (ValueError, OverflowError, KeyError) as error:
            raise FitlightError(
                f"{text} is not a time of this series, which starts at {self.format_step(0)}"
            ) from error
