"""Tests of the generator's loss."""

from dataclasses import replace

import torch

from fitlight.core.series import Series
from fitlight.lightning.generator import _compute_nll
from tests.support.helpers import assert_close, make_random_generator


def test_nll_ignores_padding():
    forecaster = make_random_generator(feature_count=3).forecaster
    batch = Series.from_arrays(torch.randn(32, 6, 3), "all", torch.randint(2, 7, [32]))
    padded_batch = replace(
        batch,
        values=batch.values.repeat(1, 2, 1),
        measured=torch.cat([batch.measured, torch.zeros_like(batch.measured)], 1),
    )
    assert_close(_compute_nll(forecaster, padded_batch)[0], _compute_nll(forecaster, batch)[0], 1e-6)
