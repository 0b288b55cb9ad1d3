"""Format inference for timestamps that are stored as text."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from fitlight import FitlightError
from tests.support.tables import read_single_series


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M",
        "%Y/%m/%d %H:%M",
        "%Y-%m-%dT%H:%MZ",
        "%Y-%m-%d %H:%M:%S+00:00",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %H:%M",
        "%d %b %Y %H:%M",
    ],
)
def test_format_is_inferred(time_format):
    times = [datetime(2024, 3, 12, 22, 30) + timedelta(minutes=minutes) for minutes in (0, 29, 30, 155)]
    cohort = read_single_series([time.strftime(time_format) for time in times], step="60min")
    np.testing.assert_equal(cohort.values[:, 0], [2.5, 4, np.nan, 5])
    assert cohort.start_times[0][:19] == "2024-03-12T22:00:00"
    assert (cohort.schema.step, cohort.schema.time_unit) == (1, "hour")


@pytest.mark.parametrize(
    "template", ["2024-03-05 {}:00 {}", "2024/03/05 {}:00:00 {}", "2024-3-5 {}:00:00.000 {}", "2024-03-05 {}:00{}"]
)
@pytest.mark.parametrize("convert_case", [str.upper, str.lower])
def test_twelve_hour_clock_is_parsed(template, convert_case):
    times = [convert_case(template.format(hour, period)) for hour, period in ((12, "AM"), (11, "AM"), ("01", "PM"))]
    cohort = read_single_series(times, [60, 80, 140], step="1h")
    np.testing.assert_equal(cohort.values[[0, 11, 13], 0], [60, 80, 140])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2024-11-03 01:30:00 EDT", "2024-11-03 01:30:00 EST"], "contains '2024-11-03 01:30:00 EDT'"),
        (["2024-11-03 01:30:00", "2024-11-03 02:30:00 approx"], "contains '2024-11-03 02:30:00 approx'"),
        (["2024-01-01 10:00", "2024-13-01 11:00"], "column 'hour' contains '2024-13-01 11:00'"),
        (["24-03-05 10:00", "24-03-05 11:00"], "ambiguous date '24-03-05 10:00'"),
        (["01/02/2024 10:00", "01/02/2024 11:00"], "column 'hour' .* ambiguous date '01/02/2024 10:00'"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], "set `timezone`"),
    ],
)
def test_invalid_or_ambiguous_timestamps_are_rejected(times, message):
    with pytest.raises(FitlightError, match=message):
        read_single_series(times, step="1h")


@pytest.mark.parametrize(
    ("times", "time_format", "step", "expected_length"),
    [
        (["01/02/2024", "03/02/2024"], "%d/%m/%Y", "1d", 3),
        ([20240131, 20240201], "%Y%m%d", "1d", 2),
        (["21:00", "23:00"], "%H:%M", "1h", 3),
    ],
)
def test_explicit_format_resolves_ambiguity(times, time_format, step, expected_length):
    assert read_single_series(times, step=step, time_format=time_format).lengths.tolist() == [expected_length]


def test_explicit_format_resolves_two_digit_year():
    cohort = read_single_series(["24-03-05", "24-03-07"], step="1d", time_format="%y-%m-%d")
    assert cohort.start_times[0].startswith("2024-03-05")
