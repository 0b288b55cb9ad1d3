"""Small tables of hospital stays, and small cohorts."""

import numpy as np
import pandas as pd

import fitlight
from fitlight.core.schema import Schema
from fitlight.data import Cohort


def make_stays(count=200, first_id=0, seed=0):
    """Return a wide table of six-hour stays, in which `hr` partly predicts the label `died`."""
    rng = np.random.default_rng(seed)
    ids = np.arange(first_id, first_id + count)
    rows = pd.DataFrame({"stay": np.repeat(ids, 6), "hour": np.tile(np.arange(6), count)})
    died = np.repeat(rng.random(count) < 0.3, 6)
    return rows.assign(
        hr=80 + 3 * died * rows.hour + rng.normal(0, 8, len(rows)),
        temp=rng.normal(37, 0.4, len(rows)),
        weight=np.repeat(rng.normal(80, 15, count), 6),
        died=died.astype(int),
    )


def read_stays(rows, **options):
    """Read a table that has the id, time and label columns of `make_stays`."""
    return fitlight.read_table(rows, **{"id": "stay", "time": "hour", "label": "died", **options})


def make_cohort(values, lengths, **fields):
    """Return a cohort of [steps, feature] `values`, whose features are x0, x1, ... and whose ids are 0, 1, ..."""
    values = np.array(values, np.float32)
    ids = np.arange(len(lengths)).astype(str)
    return Cohort(Schema.from_columns(values.shape[1]), ids, np.array(lengths), values, **fields)
