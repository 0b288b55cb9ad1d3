"""The text and the attributes of times."""

import pytest

from fitlight.core.schema import Schema
from fitlight.results.time_axis import TimeAxis, build_time_attributes


@pytest.mark.parametrize(
    ("time_unit", "last_step", "expected"),
    [
        ("day", 0, "2024-03-05 to 2024-03-05"),
        ("day", 1, "2024-03-05 to 2024-03-06"),
        ("hour", 1, "2024-03-05 00:00 to 01:00"),
        ("hour", 24, "2024-03-05 00:00 to 2024-03-06 00:00"),
    ],
)
def test_interval_omits_repeated_date_only_before_time_of_day(time_unit, last_step, expected):
    assert TimeAxis(Schema((), time_unit=time_unit), "2024-03-05T00:00").format_interval(0, last_step) == expected


def test_step_index_is_dimensionless():
    assert build_time_attributes(Schema(())) == {"long_name": "step", "units": "1"}
