"""The public MIMIC-III demo, compared with values computed from its raw rows without DuckDB or the item tables."""

import csv
from datetime import datetime
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from fitlight.data import MIMIC

CAREVUE_STAY_ID = "258147"
"""A stay with one ventilation episode, which ends with a charted extubation, and two vasopressors."""
METAVISION_STAY_ID = "205170"
VITAL_ITEMS = {"HeartRate": {211, 220045}, "RespRate": {615, 618, 220210, 224690}, "Temp": {676, 678, 223761, 223762}}
LAB_ITEMS = {"CREATININE": {50912}, "POTASSIUM": {50971, 50822}, "HEMOGLOBIN": {51222, 50811}}
FAHRENHEIT_ITEMS = {678, 223761}
VASOPRESSOR_ITEMS = {221906, 221289, 221749, 222315, 221662, 221653, 221986}


@pytest.fixture(scope="module")
def root(open_data):
    return open_data / "mimic-iii-demo"


@cache
def read_cohort(root, task):
    return MIMIC(str(root), task, cache=None).cohort


def read_series(root, task, stay_id):
    """Return one stay's hourly values by feature name, and its [hour, output] labels."""
    cohort = read_cohort(root, task)
    start = 48 * cohort.ids.tolist().index(stay_id)
    steps = slice(start, start + 48)
    return dict(zip(cohort.schema.names, cohort.values[steps].T, strict=True)), cohort.labels[steps]


def read_rows(root, table, column, value):
    """Return the rows of `table` whose `column` equals `value`."""
    with (root / f"{table}.csv").open() as file:
        lines = [line for index, line in enumerate(file) if index == 0 or value in line]
    return [row for row in csv.DictReader(lines) if row[column] == value]


def read_stay(root, stay_id):
    (stay,) = read_rows(root, "ICUSTAYS", "icustay_id", stay_id)
    return stay


def compute_hour(stay, timestamp):
    """Return the hours from the stay's ICU admission to `timestamp`."""
    return (datetime.fromisoformat(timestamp) - datetime.fromisoformat(stay["intime"])).total_seconds() / 3600


def compute_hourly_mask(intervals):
    """Return whether any (start, end) interval overlaps each of the 48 hours."""
    return [any(start < hour + 1 and end > hour and end > start for start, end in intervals) for hour in range(48)]


@pytest.mark.parametrize(("stay_id", "system"), [(CAREVUE_STAY_ID, "carevue"), (METAVISION_STAY_ID, "metavision")])
def test_hourly_values_match_raw_rows(root, stay_id, system):
    stay = read_stay(root, stay_id)
    assert stay["dbsource"] == system
    values, _ = read_series(root, "mortality", stay_id)
    chart_rows = read_rows(root, "CHARTEVENTS", "icustay_id", stay_id)
    lab_rows = read_rows(root, "LABEVENTS", "subject_id", stay["subject_id"])
    for name, items in (VITAL_ITEMS | LAB_ITEMS).items():
        bins = [[] for _ in range(48)]
        for row in chart_rows if name in VITAL_ITEMS else lab_rows:
            if int(row["itemid"]) in items and float(row["valuenum"] or 0) > 0 and row.get("error") != "1":
                value = float(row["valuenum"])
                hour = compute_hour(stay, row["charttime"])
                if 0 <= hour < 48:
                    bins[int(hour)].append((value - 32) / 1.8 if int(row["itemid"]) in FAHRENHEIT_ITEMS else value)
        assert any(bins)
        expected = [np.mean(readings or np.nan) for readings in bins]
        np.testing.assert_allclose(values[name], expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("stay_id", [CAREVUE_STAY_ID, METAVISION_STAY_ID])
def test_mortality_label_matches_time_of_death(root, stay_id):
    stay = read_stay(root, stay_id)
    (admission,) = read_rows(root, "ADMISSIONS", "hadm_id", stay["hadm_id"])
    _, labels = read_series(root, "mortality", stay_id)
    assert (labels == (stay["intime"] <= admission["deathtime"] <= stay["outtime"])).all()


@pytest.mark.parametrize(
    ("output_index", "table", "items"), [(1, "PROCEDUREEVENTS_MV", {225792}), (2, "INPUTEVENTS_MV", VASOPRESSOR_ITEMS)]
)
def test_metavision_interventions_match_raw_intervals(root, output_index, table, items):
    stay = read_stay(root, METAVISION_STAY_ID)
    intervals = [
        (compute_hour(stay, row["starttime"]), compute_hour(stay, row["endtime"]))
        for row in read_rows(root, table, "icustay_id", METAVISION_STAY_ID)
        if int(row["itemid"]) in items and row["statusdescription"] != "Rewritten"
    ]
    expected = compute_hourly_mask(intervals)
    _, labels = read_series(root, "intervention", METAVISION_STAY_ID)
    assert 0 < sum(expected) < 48
    assert labels[:, output_index].tolist() == expected


@pytest.fixture(scope="module")
def carevue_labels(root):
    return read_series(root, "intervention", CAREVUE_STAY_ID)[1]


def test_carevue_ventilation_ends_at_extubation(root, carevue_labels):
    stay = read_stay(root, CAREVUE_STAY_ID)
    rows = read_rows(root, "CHARTEVENTS", "icustay_id", CAREVUE_STAY_ID)
    ventilator_rows = [row for row in rows if row["itemid"] in ("720", "505", "506") and row["value"]]
    start = min(compute_hour(stay, row["charttime"]) for row in ventilator_rows)
    end = min(compute_hour(stay, row["charttime"]) for row in rows if row["value"] == "Extubated")
    assert 0 < end < 48
    assert carevue_labels[:, 1].tolist() == compute_hourly_mask([(start, end)])


def test_carevue_vasopressor_matches_positive_rates(root, carevue_labels):
    stay = read_stay(root, CAREVUE_STAY_ID)
    rows = read_rows(root, "INPUTEVENTS_CV", "icustay_id", CAREVUE_STAY_ID)
    intervals = []
    for item in ("30120", "30125"):
        rates = {}
        for row in rows:
            is_stopped = row["stopped"] in ("Stopped", "D/C'd")
            if row["itemid"] == item and (row["rate"] or is_stopped):
                rates[compute_hour(stay, row["charttime"])] = 0 if is_stopped else float(row["rate"])
        intervals += [(start, end) for start, end in pairwise(sorted(rates)) if rates[start] > 0]
    expected = compute_hourly_mask(intervals)
    assert 0 < sum(expected) < 48
    assert carevue_labels[:, 2].tolist() == expected


def test_other_label_is_positive_without_any_intervention(carevue_labels):
    assert (carevue_labels[:, 3] == 1 - carevue_labels[:, :3].max(1)).all()
