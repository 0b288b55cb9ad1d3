"""A reference table, and helpers that load tables from text."""

import io
from pathlib import Path

import numpy as np
import pandas as pd

from fitlight.data import Table

REFERENCE_CSV = """stay,hour,hr,température,age,ward,died
007,0.0,80,36.5,61,ICU,1
007,0.5,90,,61,ICU,1
007,3.2,,37.25,61,CCU,1
7,1.0,60,,45,Ward,0
7,2.0,62,38.0,45,Ward,0
"""
REFERENCE_HEADER, REFERENCE_BODY = REFERENCE_CSV.split("\n", 1)
REFERENCE_OPTIONS = {"id": "stay", "time": "hour", "label": "died"}
REFERENCE_FEATURES = ["hr", "température", "age", "ward=CCU", "ward=ICU", "ward=Ward"]
REFERENCE_VALUES = [
    [85, 36.5, 61, 0, 1, 0],
    [np.nan, np.nan, 61, np.nan, np.nan, np.nan],
    [np.nan, np.nan, 61, np.nan, np.nan, np.nan],
    [np.nan, 37.25, 61, 1, 0, 0],
    [60, np.nan, 45, 0, 0, 1],
    [62, 38, 45, 0, 0, 1],
]


def make_reference_frame():
    return pd.read_csv(io.StringIO(REFERENCE_CSV), dtype={"stay": str})


def make_table(contents, file_name="data.csv", **options):
    """Write the text or bytes `contents` to `file_name`, and return an unread `Table` for it."""
    Path(file_name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return Table(file_name, **{"id": "stay", "time": "hour", **options})


def read_single_series(times, values=None, **options):
    """Return the cohort of one series with the feature x, whose `values` by default count up from 2."""
    rows = [f'a,"{time}","{value}"' for time, value in zip(times, values or range(2, 99), strict=False)]
    return make_table("\n".join(["stay,hour,x", *rows]), **options).cohort


def assert_reference_cohort(cohort):
    """Assert that `cohort` is the result of reading `REFERENCE_CSV` with `REFERENCE_OPTIONS`."""
    assert [name.casefold() for name in cohort.schema.names] == [name.casefold() for name in REFERENCE_FEATURES]
    assert cohort.ids.tolist() == ["007", "7"]
    assert cohort.lengths.tolist() == [4, 2]
    assert cohort.schema.context == [2]
    np.testing.assert_equal(cohort.values, REFERENCE_VALUES)
    assert cohort.labels[:, 0].tolist() == [1, 1, 1, 1, 0, 0]
    assert cohort.schema.label_per == "series"
