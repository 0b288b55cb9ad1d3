"""Adaptive sampling, which chooses the draw count of each step."""

from types import SimpleNamespace

import pytest
import torch

import fitlight
from fitlight.attribution.draws import Draws
from fitlight.nn.forecasters import RandomWalk
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)
from tests.support.reference_methods import BINARY_LOGITS, make_standard_normal_generator


def compute_rmse(actual, expected):
    return float((actual - expected).square().mean().sqrt())


@pytest.fixture(scope="module", params=["binary", "multiclass", "regression"])
def results(request):
    """Nearly exact scores, and the results with ten draws, the default tolerance and a tight tolerance."""
    torch.manual_seed(0)
    task = request.param
    x, measured = make_sparse_series(30, 8, measured_fraction=0.8)
    model = make_recurrent_model(output_count=1 if task == "binary" else 3)
    explainer = fitlight.FIT(
        model, make_random_generator(), task=task, output="values" if task == "regression" else "logits"
    )
    return SimpleNamespace(
        exact_scores=explainer.attribute(x, measured=measured, n_samples=4000, seed=5),
        fixed=explainer.explain(x, measured=measured, n_samples=10),
        default=explainer.explain(x, measured=measured, tolerance=0.1),
        tight=explainer.explain(x, measured=measured, tolerance=0.02),
    )


def test_error_decreases_with_tolerance(results):
    default_error = compute_rmse(results.default.scores, results.exact_scores)
    assert compute_rmse(results.tight.scores, results.exact_scores) < default_error
    assert default_error < compute_rmse(results.fixed.scores, results.exact_scores)


def test_estimated_error_approximates_actual_error(results):
    actual_error = (results.default.scores - results.exact_scores).abs().amax(-1)
    assert 0.4 < compute_rmse(actual_error, 0) / compute_rmse(results.default.error, 0) < 2.5


def test_fixed_draw_count_gives_no_error_estimate(results):
    assert results.fixed.error is None


def test_threshold_model_scores_only_its_input_feature():
    x = torch.randn(40, 8, 4)
    model = fitlight.Window(lambda window: torch.where(window[:, -1, :1] > 1.5, 0.6, 0.01), 1)
    explainer = fitlight.FIT(model, make_standard_normal_generator(4), task="binary", output="probabilities")
    alert_scores = explainer.attribute(x, measured="all")[x[..., 0] > 1.5]
    expected_risk = 0.01 + 0.59 * 0.0668  # P(x > 1.5) = 0.0668.
    kl = 0.6 * torch.tensor(0.6 / expected_risk).log() + 0.4 * torch.tensor(0.4 / (1 - expected_risk)).log()
    assert len(alert_scores) > 10
    assert compute_rmse(alert_scores[:, 0], kl) < 0.1 * kl
    assert alert_scores[:, 1:].abs().max() < 1e-4


@pytest.mark.parametrize("feature_count", [1, 2, 3, 6, 40])
@pytest.mark.parametrize("draw_count", [8, 48])
def test_round_noise_has_exact_mean_and_variance_per_component(draw_count, feature_count):
    noise, _ = Draws(draw_count, seed=0, stream=1).generate_noise(torch.arange(16), 4, feature_count)
    component_noise = noise.unflatten(1, (4, -1))
    assert_close(component_noise.mean(2), torch.zeros(16, 4, feature_count, dtype=torch.float64))
    assert_close(component_noise.square().mean(2), torch.ones(16, 4, feature_count, dtype=torch.float64))


def test_round_noise_covariance_errors_cancel_across_components():
    noise, _ = Draws(48, seed=0, stream=1).generate_noise(torch.arange(16), 4, 20)
    # Independent pairs would give 1 / √24, or 0.2.
    assert compute_rmse(noise.mT @ noise / 48, torch.eye(20)) < 0.1


def test_steps_with_small_shift_get_one_draw():
    x = 0.01 * torch.randn(4, 20, 5)
    x[:, 1:, 0] += 4
    batch_sizes = []

    def predict_logits(window):
        batch_sizes.append(len(window))
        return window[:, -1].sum(1) - 2

    generator = RandomWalk(fitlight.Background(x[:, 1:], measured="all").statistics)
    explainer = make_binary_fit(fitlight.Window(predict_logits, 1), generator)
    explainer.attribute(x[:, :2], measured="all")
    prefix_evaluation_count = sum(batch_sizes)
    explainer.attribute(x, measured="all")
    assert sum(batch_sizes) - 2 * prefix_evaluation_count < 4 * 18 * 6 * 4


@pytest.mark.parametrize("method_class", [fitlight.FIT, fitlight.FITForecast, fitlight.FITDelayed, fitlight.FITShapley])
@pytest.mark.usefixtures("two_threads")
def test_results_are_independent_of_batch_order_and_memory_budget(method_class):
    x, measured = make_sparse_series(7, 6)
    explainer = method_class(make_recurrent_model(), make_random_generator(), **BINARY_LOGITS)
    expected = explainer.explain(x, measured=measured)
    assert_close(explainer.explain(x.flip(0), measured=measured.flip(0), memory_mb=0.05).error.flip(0), expected.error)
    assert_close(torch.cat([explainer.attribute(x[[i]], measured=measured[[i]]) for i in range(7)]), expected.scores)


class FixedScaleWalk(fitlight.Forecaster):
    def encode(self, x, measured):
        return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)

    def forward(self, hidden):
        return fitlight.Gaussians.independent(hidden, torch.full_like(hidden, 0.5))


@pytest.mark.parametrize(
    "function", [lambda x: 3 * (x[:, 0] - 1).relu() + 0.5 * x[:, 1] - 4, lambda x: x[:, 0] * x[:, 1]]
)
def test_large_errors_are_not_far_above_the_reported_error(function):
    x = (0.5 * torch.randn(100, 6, 2)).cumsum(1)
    generator = FixedScaleWalk(fitlight.Background(x, measured="all").statistics)
    explainer = fitlight.FIT(fitlight.Window(function, 1, flatten=True), generator, task="binary", output="logits")
    result = explainer.explain(x, measured="all")
    true_error = (result.scores - explainer.attribute(x, measured="all", n_samples=1024)).abs().amax(-1)
    assert (true_error / result.error)[true_error > 0.005].max() < 10
