"""The MIMIC source, on synthetic tables that contain each rule's edge cases."""

import gzip
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from fitlight import FitlightError
from fitlight.data import MIMIC
from tests.support.source_arrays import get_hourly_readings


def format_time(hours):
    """Return the timestamp `hours` after the first ICU admission."""
    return str(datetime(2150, 1, 1, 10, 30) + timedelta(hours=hours))


def make_mimic_iii_tables():
    """Return the CSV lines of each table.

    Stays 11 (CareVue) and 12 (MetaVision) are included. Stay 21 is a child's, 31 is too short, and 32 has no vitals.
    """
    numeric_events = [
        (11, 211, 0, 80),
        (11, 211, 0.99, 90),
        (11, 211, 1, 70),
        (11, 211, 2, 300),
        (11, 211, -0.1, 50),
        (11, 211, 48, 50),
    ]
    numeric_events += [
        (11, 678, 3, 98.6),
        (11, 676, 3.5, 38),
        (11, 646, 4, 100),
        (11, 646, 5, 0),
        (12, 220045, 60, 66),
        (21, 211, 1, 99),
    ]
    numeric_events += [(11, 505, hour, 5) for hour in (1, 4, 20, 22, 30, 33)]
    text_events = [(11, 640, 6.5, "Extubated"), (11, 467, 23, "Nasal Cannula"), (11, 467, 26, "Nasal Cannula")]
    text_events += [
        (11, 467, 30, "Bipap Mask "),
        (11, 467, 33, "Bipap Mask"),
        (11, 1, 40, ""),
        (11, 999, 1, '"a, ""b"""'),
    ]
    return {
        "patients": [
            "subject_id,gender,dob",
            "1,F,1850-01-01 00:00:00",
            "2,M,2132-01-02 00:00:00",
            "3,M,2100-01-01 00:00:00",
        ],
        "admissions": [
            "subject_id,hadm_id,admittime,deathtime,ethnicity,hospital_expire_flag",
            f"1,10,{format_time(-1)},{format_time(110)},HISPANIC OR LATINO,1",
            f"2,20,{format_time(-1)},,WHITE,0",
            f"3,30,{format_time(-1)},,WHITE,0",
        ],
        "icustays": ["subject_id,hadm_id,icustay_id,intime,outtime"]
        + [
            f"{stay // 10},{stay // 10}0,{stay},{format_time(start)},{format_time(end)}"
            for stay, start, end in [(11, 0, 48), (12, 60, 111), (21, 0, 99), (31, 0, 47.9), (32, 60, 120)]
        ],
        "chartevents": [
            "icustay_id,itemid,charttime,value,valuenum,error",
            f"11,211,{format_time(7)},1,1,1",
            f",211,{format_time(7)},1,1,0",
        ]
        + [f"{stay},{item},{format_time(hour)},{value},{value}," for stay, item, hour, value in numeric_events]
        + [f"{stay},{item},{format_time(hour)},{text},," for stay, item, hour, text in text_events],
        "labevents": ["subject_id,hadm_id,itemid,charttime,valuenum"]
        + [
            f"{patient},,50912,{format_time(hour)},{value}"
            for patient, hour, value in [(1, 2, 1.5), (1, 3, 151), (1, 61, 2), (3, 61, 1)]
        ],
        "inputevents_cv": ["icustay_id,itemid,charttime,rate,amount,stopped"]
        + [
            f"11,{item},{format_time(hour)},{dose_fields}"
            for item, hour, dose_fields in [
                (30047, 2, "4,,"),
                (30047, 3, ",9,"),
                (30120, 12.5, "1,,Stopped"),
                (42273, 40, ",2,"),
                (42273, 42, ",0,"),
            ]
        ],
        "inputevents_mv": ["icustay_id,itemid,starttime,endtime,statusdescription"]
        + [
            f"12,221906,{format_time(start)},{format_time(end)},{status}"
            for start, end, status in [(61.5, 63, "Changed"), (70, 72, "Rewritten"), (80, 79, "Changed")]
        ],
        "procedureevents_mv": [
            "icustay_id,itemid,starttime,endtime",
            f"12,225792,{format_time(50)},{format_time(62.1)}",
            f"12,225794,{format_time(107)},{format_time(130)}",
        ],
    }


def write_tables(tables, is_full_layout=False, parent=Path()):
    """Write `tables` as the demo does, or in upper case and gzipped as the full database does. Return the root."""
    root = parent / ("full [1]" if is_full_layout else "demo")
    root.mkdir(exist_ok=True)
    for name, (header, *rows) in tables.items():
        if is_full_layout:
            contents = "\n".join([header.upper(), *rows, ""]).encode()
            (root / f"{name.upper()}.csv.gz").write_bytes(gzip.compress(contents))
        else:
            (root / f"{name}.csv").write_bytes("\n".join([header, *rows, ""]).encode())
    return str(root)


def read_cohort(tmp_path_factory, tables, is_full_layout=False, **options):
    """Return the cohort of `tables`, with its files and cache in a new temporary directory."""
    directory = tmp_path_factory.mktemp("mimic")
    return MIMIC(write_tables(tables, is_full_layout, directory), cache=str(directory / "cache"), **options).cohort


def get_positive_hours(cohort, series_index, output_index):
    return np.flatnonzero(cohort.labels.reshape(2, 48, 4)[series_index, :, output_index]).tolist()


@pytest.fixture(scope="module", params=[False, True], ids=["demo layout", "full layout"])
def cohort(request, tmp_path_factory):
    return read_cohort(tmp_path_factory, make_mimic_iii_tables(), request.param)


@pytest.fixture(scope="module")
def intervention_cohort(tmp_path_factory):
    return read_cohort(tmp_path_factory, make_mimic_iii_tables(), task="intervention")


def test_notes_count_stays_after_each_criterion(cohort):
    assert [int(line.split()[0]) for line in cohort.notes[1:]] == [5, 4, 3, 2]


def test_series_have_stay_id_patient_id_and_start_time(cohort):
    assert cohort.ids.tolist() == ["11", "12"]
    assert cohort.groups.tolist() == ["1", "1"]
    assert cohort.start_times[0] == "2150-01-01T10:30:00"


@pytest.mark.parametrize(
    ("series_index", "name", "expected"),
    [
        (0, "HeartRate", {0: 85, 1: 70}),
        (0, "Temp", {3: 37.5}),
        (0, "SpO2", {4: 100}),
        (0, "CREATININE", {2: 1.5}),
        (1, "CREATININE", {1: 2}),
    ],
)
def test_valid_readings_are_averaged_by_hour(cohort, series_index, name, expected):
    assert get_hourly_readings(cohort, series_index, name) == expected


def test_static_features_are_encoded(cohort):
    assert cohort.values[[47, 48], 28:].tolist() == [[0, 90, 0, 0, 1, 0, 0, 1], [0, 90, 0, 0, 1, 0, 0, 0]]


@pytest.mark.parametrize(("death", "expected"), [("icu", [0, 1]), ("48_to_96", [0, 1]), ("hospital", [1, 1])])
def test_mortality_label_follows_death_option(death, expected):
    assert MIMIC(write_tables(make_mimic_iii_tables()), death=death).cohort.labels[::48, 0].tolist() == expected


@pytest.mark.parametrize(
    ("output_index", "expected"), [(0, [30, 31, 32]), (1, [1, 2, 3, 4, 5, 6, 20, 21]), (2, [*range(2, 13), 40, 41])]
)
def test_carevue_interventions_follow_point_events(intervention_cohort, output_index, expected):
    assert get_positive_hours(intervention_cohort, 0, output_index) == expected


@pytest.mark.parametrize(("output_index", "expected"), [(0, [47]), (1, [0, 1, 2]), (2, [1, 2]), (3, [*range(3, 47)])])
def test_metavision_interventions_follow_intervals(intervention_cohort, output_index, expected):
    assert get_positive_hours(intervention_cohort, 1, output_index) == expected


def test_oxygen_option_labels_oxygen_therapy():
    cohort = MIMIC(write_tables(make_mimic_iii_tables()), "intervention", non_invasive="oxygen").cohort
    assert get_positive_hours(cohort, 0, 0) == [23, 24, 25]


def test_carevue_oxygen_devices_count_as_oxygen_therapy():
    tables = make_mimic_iii_tables()
    tables["chartevents"] += [f"11,468,{format_time(40)},TranstrachealCat,,", f"11,469,{format_time(42)},Cannula,,"]
    cohort = MIMIC(write_tables(tables), "intervention", non_invasive="oxygen").cohort
    assert get_positive_hours(cohort, 0, 0) == [23, 24, 25, 40, 41]


def test_glucose_sentinel_value_is_dropped():
    tables = make_mimic_iii_tables()
    tables["chartevents"] += [f"11,807,{format_time(1)},120,120,", f"11,807,{format_time(2)},999999,999999,"]
    assert get_hourly_readings(MIMIC(write_tables(tables)).cohort, 0, "Glucose") == {1: 120}


def test_mean_imputation_applies_only_to_vitals():
    data = MIMIC(write_tables(make_mimic_iii_tables()), fill_vitals="mean", val_share=0, test_share=0)
    x = next(data.batches("all")).values[0]
    assert x[1, 0] != 0
    assert not x[2:, 0].any()
    assert (x[2:, data.cohort.schema.names.index("CREATININE")] == -1).all()


def test_cache_is_reused_until_setting_or_source_changes():
    tables = make_mimic_iii_tables()
    notes = MIMIC(write_tables(tables)).cohort.notes.tolist()
    assert MIMIC(write_tables(tables)).cohort.notes.tolist() == notes
    assert len(list(Path("data/cache").iterdir())) == 1
    assert MIMIC(write_tables(tables), death="hospital").cohort.labels.all()
    tables["chartevents"].append(f"32,220045,{format_time(61)},70,70,")
    assert len(MIMIC(write_tables(tables)).cohort.ids) == 3


def test_missing_tables_raise():
    with pytest.raises(FitlightError, match="lacks the MIMIC tables patients"):
        MIMIC("missing").files()


def test_invalid_timestamp_raises_with_file_and_value():
    tables = make_mimic_iii_tables()
    tables["labevents"].append("1,,50912,yesterday,1")
    with pytest.raises(FitlightError, match=r"labevents\.csv.*yesterday"):
        MIMIC(write_tables(tables)).read()


def test_truncated_gzip_file_raises():
    tables = make_mimic_iii_tables()
    tables["chartevents"] += [f"11,211,{format_time(index / 1000)},{index},{index}," for index in range(40_000)]
    path = Path(write_tables(tables, is_full_layout=True), "CHARTEVENTS.csv.gz")
    contents = path.read_bytes()
    midpoint = len(contents) // 2
    for size in [*range(midpoint, midpoint + 12), len(contents) - 30]:
        path.write_bytes(contents[:size])
        with pytest.raises(FitlightError, match=r"CHARTEVENTS\.csv\.gz"):
            MIMIC(str(path.parent)).read()
