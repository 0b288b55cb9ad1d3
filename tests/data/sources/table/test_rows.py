"""External sorting of a table in several chunks and partitions."""

import numpy as np
import pandas as pd
import pytest

from fitlight.data import Table


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_cohort_does_not_depend_on_the_partition_size(layout, monkeypatch):
    rng = np.random.default_rng(0)
    stays = rng.integers(0, 12, 300)
    frame = pd.DataFrame(
        {
            "stay": stays,
            "hour": rng.random(300) * 9 - 2,
            "age": stays + 0.5,
            "end": stays % 3 + 5,
            "hr": rng.normal(80, 9, 300),
            "ward": rng.choice(["a", "b", "c", None], 300),
            "vent": rng.integers(0, 2, 300),
        }
    )
    if layout == "long":
        frame = frame.melt(["stay", "hour", "age", "end"]).sample(frac=1, random_state=0)
    frame.to_csv("data.csv", index=False)
    pd.DataFrame({"stay": stays, "hour": rng.random(300) * 9, "y": stays % 2}).to_csv("labels.csv", index=False)
    options = {"labels": "labels.csv", "label": "y", "label_per": "step", "end": "end", "cache": None}
    expected = Table("data.csv", "stay", "hour", **options).cohort
    assert "age" in expected.schema.names

    monkeypatch.setattr("fitlight.data.sources.table.table_file.CHUNK_ROWS", 50)
    monkeypatch.setattr("fitlight.data.sources.table.rows.CHUNK_ROWS", 50)
    monkeypatch.setattr("fitlight.data.disk.MAX_SPOOL_MEMORY_BYTES", 50)
    partitioned = Table("data.csv", "stay", "hour", **options).cohort
    assert partitioned.schema == expected.schema
    for name in ("ids", "lengths", "values", "labels", "start_times", "notes"):
        np.testing.assert_equal(getattr(partitioned, name), getattr(expected, name))
