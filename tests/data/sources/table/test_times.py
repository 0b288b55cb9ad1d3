"""Time columns: numbers, durations, time zones and the step length."""

from datetime import date, datetime, time

import numpy as np
import pandas as pd
import pytest

from fitlight import FitlightError, read_table
from tests.support.tables import make_table, read_single_series

SPRING_TRANSITION_TIMES = ["2024-03-31 01:30", "2024-03-31 03:30"]
"""Clocks in Berlin skip an hour between these times."""


@pytest.mark.parametrize(("timezone", "expected_length"), [(None, 3), ("Europe/Berlin", 2)])
def test_timezone_applies_to_naive_timestamps(timezone, expected_length):
    assert read_single_series(SPRING_TRANSITION_TIMES, step="1h", timezone=timezone).lengths[0] == expected_length


def test_start_time_keeps_its_utc_offset():
    before, after = SPRING_TRANSITION_TIMES
    cohort = read_single_series([f"{before}+01:00", f"{after}+02:00"], step="1h")
    assert cohort.start_times[0] == "2024-03-31T01:00:00+01:00"


@pytest.fixture(params=[datetime(2024, 3, 30), datetime(2024, 10, 26)], ids=["spring", "autumn"])
def transition_days(request):
    """Four midnights in London, around a daylight-saving transition."""
    return pd.date_range(request.param, periods=4, tz="Europe/London")


def assert_one_step_per_day(cohort, days):
    assert cohort.values[:, 0].tolist() == [2, 3, 4, 5]
    assert cohort.start_times[0] == days[0].tz_localize(None).isoformat()


def test_daily_steps_of_text_timestamps_use_wall_clock_time(transition_days):
    assert_one_step_per_day(read_single_series([str(day) for day in transition_days], step="1d"), transition_days)
    dates = [day.date() for day in transition_days]
    assert_one_step_per_day(read_single_series(dates, step="1d", timezone="Europe/London"), transition_days)


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_daily_steps_of_typed_timestamps_use_wall_clock_time(transition_days, unit):
    days = transition_days.as_unit(unit)
    aware = pd.DataFrame({"stay": 1, "hour": days, "x": [2, 3, 4, 5]})
    aware.to_parquet("aware.parquet")
    naive = aware.assign(hour=days.tz_localize(None))
    for table, timezone in ((aware, None), ("aware.parquet", None), (naive, "Europe/London")):
        assert_one_step_per_day(read_table(table, id="stay", time="hour", step="1d", timezone=timezone).cohort, days)


DURATION_COLUMNS = [
    ["-02:00", "00:07", "25:30"],
    ["-1 days +22:00:00", "0 days 00:07:00", "1 days 01:30:00.5"],
    ["-1 day, 22:00:00", "0:07:00", "1 day, 1:30:00"],
    ["-2 hours", "7 mins", "25.5 hours"],
]


@pytest.mark.parametrize("times", DURATION_COLUMNS)
def test_text_durations_are_parsed(times):
    cohort = read_single_series(times, step="1h")
    assert np.flatnonzero(cohort.values[:, 0] > 0).tolist() == [0, 2, 27]
    assert cohort.start_times.tolist() == ["-2"]


@pytest.mark.parametrize("times", DURATION_COLUMNS)
def test_start_and_end_may_be_durations(times):
    assert read_single_series(times, step="1h", start=0, end="24h").values[:, 0].tolist() == [3]


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_typed_durations_are_read_in_any_unit(unit):
    frame = pd.DataFrame({"stay": 1, "hour": pd.to_timedelta([0, 2], "h").as_unit(unit), "x": [5, 6]})
    frame.to_parquet("data.parquet")
    for table in (frame, "data.parquet"):
        cohort = read_table(table, id="stay", time="hour", step="1h").cohort
        np.testing.assert_equal(cohort.values.T, [[5, np.nan, 6]])


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ([0.5, "soon"], {}, "column 'hour' contains 'soon'"),
        ([20240131, 20240201], {}, "contains dates such as 20240131: set time_format='%Y%m%d'"),
        (["01:00", "5"], {"step": "1h"}, "contains '5', which is not a duration"),
        (["23:00", "00:00"], {"step": "1h"}, "decrease within a series, as they do at midnight"),
        (["23:00", "00:00"], {"step": "1h", "time_format": "%H:%M"}, "has no dates, and its times decrease"),
    ],
)
def test_invalid_times_are_rejected(times, options, message):
    with pytest.raises(FitlightError, match=message):
        read_single_series(times, **options)


TIMESTAMPS = ["2024-01-01 10:00", "2024-01-01 11:00"]


@pytest.mark.parametrize(
    ("times", "step", "message"),
    [
        ([0, 1], "1h", "in the time column's unit"),
        (TIMESTAMPS, None, "`step` is required"),
        (TIMESTAMPS, 1, "such as 1h"),
        (TIMESTAMPS, "5ms", "such as 1h.*got '5ms'"),
    ],
)
def test_invalid_step_is_rejected(times, step, message):
    with pytest.raises(FitlightError, match=message):
        read_single_series(times, step=step)


@pytest.mark.parametrize(
    ("dates", "times", "options"),
    [
        (["30/01/2024", "31/01/2024"], ["11:30 PM", "1:00 AM"], {}),
        (pd.to_datetime(["2024-01-30", "2024-01-31"]), [time(23, 30), time(1)], {}),
        ([date(2024, 1, 30), date(2024, 1, 31)], pd.to_timedelta(["23.5h", "1h"]), {}),
        ([20240130, 20240131], [23, 1], {"time_format": "%Y%m%d %H"}),
        ([45321, 45322], ["23:30", str(1 / 24)], {"time_format": "excel"}),
    ],
    ids=["text", "timestamp and time", "date and duration", "integers", "serial dates"],
)
def test_date_column_and_time_column_are_joined(dates, times, options):
    frame = pd.DataFrame({"stay": 1, "date": dates, "time": times, "hr": [80, 90]})
    cohort = read_table(frame, id="stay", time=["date", "time"], step="1h", **options).cohort
    assert cohort.start_times.tolist() == ["2024-01-30T23:00:00"]
    np.testing.assert_equal(cohort.values, [[80], [np.nan], [90]])


def test_date_without_a_time_of_day_is_rejected():
    with pytest.raises(FitlightError, match=r"'date \+ time' is empty where series 1 has a value of 'hr'"):
        make_table(
            "stay,date,time,hr\n1,2024-01-30,23:30,80\n1,2024-01-31,,90\n", time=["date", "time"], step="1h"
        ).read()


@pytest.mark.parametrize("step", [None, "1h"])
def test_excel_serial_dates_are_rejected(step):
    with pytest.raises(FitlightError, match=r"Excel serial dates, such as 45321\.25: set time_format='excel'"):
        read_single_series([45321.25, 45321.5], step=step)


def test_excel_serial_dates_are_rounded_to_seconds():
    cohort = read_single_series([45321.0416666, 45321.0833333], step="1h", time_format="excel")
    assert cohort.start_times.tolist() == ["2024-01-30T01:00:00"]
    assert cohort.values[:, 0].tolist() == [2, 3]


def test_numeric_step_accepts_numbers_that_resemble_serial_dates():
    assert read_single_series([45321, 45322], step=1).lengths.tolist() == [2]


def test_text_durations_stay_aligned_across_row_groups():
    hours = np.random.default_rng(0).integers(0, 40, 20_000)
    frame = pd.DataFrame({"stay": 1, "time": [f"{hour}:30" for hour in hours], "x": hours + 0.5})
    frame.to_parquet("data.parquet", row_group_size=1000)
    cohort = read_table("data.parquet", id="stay", time="time", step="1h").cohort
    np.testing.assert_equal(cohort.values[:, 0], np.arange(40) + 0.5)
