"""The cohort that is assembled from a table: its values, notes, groups and splits."""

import random
from contextlib import chdir

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitlight import FitlightError
from fitlight.data import Table
from tests.support.tables import REFERENCE_CSV, assert_reference_cohort, make_table


@pytest.fixture(scope="module")
def reference_cohort(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("table")):
        return make_table(REFERENCE_CSV, label="died").cohort


def test_wide_table_is_binned(reference_cohort):
    assert_reference_cohort(reference_cohort)


def test_notes_summarize_each_variable(reference_cohort):
    expected = {
        "hr numeric 50.0% 60 to 85",
        "age static numeric 100.0% 45 to 61",
        "ward categorical 66.7% CCU, ICU, Ward",
    }
    assert expected < {" ".join(line.split()) for line in reference_cohort.notes}


def test_start_times_are_recorded(reference_cohort):
    assert reference_cohort.start_times.tolist() == ["0", "1"]


@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.integers(0, 40), st.sampled_from("uv"), st.integers(2, 99)), min_size=1
    )
)
def test_long_and_wide_layouts_match_reference_binning(tmp_path_factory, readings):
    path = tmp_path_factory.mktemp("table") / "data.csv"
    values_by_cell = {}
    long_lines = ["stay,hour,variable,value"]
    wide_lines = ["stay,hour,u,v"]
    for stay, tenths, name, value in readings:
        values_by_cell.setdefault((stay, tenths // 3, name), []).append(value)
        long_lines.append(f"{stay},{tenths / 10},{name},{value}")
        wide_lines.append(f"{stay},{tenths / 10},{value if name == 'u' else ''},{value if name == 'v' else ''}")
    # Empty rows prevent a column from being inferred as static.
    wide_lines += [f"{stay},{tenths / 10},," for stay, tenths, _, _ in readings]
    names = sorted({name for _, _, name, _ in readings})
    for lines in (long_lines, wide_lines):
        path.write_text("\n".join(lines))
        cohort = Table(str(path), "stay", "hour", step=0.3, start=0, features=names, cache=None).cohort
        steps = [
            (stay, step) for stay, length in zip(cohort.ids, cohort.lengths, strict=True) for step in range(length)
        ]
        expected = [[np.mean(values_by_cell.get((*step, name), np.nan)) for name in names] for step in steps]
        np.testing.assert_allclose(cohort.values, expected, rtol=1e-6)
        assert np.count_nonzero(~np.isnan(expected)) == len(values_by_cell)


GROUPED_CSV = "stay,hour,x,patient,fold\n" + "\n".join(
    f"{stay},{hour},{random.Random(stay + hour).random()},p{stay // 3},{'Test' if stay < 9 else 'train'}"
    for stay in range(60)
    for hour in (0, 1)
)


def assert_each_patient_has_one_split(data):
    assert data.cohort.schema.names == ["x"]
    assert set(data.splits) == {"train", "val", "test"}
    assert len(set(zip(data.cohort.groups, data.splits, strict=True))) == 20


def test_random_split_keeps_groups_together():
    assert_each_patient_has_one_split(make_table(GROUPED_CSV, group="patient", exclude=["fold"]))


def test_split_column_assigns_splits():
    data = make_table(GROUPED_CSV, group="patient", split_column="fold")
    assert_each_patient_has_one_split(data)
    assert data.get_rows("test").tolist() == list(range(9))


def test_group_in_two_splits_is_rejected():
    with pytest.raises(FitlightError, match="group p2 in both test and train"):
        make_table(GROUPED_CSV.replace("p3,", "p2,"), group="patient", split_column="fold").read()
