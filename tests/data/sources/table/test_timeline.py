"""The start, end and length of each series."""

import pytest

from fitlight import FitlightError
from tests.support.tables import REFERENCE_CSV, make_table, read_single_series

BOUNDED_CSV = "stay,hour,x,in,out\n" + "".join(
    f"a,{hour},{hour},1.5,4\nb,{hour},{hour},0,\nc,{hour},{hour},0,0\n" for hour in range(6)
)


def test_start_and_end_columns_exclude_rows_and_empty_series():
    cohort = make_table(BOUNDED_CSV, start="in", end="out").cohort
    assert cohort.ids.tolist() == ["a", "b"]
    assert cohort.schema.names == ["x"]
    assert cohort.values[:, 0].tolist() == [2, 3, 0, 1, 2, 3, 4, 5]
    assert "such as c" in "".join(cohort.notes)


def test_duration_counts_from_the_start():
    assert make_table(BOUNDED_CSV, features=["x"], start=1, duration=2).cohort.values[:, 0].tolist() == [1, 2] * 3


def test_long_gap_between_numeric_times_is_rejected():
    with pytest.raises(FitlightError, match=r"series 007, column 'hour' jumps from 0\.5 to 500"):
        make_table(REFERENCE_CSV.replace("3.2", "500")).read()


def test_long_gap_between_timestamps_is_rejected():
    with pytest.raises(FitlightError, match=r"column 'hour' jumps .* to 2204-01-01T11:00"):
        read_single_series(["2024-01-01 10:00", "2204-01-01 11:00"], step="1h")


def test_series_above_the_step_limit_is_rejected():
    with pytest.raises(FitlightError, match="the limits are"):
        make_table(REFERENCE_CSV.replace("3.2", "1e15"), max_gap=10**16).read()


def test_reading_without_a_time_is_rejected():
    with pytest.raises(FitlightError, match="'hour' is empty where series 007"):
        make_table(REFERENCE_CSV.replace("3.2", "")).read()
