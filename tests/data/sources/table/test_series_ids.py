"""Assignment of rows to series, by id or by time within one recording."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fitlight import FitlightError, read_table
from fitlight.data import Table
from tests.support.tables import REFERENCE_CSV, REFERENCE_HEADER, make_table

RECORDING_MINUTES = np.r_[0:500, 700:1200]
RECORDING_OPTIONS = {"time": "timestamp", "step": "10min", "duration": "100min"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stay,hour,x\n1,0,80\n1.0,1,90\n", "both the ids '1' and '1.0'"),
        ("stay,hour,x\n1,0,80\nNULL,1,90\n", "rows whose id is 'NULL'"),
        (REFERENCE_CSV.replace("\n7,2", "\n,2"), "'stay' is empty in row 5"),
        (REFERENCE_HEADER, "no rows"),
    ],
    ids=["two formats", "null id", "empty id", "no rows"],
)
def test_invalid_ids_are_rejected(text, message):
    with pytest.raises(FitlightError, match=message):
        make_table(text).read()


def test_reformatted_ids_in_the_labels_file_are_rejected():
    Path("labels.csv").write_text("stay,died\n7,1\n12.0,0\n103,0\n")
    with pytest.raises(FitlightError, match=r"'12\.0' for '012', '7' for '007'"):
        make_table("stay,hour,x\n007,0,80\n012,0,70\n103,0,75\n", labels="labels.csv", label="died").read()


def make_recording():
    timestamps = [datetime(2024, 1, 1) + timedelta(minutes=int(minute)) for minute in RECORDING_MINUTES]
    return pd.DataFrame({"timestamp": timestamps, "x": RECORDING_MINUTES / 7})


@pytest.fixture(scope="module")
def recording_table():
    shuffled = make_recording().assign(alarm=RECORDING_MINUTES >= 900).sample(frac=1, random_state=0)
    return read_table(shuffled, label="alarm", **RECORDING_OPTIONS)


def test_recording_is_split_chronologically(recording_table):
    assert recording_table.splits.tolist() == ["train"] * 6 + ["val"] * 2 + ["test"] * 2


def test_windows_without_rows_are_omitted(recording_table):
    assert recording_table.cohort.start_times[5] == "2024-01-01T11:40:00"


def test_recording_labels_are_per_step(recording_table):
    assert recording_table.cohort.schema.label_per == "step"


def test_recording_is_binned(recording_table):
    expected = RECORDING_MINUTES.reshape(-1, 10).mean(1) / 7
    np.testing.assert_allclose(recording_table.cohort.values[:, 0], expected, rtol=1e-6)


def test_recording_with_repeated_times_is_rejected():
    with pytest.raises(FitlightError, match="appears to contain several series"):
        read_table(pd.concat([make_recording()] * 2), **RECORDING_OPTIONS)


def write_files(times_by_name):
    """Write one table per name to the directory `stays`. Its feature hr is 60 plus the file's index."""
    for index, (name, times) in enumerate(times_by_name.items()):
        path = Path("stays", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        frame = pd.DataFrame({"hour": times, "hr": 60.0 + index})
        (frame.to_parquet if path.suffix == ".parquet" else frame.to_csv)(path, index=False)


@pytest.mark.parametrize(
    ("names", "options", "expected_ids"),
    [
        (["1_episode1.csv", "2.5.csv.gz"], {"duration": 48}, ["1_episode1", "2.5"]),
        (["a/vitals.parquet", "b/vitals.parquet"], {}, ["a/vitals", "b/vitals"]),
    ],
)
def test_each_file_is_one_series(names, options, expected_ids):
    write_files(dict(zip(names, [[0.1, 1.2, 2.3], [0.4, 1.5]], strict=True)))
    cohort = Table("stays", time="hour", **options).cohort
    assert cohort.ids.tolist() == expected_ids
    assert cohort.values[:, 0].tolist() == [60, 60, 60, 61, 61]


def test_file_without_rows_is_counted():
    write_files({"a.csv": [], "b.csv": [0, 1], "c.csv": []})
    cohort = Table("stays", time="hour").cohort
    assert cohort.ids.tolist() == ["b"]
    assert "Series without a row inside, left out: 2, such as a." in cohort.notes


def test_labels_are_joined_by_file_name():
    write_files({"a.csv": [0], "b.csv": [0]})
    Path("stays/listfile.csv").write_text("stay,died\nb.csv,1\na,0\n")
    options = {"id": "stay", "time": "hour", "labels": "stays/listfile.csv", "label": "died"}
    with pytest.raises(FitlightError, match="file names are the ids, set series_per_file=True"):
        Table("stays", **options).read()
    assert Table("stays", **options, series_per_file=True).cohort.labels[:, 0].tolist() == [0, 1]


def test_consecutive_files_are_one_recording():
    write_files({"a.csv": [3, 4, 5], "b.csv": [0, 1, 2]})
    data = Table("stays", time="hour", duration=2)
    assert data.cohort.ids.tolist() == ["1", "2", "3"]
    assert "series_per_file" not in data.settings()


def test_distant_files_require_series_per_file():
    write_files({"a.csv": [0, 1], "b.csv": [500, 501]})
    with pytest.raises(FitlightError, match="series_per_file=True or series_per_file=False"):
        Table("stays", time="hour", duration=2).read()
    assert Table("stays", time="hour", duration=2, series_per_file=False).cohort.ids.tolist() == ["1", "251"]


def test_shards_with_several_series_require_an_id():
    write_files({"a.csv": [0, 1, 0, 1], "b.csv": [0, 1, 0, 1]})
    with pytest.raises(FitlightError, match=r"repeats its times.*`id`"):
        Table("stays", time="hour").read()


def test_renamed_file_changes_the_fingerprint():
    write_files({"a.csv": [0], "b.csv": [0]})
    fingerprint = Table("stays", time="hour").fingerprint
    Path("stays/b.csv").rename("stays/c.csv")
    assert Table("stays", time="hour").fingerprint != fingerprint
