"""Text results, reserved prefixes, timed attributes, units, names and splits, as MEDS 0.4 converters write them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fitlight import FitlightError
from fitlight.data import MEDS

END = pd.Timestamp("2030-05-01 12:00")
NAN = np.nan
SPLITS = ["train", "train", "tuning", "tuning", "held_out", "external", None]
METADATA = [
    ("LAB//RESULT//1//ng/mL", "Troponin", "ng/mL"),
    ("LAB//SPECIMEN_COLLECTED//1", "Troponin", None),
    ("ICU_CHART//220052//mmHg", "Arterial pressure, mean, by a transducer that is level with the atrium", "mm[Hg]"),
    ("GENDER//F", "Sex of the patient: F (hosp/patients.gender, documented as genotypical sex)", None),
]


def make_events(subject):
    """Return one subject's (hours before `END`, code, numeric_value, text_value, unit) rows."""
    parity = subject % 2
    return [
        (None, "GENDER//F", None, None, None),
        (None, "BLOOD_GROUP", None, "AB"[parity], None),
        (8766 * 60, "MEDS_BIRTH//home", None, None, None),
        (900, "INSURANCE//Private", None, None, None),
        (100, "HOSPITAL_ADMISSION//URGENT", None, None, None),
        (100, f"INSURANCE//{['Medicare', 'Medicaid'][parity]}", None, None, None),
        (100, f"HOUSING//{['Own', 'None'][parity]}", None, None, None),
        (2.6, "RHYTHM", None, "Sinus", None),
        (2.5, "RHYTHM", None, ["SINUS", "VT"][parity], None),
        (2.5, "LAB//SPECIMEN_COLLECTED//1", None, None, None),
        (2.5, "LAB//RESULT//1//ng/mL", 2, "2.0", None),
        (2.4, "LAB//RESULT//1//ng/mL", None, "4", None),
        (1.5, "LAB//RESULT//1//ng/mL", None, ["<0.5", ">50"][parity], None),
        (0.5, "LAB//RESULT//1//ng/mL", None, "Haemolysed", None),
        (1.5, "NOTE", None, f"Seen with Ms {subject}", None),
        (1.4, "NOTE", None, f"Discussed with Dr {subject}", None),
        (1.5, "ICU_CHART//220052//mmHg", 70, "70", None),
        (1.5, "INFUSION", 500, None, "ml"),
        (1.4, "INFUSION", 300, None, "mL"),
        (1.3, "INFUSION", 1, None, "L"),
        (2.5, "DRUG", None, None, None),
        (0.5, "DRUG", None, "Refused", None),
        (0, "MEDS_DEATH//hospital", None, None, None),
        (-1, "INSURANCE//Other", None, None, None),
    ]


def write_dataset(root, events_by_subject, splits=SPLITS):
    """Write a data set with one label at `END` for each subject, and return its path."""
    rows = [(subject, *row) for subject, events in enumerate(events_by_subject) for row in events]
    events = pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value", "text_value", "unit"])
    subjects = events[["subject_id"]].drop_duplicates()
    frames = {
        "data/0": events.assign(time=END - pd.to_timedelta(events.time, "h")),
        "tasks/died": subjects.assign(prediction_time=END, boolean_value=subjects.subject_id % 2 == 0),
        "metadata/codes": pd.DataFrame(METADATA, columns=["code", "description", "unit"]),
        "metadata/subject_splits": subjects.assign(split=splits).dropna(),
    }
    for name, frame in frames.items():
        (root / name).parent.mkdir(exist_ok=True)
        frame.to_parquet(root / f"{name}.parquet")
    return str(root)


def get_columns(cohort, prefix):
    """Return the first two series' values of the features whose names start with `prefix`, as lists by name."""
    names = cohort.schema.names
    return {name: cohort.values[:6, index].tolist() for index, name in enumerate(names) if name.startswith(prefix)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("meds"), map(make_events, range(7)))


@pytest.fixture(scope="module")
def data(root):
    return MEDS(root, duration="3h", censored="limit", cache=None)


def test_text_results_are_latest_levels(data):
    expected = {"RHYTHM=Sinus": [1, NAN, NAN, 0, NAN, NAN], "RHYTHM=VT": [0, NAN, NAN, 1, NAN, NAN]}
    np.testing.assert_equal(get_columns(data.cohort, "RHYTHM"), expected)


def test_code_with_optional_text_keeps_all_events(data):
    expected = {"DRUG": [1, NAN, 1] * 2, "DRUG=Refused": [NAN, NAN, 1] * 2}
    np.testing.assert_equal(get_columns(data.cohort, "DRUG"), expected)


def test_exclude_accepts_one_level_or_unit(root):
    cohort = MEDS(root, duration="3h", codes=["RHYTHM", "INFUSION"], exclude=["RHYTHM=VT", "INFUSION (L)"]).read()
    columns = get_columns(cohort, ("RHYTHM", "INFUSION"))
    assert (list(columns), columns["INFUSION"][1]) == (["RHYTHM=Sinus", "INFUSION"], 400)


def test_static_text_results_are_levels(data):
    assert get_columns(data.cohort, "BLOOD_GROUP")["BLOOD_GROUP=B"] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("censored", "low", "high"), [("limit", 0.5, 50), ("half", 0.25, 50), ("missing", NAN, NAN)])
def test_numeric_code_keeps_numeric_censored_and_other_text(root, censored, low, high):
    columns = get_columns(MEDS(root, duration="3h", censored=censored).read(), "Troponin (RESULT ng/mL)")
    np.testing.assert_equal(list(columns.values()), [[3, low, NAN, 3, high, NAN], [0, low * 0, 1] * 2])


def test_censored_result_raises_by_default(root):
    with pytest.raises(FitlightError, match="set `censored` to limit, half or missing"):
        MEDS(root, duration="3h").read()


def test_free_text_is_a_counted_event_and_is_not_stored(data):
    np.testing.assert_equal(get_columns(data.cohort, "NOTE"), {"NOTE": [NAN, 1, NAN] * 2})
    assert "no column: NOTE 14 of 14." in repr(data)
    assert "Seen" not in str(data.cohort.schema.to_dict())


def test_reserved_prefixes_give_age_and_no_feature(data):
    assert get_columns(data.cohort, ("age", "MEDS")) == {"age": [60] * 6}


def test_timed_attributes_are_static_and_have_latest_known_level(data):
    columns = get_columns(data.cohort, ("INSURANCE", "HOUSING"))
    levels = [{name for name, column in columns.items() if column[step]} for step in (0, 5)]
    assert levels == [{"INSURANCE=Medicare", "HOUSING=Own"}, {"INSURANCE=Medicaid", "HOUSING=None"}]
    assert all(feature.context for feature in data.cohort.schema.features if feature.name in columns)


def test_event_units_are_separate_columns(data):
    columns = get_columns(data.cohort, "INFUSION")
    assert {name: column[1] for name, column in columns.items()} == {"INFUSION (mL)": 400, "INFUSION (L)": 1}


def test_names_are_short_and_distinct_and_have_units(data):
    expected = {
        ("Troponin (RESULT ng/mL)", "ng/mL"),
        ("Troponin (SPECIMEN_COLLECTED)", ""),
        ("Arterial pressure, mean, by a transducer that is level with…", "mm[Hg]"),
        ("GENDER=F", ""),
    }
    assert expected <= {(feature.name, feature.unit) for feature in data.cohort.schema.features}


def test_other_splits_are_loaded_but_not_merged_with_held_out(data):
    assert (data.get_rows("test").tolist(), len(data.get_rows("all"))) == ([4], 7)
    assert "1 in external, 1 in no split" in repr(data)


def test_only_other_split_replaces_absent_held_out(tmp_path):
    root = write_dataset(tmp_path, map(make_events, range(3)), ["train", "tuning", "external"])
    assert MEDS(root, censored="limit").read().splits.tolist() == ["train", "val", "test"]


def test_duration_accepts_years(root):
    assert MEDS(root, duration="1y", step="1d", censored="limit").read().lengths[0] == 365


def test_recoded_text_results_of_new_data_raise(data, tmp_path):
    events = [[(1, "RHYTHM", None, "SR", None)] * 10]
    with pytest.raises(FitlightError, match=r"'RHYTHM' have a text or unit such as 'SR'.*checked"):
        MEDS(write_dataset(tmp_path, events, ["held_out"])).prepare_for(data.describe_training_data())


def test_models_of_revision_1_receive_their_original_input(root, data):
    codes = [{"code": "RHYTHM", "has_number": False, "is_static": False}]
    codes += [{"code": "LAB//RESULT//1//ng/mL", "has_number": True, "is_static": False}]
    schema = replace(data.cohort.schema, features=data.cohort.schema.features[:2], reading={"codes": codes, "steps": 3})
    cohort = MEDS(root).copy_with(training_schema=schema).read()
    np.testing.assert_equal(cohort.values[:3], [[1, 2], [NAN, NAN], [NAN, NAN]])


def test_revision_changes_only_if_reading_does(data, tmp_path):
    root = write_dataset(tmp_path, [[(1, "HR", 80, "80", None)]], ["train"])
    assert (MEDS(root).revision, data.revision) == (1, 2)
