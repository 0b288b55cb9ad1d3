"""The binning of readings, and the batches of a cohort."""

import numpy as np
import pytest
from numpy import nan

from fitlight.data import bin_readings
from fitlight.data.scaling import Preparation
from tests.support.stays import make_cohort


def test_binning_averages_readings_and_drops_nan_and_out_of_range_steps():
    readings = [(0, 0, 0, 1), (0, 0, 0, 4), (0, 0, 0, nan), (1, 1, 1, 7), (0, 1, 0, 9), (1, -1, 0, 9)]
    series, step, feature, value = map(np.array, zip(*readings, strict=True))
    binned = bin_readings(np.array([1, 2]), 2, series, step, feature, value)
    np.testing.assert_equal(binned, [[2.5, nan], [nan, nan], [nan, 7]])


@pytest.fixture
def reversed_batch():
    cohort = make_cohort([[nan], [14], [nan], [6], [nan], [nan]], [4, 2])
    return cohort.get_batch(np.array([1, 0]), Preparation(["x0"], 10, 2, "forward").to_scaling())


def test_forward_fill_is_causal_and_stays_within_series(reversed_batch):
    assert reversed_batch.values[..., 0].tolist() == [[0, 0, 0, 0], [0, 2, 2, -2]]


def test_observation_mask_excludes_imputed_and_padded_steps(reversed_batch):
    assert reversed_batch.measured[..., 0].tolist() == [[False] * 4, [False, True, False, True]]


def test_batch_follows_requested_row_order(reversed_batch):
    assert reversed_batch.ids == ["1", "0"]
    assert reversed_batch.lengths.tolist() == [2, 4]
