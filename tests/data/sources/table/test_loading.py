"""Loading of Parquet files and shards."""

from pathlib import Path

import duckdb
import pytest

from fitlight import FitlightError, read_table
from fitlight.data import Table
from tests.support.tables import (
    REFERENCE_CSV,
    REFERENCE_OPTIONS,
    assert_reference_cohort,
    make_reference_frame,
    make_table,
)


def test_parquet_file_with_glob_characters_in_its_name_is_read():
    Path("data.csv").write_text(REFERENCE_CSV, encoding="utf-8")
    duckdb.sql("COPY (FROM read_csv('data.csv', types={'stay': 'VARCHAR', 'died': 'BOOLEAN'})) TO 'a[1].parquet'")
    assert_reference_cohort(Table("a[1].parquet", "stay", "hour", label="died").cohort)


def test_column_name_is_not_interpreted_as_sql():
    name = "x'); DROP TABLE cells; --"
    assert make_table(REFERENCE_CSV.replace("hr", name), features=[name]).cohort.schema.names == [name]


def test_hive_partition_directories_define_a_column():
    make_reference_frame().to_parquet("parts", partition_cols=["died"])
    assert read_table("parts", **REFERENCE_OPTIONS).cohort.labels[:, 0].tolist() == [0, 0, 1, 1, 1, 1]


@pytest.fixture
def text_shards():
    """Write two shards that differ in column order, letter case and delimiter, and a file that is not a shard."""
    Path("text/more").mkdir(parents=True)
    frame = make_reference_frame()
    frame[:2].to_csv("text/a.csv", index=False)
    frame[2:].iloc[:, ::-1].rename(columns=str.upper).to_csv("text/more/b.csv.gz", index=False, sep=";")
    Path("text/notes.txt").write_text("Exported in March")


@pytest.mark.parametrize("path", ["text", "text/**/*.csv*"])
def test_shards_are_concatenated(text_shards, path):
    assert_reference_cohort(Table(path, **REFERENCE_OPTIONS).cohort)


def test_shards_with_different_columns_are_rejected(text_shards):
    Path("text/outcomes.csv").write_text("stay,hour,late\n7,1,1\n")
    with pytest.raises(FitlightError, match=r"only one of text/a.csv and text/outcomes.csv has 'age'"):
        Table("text", **REFERENCE_OPTIONS).read()


def test_labels_file_is_not_a_shard(text_shards):
    Path("text/outcomes.csv").write_text("stay,hour,late\n7,1,1\n")
    assert_reference_cohort(Table("text", **REFERENCE_OPTIONS, labels="text/outcomes.csv").cohort)
