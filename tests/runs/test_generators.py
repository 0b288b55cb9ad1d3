"""Tests of `fit_generator` and `load_generator`."""

from types import SimpleNamespace

import pytest
import torch

import fitlight
from fitlight import GeneratorWarning
from tests.support.helpers import make_binary_fit, make_recurrent_model, make_sparse_series


@pytest.fixture(scope="module", params=["mixture", "latent"])
def correlated(request):
    """Return a generator that was trained on two unscaled, sparse and strongly correlated features."""
    torch.manual_seed(0)
    common_factor = torch.randn(300, 10, 1)
    _, measured = make_sparse_series(300, 10, 2, 0.8)
    x = ((common_factor + 0.3 * torch.randn(300, 10, 2)) * torch.tensor([50, 0.01]) + 100).where(measured, 100)
    rng_state_before = torch.get_rng_state()
    generator = fitlight.fit_generator(
        x, measured=measured, kind=request.param, max_epochs=15, hidden_size=8, learning_rate=0.02
    )
    return SimpleNamespace(
        x=x,
        measured=measured,
        generator=generator,
        rng_state_before=rng_state_before,
        rng_state_after=torch.get_rng_state(),
    )


def test_training_restores_global_rng_state(correlated):
    assert correlated.rng_state_after.equal(correlated.rng_state_before)


def test_well_trained_generator_has_no_warning(correlated):
    assert correlated.generator.warning() is None


def test_generator_learns_feature_correlation(correlated):
    x = correlated.x
    measured = correlated.measured
    forecaster = correlated.generator.forecaster
    is_complete = measured.all(-1)
    covariance = torch.tensor([[1.09, 1], [1, 1.09]]) * torch.tensor([[2500, 0.5], [0.5, 1e-4]])
    true_distribution = torch.distributions.MultivariateNormal(torch.full([2], 100.0), covariance)
    expected = true_distribution.log_prob(x[is_complete]).mean()
    gaussians = forecaster(forecaster.encode(x, measured)[is_complete])
    actual = gaussians.log_prob(x[is_complete], measured[is_complete]).mean()
    assert abs(actual - expected) < 0.08  # A model without the correlation would be off by 0.92 nats.


def test_random_walk_warning_is_emitted_and_survives_reloading():
    x = torch.randn(20, 30, 2).cumsum(1)
    with pytest.warns(GeneratorWarning, match="no better than a random walk"):
        generator = fitlight.fit_generator(x, measured="all", max_epochs=1, learning_rate=1e-9)
    generator.save("generator.ckpt")
    assert "would mislead" in fitlight.load_generator("generator.ckpt").warning()


@pytest.mark.filterwarnings("ignore::fitlight.GeneratorWarning")
@pytest.mark.parametrize("kind", ["mixture", "latent", "carry_forward", "mean"])
def test_reloaded_generator_gives_identical_finite_scores_on_degenerate_data(kind):
    x, measured = make_sparse_series(12, 6, 5)
    x[..., 0] = 7  # A constant feature.
    x[..., 2] = x[..., 1]  # A duplicate feature.
    measured[..., 3] = False
    x[0, 2, 4] = 1e9
    generator = fitlight.fit_generator(x.numpy(), measured=measured.numpy(), kind=kind, max_epochs=2, hidden_size=4)
    generator.save("generator.ckpt")
    model = make_recurrent_model(feature_count=5)
    loaded = fitlight.load_generator("generator.ckpt")
    x[1, 1, 1] = 1e9  # An outlier that training did not see.
    measured[1, 1, 1] = True
    scores = make_binary_fit(model, generator).attribute(x, measured=measured)
    assert scores.isfinite().all()
    assert scores.equal(make_binary_fit(model, loaded).attribute(x, measured=measured))
