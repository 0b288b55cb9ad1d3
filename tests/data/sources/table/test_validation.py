"""Heuristic checks for tables that would load, but probably not as intended."""

import numpy as np
import pytest

from fitlight import FitlightError
from tests.support.tables import make_table

SUSPICIOUS_TABLES = {
    "missing-value code": (
        "stay,hour,x\n1,0,80\n1,1,-999\n1,1.5,90\n",
        r"missing=\[-999\]",
        {"missing": [-999]},
        [80, 90],
    ),
    "valid outlier": (
        "stay,hour,x\n1,0,80\n1,1,9999\n",
        "contains 9999, far from",
        {"ranges": {"x": (0, None)}},
        [80, 9999],
    ),
    "undeclared long layout": (
        "stay,hour,item,result\n1,0,hr,88\n1,0,lactate,2\n1,1,hr,96\n1,1,lactate,4\n",
        "variable='item' and value='result'",
        {"variable": "item", "value": "result"},
        [88, 96],
    ),
}


@pytest.mark.parametrize(("text", "message", "options", "expected"), SUSPICIOUS_TABLES.values(), ids=SUSPICIOUS_TABLES)
def test_suspicious_table_is_rejected_unless_an_option_is_set(text, message, options, expected):
    with pytest.raises(FitlightError, match=message):
        make_table(text).read()
    assert make_table(text, **options).cohort.values[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("stay,hour,x\n1,0,400\n1,1,999\n", ["x"]),
        ("stay,hour,site,x,y\n1,0,arm,80,120\n1,0,leg,82,130\n", ["site=leg", "x", "y"]),
    ],
    ids=["999 near other values", "wide table with repeated times"],
)
def test_similar_valid_table_is_accepted(text, expected_names):
    cohort = make_table(text).cohort
    assert cohort.schema.names == expected_names
    assert not np.isnan(cohort.values).any()
