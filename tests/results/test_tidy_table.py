"""The tidy table, in memory and exported."""

import csv
from pathlib import Path

import duckdb
import numpy as np
import pytest

import fitlight
from fitlight.__main__ import main
from tests.support.scores_files import SERIES_IDS, write_lactate_scores


@pytest.fixture(scope="module")
def scores_path(tmp_path_factory):
    return write_lactate_scores(tmp_path_factory.mktemp("tidy_table") / "s.h5")


@pytest.fixture
def result(scores_path):
    with fitlight.open_scores(scores_path) as result:
        yield result


def test_table_has_documented_columns(result):
    assert list(result.table()) == [
        *("series", "time", "feature", "value", "score"),
        *("direction", "prediction", "expected_prediction", "step"),
    ]


def test_table_has_one_row_per_measurement(result):
    assert len(result.table()["score"]) == 44


def test_row_matches_series_arrays(result):
    table = result.table()
    arrays = result.series("007")
    (row,) = np.flatnonzero((table["series"] == "007") & (table["time"] == 3) & (table["feature"] == "lactate"))
    assert table["value"][row] == np.float32(5.4)
    assert table["score"][row] == arrays["scores"][3, 1]
    assert table["direction"][row] == arrays["direction"][3, 1, 0]


def test_table_has_only_requested_series(result):
    assert set(result.table(["007"])["series"]) == {"007"}


def test_parquet_export_equals_table(result):
    result.export("t.parquet")
    table = result.table()
    for name, column in duckdb.read_parquet("t.parquet").fetchnumpy().items():
        np.testing.assert_array_equal(column, table[name])


def test_csv_export_escapes_spreadsheet_formulas(scores_path):
    main(["show", scores_path, "--table", "t.csv"])
    with Path("t.csv").open(newline="") as file:
        assert list(dict.fromkeys(row["series"] for row in csv.DictReader(file))) == [*SERIES_IDS[:3], "'=1+1"]
