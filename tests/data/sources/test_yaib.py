"""YAIB cohorts, compared with their Parquet files as pandas reads them."""

import numpy as np
import pandas as pd
import pytest

from fitlight.data import YAIB


@pytest.mark.parametrize(
    ("name", "task", "label_per"),
    [("mortality24", "binary", "series"), ("sepsis", "binary", "step"), ("los", "regression", "step")],
)
def test_cohort_matches_source_files(open_data, name, task, label_per):
    root = open_data / "yaib/cohorts" / name
    cohort = YAIB(str(root)).cohort
    expected = pd.read_parquet(root / "dyn.parquet")
    expected = expected.merge(pd.read_parquet(root / "sta.parquet"), how="left")
    expected = expected.merge(pd.read_parquet(root / "outc.parquet"), how="left")
    expected["sex=Male"] = expected.pop("sex").map({"Female": 0, "Male": 1})
    assert (cohort.schema.task, cohort.schema.label_per, len(cohort.schema.context)) == (task, label_per, 4)
    np.testing.assert_equal(np.repeat(cohort.ids, cohort.lengths), expected.stay_id.astype(str))
    np.testing.assert_equal(cohort.values, expected[cohort.schema.names].to_numpy(np.float32))
    np.testing.assert_equal(cohort.labels[:, 0], expected.label.to_numpy(np.float32))


def write_cohort(root, times, labels=(0, 1, 0, 1)):
    """Write four stays with the [3] `times`, and outc.parquet unless `labels` is None. Return the directory's path."""
    root.mkdir()
    stays = np.arange(1, 5)
    dynamic = {"stay_id": stays.repeat(3), "time": np.tile(times, 4), "hr": np.linspace(60.5, 99, 12)}
    pd.DataFrame(dynamic).to_parquet(root / "dyn.parquet")
    pd.DataFrame({"stay_id": stays, "age": [70.5, 50.0, 61.0, 44.0]}).to_parquet(root / "sta.parquet")
    if labels is not None:
        pd.DataFrame({"stay_id": stays, "label": labels}).to_parquet(root / "outc.parquet")
    return str(root)


@pytest.mark.parametrize("options", [{}, {"step": "2h"}, {"duration": "120min"}])
def test_numeric_times_are_hours(tmp_path, options):
    hours = np.array([0, 1, 3])
    actual = YAIB(write_cohort(tmp_path / "numbers", hours), **options).cohort
    expected = YAIB(write_cohort(tmp_path / "durations", pd.to_timedelta(hours, "h")), **options).cohort
    assert (actual.schema.step, actual.schema.time_unit) == (expected.schema.step, "hour")
    assert actual.notes[0] == expected.notes[0]
    np.testing.assert_equal(actual.values, expected.values)


def test_outcome_file_is_optional_without_label(tmp_path):
    cohort = YAIB(write_cohort(tmp_path / "cohort", [0, 1, 2], None), label=None).cohort
    assert (cohort.schema.names, cohort.labels) == (["hr", "age"], None)


@pytest.mark.parametrize(
    ("labels", "task", "revision"),
    [([0, 1, 2, 1], "multiclass", 2), ([1.0, 2.0, 3.0, 1.0], "multiclass", 2), ([3, 24, 168, 7], "regression", 1)],
)
def test_small_integer_labels_are_classes(tmp_path, labels, task, revision):
    data = YAIB(write_cohort(tmp_path / "cohort", [0, 1, 2], labels))
    assert (data.cohort.schema.task, data.revision) == (task, revision)
