"""Data frames as table origins."""

from pathlib import Path

import polars as pl
import pytest

from fitlight import FitlightError, read_table
from tests.support.tables import REFERENCE_OPTIONS, assert_reference_cohort, make_reference_frame

FRAME_FACTORIES = {
    "pandas": make_reference_frame,
    "named index": lambda: make_reference_frame().set_index(["stay", "hour"]),
    "extension dtypes": lambda: make_reference_frame().convert_dtypes().astype({"ward": "category"}),
    "mixed objects": lambda: make_reference_frame().astype({"hr": object}).replace({"hr": {90.0: "90"}}),
    "Polars": lambda: pl.from_pandas(make_reference_frame()),
    "lazy Polars": lambda: pl.from_pandas(make_reference_frame()).lazy(),
}


@pytest.mark.parametrize("make_frame", FRAME_FACTORIES.values(), ids=FRAME_FACTORIES)
def test_frame_is_read_without_a_cache(make_frame):
    assert_reference_cohort(read_table(make_frame(), **REFERENCE_OPTIONS).cohort)
    assert not Path("data").exists()


def test_labels_and_statics_may_be_frames():
    frame = make_reference_frame()
    per_stay = frame.groupby("stay")[["age", "died"]].first()
    data = read_table(
        frame[["stay", "hour", "hr"]], **REFERENCE_OPTIONS, labels=per_stay[["died"]], statics=per_stay[["age"]]
    )
    assert data.cohort.schema.names == ["hr", "age"]
    assert data.cohort.labels[:, 0].tolist() == [1, 1, 1, 1, 0, 0]


def test_fingerprint_is_of_the_frame_at_read_time():
    frame = make_reference_frame()
    original = read_table(frame, **REFERENCE_OPTIONS)
    frame.loc[0, "hr"] = 81
    assert original.fingerprint == read_table(make_reference_frame(), **REFERENCE_OPTIONS).fingerprint
    assert original.fingerprint != read_table(frame, **REFERENCE_OPTIONS).fingerprint


def test_unsupported_type_is_rejected():
    with pytest.raises(FitlightError, match="pandas or Polars frame, got list"):
        read_table([1, 2], **REFERENCE_OPTIONS)
