"""Scaling and imputation rules."""

import numpy as np
import pytest
import torch
from numpy import nan

from fitlight.data.scaling import Preparation, Scaling
from tests.support.stays import make_cohort


def fit_and_scale(values, compress_tails=True):
    return Scaling.from_values(values, compress_tails).prepare_inputs(torch.from_numpy(values[None]))[0]


@pytest.mark.parametrize(
    ("fill", "expected"), [("forward_zero", [-5, 2, 2]), ("mean", [0, 2, 0]), ("zero", [-5, 2, -5])]
)
def test_fill_rule_determines_imputed_values(fill, expected):
    scaling = Preparation(["x0"], 10, 2, fill).to_scaling()
    batch = make_cohort([[nan], [14], [nan]], [3]).get_batch(np.array([0]), scaling)
    assert batch.values.flatten().tolist() == expected


@pytest.fixture
def lognormal_normal_and_binary():
    rng = np.random.default_rng(0)
    columns = [rng.lognormal(0, 1, 2000), rng.normal(80, 9, 2000), rng.random(2000) < 0.05]
    return np.stack(columns, 1).astype(np.float32)


def test_only_long_tailed_feature_gets_knee(lognormal_normal_and_binary):
    assert Scaling.from_values(lognormal_normal_and_binary).knee == pytest.approx((0.25, 0, 0), abs=0.02)


def test_features_are_standardised_after_tail_compression(lognormal_normal_and_binary):
    compressed = lognormal_normal_and_binary.copy()
    compressed[:, 0] = np.arcsinh(compressed[:, 0] / Scaling.from_values(lognormal_normal_and_binary).knee[0])
    expected = (compressed - compressed.mean(0)) / compressed.std(0)
    np.testing.assert_allclose(fit_and_scale(lognormal_normal_and_binary), expected, atol=1e-3)


@pytest.mark.parametrize("compress_tails", [False, True])
@pytest.mark.parametrize("outlier", [999_999, -1e9])
def test_outlier_is_clipped_and_does_not_shrink_other_values(compress_tails, outlier):
    rng = np.random.default_rng(0)
    values = np.stack([rng.normal(120, 30, 500), rng.lognormal(0, 1, 500), rng.random(500) < 0.1], 1).astype(np.float32)
    clean = fit_and_scale(values, compress_tails)
    contaminated = fit_and_scale(np.concatenate([values, np.full((1, 3), outlier, np.float32)]), compress_tails)
    assert (contaminated[:-1].std(0) / clean.std(0)).min() > 0.8
    assert contaminated[-1].abs().max() <= 20
