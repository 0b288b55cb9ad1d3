"""Conversion and cleaning of a variable's readings."""

import numpy as np
import pytest

from fitlight import FitlightError
from tests.support.tables import REFERENCE_CSV, make_table, read_single_series


@pytest.mark.parametrize(
    ("rule", "expected_low", "expected_high"), [("limit", 0.01, 9), ("half", 0.005, 9), ("missing", np.nan, np.nan)]
)
def test_missing_codes_ranges_and_censoring_rule_are_applied(rule, expected_low, expected_high):
    values = ["<0.01", "-999", "pending", "500", ">= 9", "−1.5", "1e1"]
    cohort = read_single_series(range(7), values, censored=rule, missing=[-999, "Pending"], ranges={"X": (None, 10)})
    np.testing.assert_allclose(cohort.values[:, 0], [expected_low, np.nan, np.nan, np.nan, expected_high, -1.5, 10])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("ninety", "column 'hr' contains 'ninety'"),
        ("<30", "column 'hr' contains '<30': set `censored`"),
        ("inf", "column 'hr' contains 'inf'"),
        ('"1,234"', "column 'hr' contains '1,234'.*`decimal`"),
    ],
)
def test_invalid_number_is_rejected(cell, message):
    with pytest.raises(FitlightError, match=message):
        make_table(REFERENCE_CSV.replace(",90,", f",{cell},")).read()


def test_numbers_with_a_suffix_are_not_categories():
    with pytest.raises(FitlightError, match="column 'x' contains '98%'"):
        make_table("stay,hour,x\na,0,98%\na,1,97%\n").read()


def test_dash_among_plus_signs_is_a_level():
    cohort = make_table("stay,hour,x\n1,0,+\n1,1,-\n1,2,++\n").cohort
    assert cohort.schema.names == ["x=+", "x=++", "x=-"]
    assert not np.isnan(cohort.values).any()
