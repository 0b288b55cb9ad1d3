"""Decimal marks, thousands separators and wide tables."""

import numpy as np
import pandas as pd
import pytest

from fitlight import FitlightError
from tests.support.tables import make_table, read_single_series

AMBIGUOUS_CSV = "stay;hour;x\n1;0;950\n1;1;1.250\n"


def test_unambiguous_thousands_separators_are_parsed():
    assert read_single_series([0, 1], ["1,234.5", "1,234,567"]).values[:, 0].tolist() == [1234.5, 1234567]


def test_explicit_decimal_point_makes_comma_a_thousands_separator():
    assert read_single_series([0, 1], ["1,234", "5"], decimal=".").values[:, 0].tolist() == [1234, 5]


def test_explicit_decimal_comma_makes_point_a_thousands_separator():
    assert make_table(AMBIGUOUS_CSV, decimal=",").cohort.values[:, 0].tolist() == [950, 1250]


def test_decimal_comma_is_inferred_from_other_numbers():
    assert read_single_series([0, 1], ["1,234", "5,5"]).values[:, 0] == pytest.approx([1.234, 5.5])


def test_decimal_point_is_inferred_from_other_numbers():
    cohort = make_table("stay;hour;x\n1;0;7.25\n1;1;7.250\n").cohort
    assert cohort.schema.names == ["x"]
    assert cohort.values[:, 0].tolist() == [7.25, 7.25]


def test_ambiguous_decimal_mark_is_rejected():
    with pytest.raises(FitlightError, match="set `decimal`"):
        make_table(AMBIGUOUS_CSV).read()


def test_table_wider_than_the_prefetch_limit_is_read():
    values = np.random.default_rng(0).random((4, 1000)).round(3)
    frame = pd.DataFrame(values).add_prefix("x").assign(stay=1, hour=range(4))
    np.testing.assert_allclose(make_table(frame.to_csv(index=False)).cohort.values, values, rtol=1e-6)
