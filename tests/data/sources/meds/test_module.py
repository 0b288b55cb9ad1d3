"""The MEDS source, compared with independently computed values."""

import shutil
from datetime import datetime, timedelta

import meds
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fitlight import FitlightError
from fitlight.data import MEDS
from fitlight.data.sources.meds.codes import Code

NOON = datetime(2030, 5, 1, 12)
NAN = np.nan


def write_table(schema, rows, path):
    """Write `rows` as Parquet, after validating them against a schema of the `meds` package."""
    table = schema.align(pa.Table.from_pylist(rows))
    schema.validate(table)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def make_events(subject):
    """Return one subject's event rows, which include events on both boundaries of the 3 hours before `NOON`."""
    timed_events = [
        (-180, "HR", 500),
        (-179, "HR", 60),
        (-120, "HR", 80),
        (-30, "DRUG", None),
        (0, "HR", 90 + subject),
        (1, "HR", 500),
        (1, meds.death_code, None),
    ]
    if subject != 2:
        timed_events.append((-90, "LAB//1", 2.5))
    rows = [(None, f"GENDER//{'FM'[subject % 2]}", None), (NOON - timedelta(365.25 * 60), meds.birth_code, None)]
    rows += [(NOON + timedelta(minutes=minutes), code, value) for minutes, code, value in sorted(timed_events, key=str)]
    return [{"subject_id": subject, "time": time, "code": code, "numeric_value": value} for time, code, value in rows]


def write_dataset(root, label_column="boolean_value", labels=(False, True, False, True, True)):
    """Write four subjects and a task `died` with five labels under `root`, and return `root`."""
    write_table(meds.DataSchema, make_events(1) + make_events(2), root / meds.data_subdirectory / "train/0.parquet")
    write_table(meds.DataSchema, make_events(3) + make_events(4), root / meds.data_subdirectory / "other/0.parquet")
    split_names = [meds.train_split, meds.train_split, meds.tuning_split, meds.held_out_split]
    splits = [{"subject_id": subject, "split": name} for subject, name in enumerate(split_names, 1)]
    write_table(meds.SubjectSplitSchema, splits, root / meds.subject_splits_filepath)
    codes = [{"code": "HR", "description": "Heart rate", "parent_codes": ["LOINC/8867-4"]}]
    write_table(meds.CodeMetadataSchema, codes, root / meds.code_metadata_filepath)
    prediction_times = [(1, NOON), (2, NOON), (3, NOON), (4, NOON), (1, NOON - timedelta(hours=2))]
    label_rows = [
        {"subject_id": subject, "prediction_time": time, label_column: label}
        for (subject, time), label in zip(prediction_times, labels, strict=True)
    ]
    write_table(meds.LabelSchema, label_rows, root / "tasks/died/0.parquet")
    return root


def make_data_module(root, duration="3h", **options):
    return MEDS(str(root), duration=duration, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("meds"))


@pytest.fixture(scope="module")
def data(root, tmp_path_factory):
    return make_data_module(root, cache=str(tmp_path_factory.mktemp("cache")))


def test_features_are_ranked_and_named_by_description(data):
    assert data.cohort.schema.names == ["Heart rate", "LAB//1", "DRUG", "GENDER=M", "GENDER=F", "age"]


def test_series_id_combines_subject_and_prediction_time(data):
    assert data.cohort.ids[:2].tolist() == ["1@2030-05-01T10:00:00", "1@2030-05-01T12:00:00"]


def test_published_splits_are_used(data):
    assert data.splits.tolist() == ["train", "train", "train", "val", "test"]


def test_labels_follow_series_order(data):
    assert data.cohort.schema.outputs == ("died",)
    assert data.cohort.labels[::3, 0].tolist() == [1, 0, 1, 0, 1]


def test_series_covers_window_before_prediction_time(data):
    expected = [[70, NAN, NAN, 1, 0, 60], [NAN, 2.5, NAN, 1, 0, 60], [91, NAN, 1, 1, 0, 60]]
    np.testing.assert_allclose(data.cohort.values[3:6], expected)
    np.testing.assert_allclose(data.cohort.values[:3, 0], [NAN, 500, 70])


def test_event_without_value_is_an_indicator_input(data):
    drug = next(data.batches("all")).values[1, :, 2]
    assert drug[0] == drug[1] == drug[2] - 1


def test_n_codes_and_exclude_limit_features(root):
    assert make_data_module(root, n_codes=1, exclude=["gender"]).cohort.schema.names == ["Heart rate", "age"]


@pytest.fixture(scope="module")
def named_codes_data(root, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    return make_data_module(root, codes=["DRUG", "heart rate"], step="30min", cache=cache)


def test_codes_are_selected_by_code_or_description(named_codes_data):
    assert named_codes_data.cohort.schema.names[:2] == ["DRUG", "Heart rate"]


def test_new_data_uses_codes_and_steps_of_training_data(root, named_codes_data):
    prepared = MEDS(str(root)).prepare_for(named_codes_data.describe_training_data())
    np.testing.assert_equal(prepared.cohort.values, named_codes_data.cohort.values)


def test_metadata_files_are_optional(root):
    shutil.copytree(root, "meds", ignore=shutil.ignore_patterns("metadata"))
    cohort = make_data_module("meds").read()
    assert cohort.schema.names[0] == "HR"
    assert cohort.splits is None


@pytest.mark.parametrize(
    ("label_column", "labels", "task", "outputs"),
    [
        ("float_value", [1.0, 2.0, 3.0, 4.0, 5.0], "regression", ("died",)),
        ("integer_value", [0, 1, 2, 1, 0], "multiclass", ("died=0", "died=1", "died=2")),
        ("categorical_value", ["icu", "ward", "ward", "ward", "icu"], "binary", ("died=icu",)),
    ],
)
def test_task_is_inferred_from_label_column(tmp_path, label_column, labels, task, outputs):
    schema = make_data_module(write_dataset(tmp_path / "meds", label_column, labels)).cohort.schema
    assert (schema.task, schema.outputs) == (task, outputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codes": ["SBP"]}, "'SBP' is in no training series"),
        ({"labels": "sepsis"}, "`labels` must name .* or one of died"),
        ({"duration": "90min"}, "whole number of steps"),
        ({"exclude": ["SBP"]}, "'sbp', which is not a feature"),
    ],
)
def test_invalid_option_raises(root, options, message):
    with pytest.raises(FitlightError, match=message):
        make_data_module(root, **options).read()


def test_event_column_of_wrong_type_raises(root):
    shutil.copytree(root, "meds")
    pd.DataFrame({"subject_id": [1], "time": [1.5], "code": "HR"}).to_parquet("meds/data/extra.parquet")
    with pytest.raises(FitlightError, match=r"extra.parquet is not MEDS: its column 'time' has type double"):
        MEDS("meds").read()


def test_root_without_event_files_raises(root):
    shutil.copytree(root, "meds", ignore=shutil.ignore_patterns("data"))
    with pytest.raises(FitlightError, match="set `root` to a MEDS directory"):
        MEDS("meds").read()


def test_demo_values_match_pandas_reference(open_data):
    root = open_data / "meds-demo"
    cohort = MEDS(str(root)).cohort
    all_events = pd.concat(map(pd.read_parquet, root.glob("data/*/*.parquet")))
    codes = [Code(**code) for code in cohort.schema.reading["codes"] if not code["is_static"]]
    offsets = np.cumsum([0, *(code.column_count for code in codes)])
    for series_id, values in zip(cohort.ids, cohort.values.reshape(14, 24, -1), strict=True):
        subject, time = series_id.split("@")
        events = all_events[all_events.subject_id == int(subject)]
        events = events.assign(step=23 - (pd.Timestamp(time) - events.time) // pd.Timedelta("1h"))
        events_by_code = events[events.step.between(0, 23) & events.code.isin([code.code for code in codes])]
        for code, offset in zip(codes, offsets, strict=False):
            rows = events_by_code[events_by_code.code == code.code]
            if code.has_number:
                rows = rows[rows.unit.str.lower() == code.units[0].lower()] if code.units else rows
                expected = rows.groupby("step").numeric_value.mean()
            else:
                rows = rows[rows.time == rows.groupby("step").time.transform("max")]
                expected = (rows.text_value.str.strip() == code.levels[0]).groupby(rows.step).max().astype(float)
            np.testing.assert_allclose(values[:, offset], expected.reindex(range(24)), rtol=1e-6)
