"""The horizon methods against a reference loop, and sanity checks of all extensions of FIT."""

import copy
from itertools import product
from types import SimpleNamespace

import pytest
import torch

import fitlight
from fitlight.core.series import Series
from fitlight.evaluation.randomisation import run_cascading_randomisation
from tests.support import oracle
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_explainer,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)
from tests.support.reference_methods import (
    BINARY_LOGITS,
    append_forecast,
    make_standard_normal_generator,
    predict_distribution,
    resample_last_step,
)

EXTENSION_NAMES = ["fit_delayed", "fit_forecast", "fit_shapley"]
LENGTHS = [5, 3]
HORIZON = 2
DRAW_COUNT = 4


def compute_kl(p, q):
    return oracle.compute_kl(p, q, "binary")


class HorizonReference:
    """The scores of `fit_delayed` or `fit_forecast` for one [time, feature] series, whose column 3 is context."""

    def __init__(self, name, model, generator, x, measured):
        self.is_forecast = name == "fit_forecast"
        self.model = model
        self.forecaster = copy.deepcopy(generator.forecaster).double()
        self.x = x
        self.measured = measured

    def build_path(self, t, values):
        """Return the series up to the horizon, with `values` at step t."""
        if self.is_forecast:
            path = torch.cat([self.x[:t], values[None]])
            measured = self.measured[: t + 1]
            for _ in range(HORIZON):
                path, measured = append_forecast(self.forecaster, path, measured)
            return path
        path = self.x[: t + 1 + HORIZON].clone()
        path[t] = values
        for step in range(t + 1, len(path)):
            path[step, :3] = path[step, :3].where(self.measured[step, :3], path[step - 1, :3])
        return path

    def predict_lags(self, t, draws):
        """Return the distribution at each lag, averaged over `draws` of the values at step t."""
        paths = [self.build_path(t, values) for values in draws]
        return [
            torch.stack([predict_distribution(self.model, path[:end]) for path in paths]).mean(0)
            for end in range(t + 1, len(paths[0]) + 1)
        ]

    def predict_conditional(self, t, subset):
        draws = oracle.generate_counterfactuals(self.forecaster, self.x, self.measured, t, subset, DRAW_COUNT, 0)
        return self.predict_lags(t, draws)

    def compute_persistence_term(self, t, feature, target):
        forecast = self.build_path(t, self.x[t])
        expected_step = resample_last_step(self.forecaster, self.x[: t + 1], self.measured[: t + 1])[-1]
        expected_values = self.build_path(t, expected_step)[-1]

        def compute_loss(is_forecast):
            path = torch.cat([forecast[:-1], forecast[-1].where(is_forecast, expected_values)[None]])
            return compute_kl(target, predict_distribution(self.model, path))

        is_member = torch.arange(4) == feature
        return HORIZON * (
            compute_loss(torch.zeros_like(is_member)) - compute_loss(is_member) + compute_loss(~is_member)
        )

    def compute_lag_scores(self, t):
        """Return the scores of step t, shaped [feature, lag]."""
        targets = self.predict_lags(t, [self.x[t]])
        expected = self.predict_conditional(t, [])
        scores = torch.zeros(4, 1 + HORIZON)
        for feature in self.measured[t, :3].nonzero()[:, 0].tolist():
            conditional = self.predict_conditional(t, [feature])
            for lag, target in enumerate(targets):
                scores[feature, lag] = compute_kl(target, expected[lag]) - compute_kl(target, conditional[lag])
            if self.is_forecast:
                scores[feature, HORIZON] += self.compute_persistence_term(t, feature, targets[-1])
        return scores


@pytest.fixture(
    scope="module",
    params=list(product(["fit_delayed", "fit_forecast"], ["mixture", "latent", "carry_forward"])),
    ids="-".join,
)
def horizon_case(request):
    name, generator_kind = request.param
    torch.manual_seed(0)
    x, measured = make_sparse_series(2, 5)
    model = make_recurrent_model()
    generator = make_random_generator(context=[3], kind=generator_kind)
    explainer = fitlight.METHODS[name](model, generator, **BINARY_LOGITS, horizon=HORIZON, n_samples=DRAW_COUNT)
    result = explainer.explain(x, measured=measured, lengths=LENGTHS)
    return SimpleNamespace(name=name, x=x, measured=measured, model=model, generator=generator, result=result)


@torch.no_grad()
def test_horizon_scores_match_reference_loop(horizon_case):
    case = horizon_case
    for i, length in enumerate(LENGTHS):
        reference = HorizonReference(
            case.name, case.model, case.generator, case.x[i, :length], case.measured[i, :length]
        )
        for t in range(length):
            expected = reference.compute_lag_scores(t)
            assert_close(case.result.lag_scores[i, t], expected, 2e-5)
            assert_close(case.result.scores[i, t], expected[:, 1:].sum(1), 3e-5)


def test_lag_zero_scores_equal_fit_scores(horizon_case):
    explainer = make_binary_fit(horizon_case.model, horizon_case.generator, n_samples=DRAW_COUNT)
    expected = explainer.attribute(horizon_case.x, measured=horizon_case.measured, lengths=LENGTHS)
    assert_close(horizon_case.result.lag_scores[..., 0], expected)


@pytest.mark.parametrize("name", EXTENSION_NAMES)
def test_ignored_independent_feature_scores_near_zero(name):
    x = torch.randn(40, 8, 4)
    model = make_recurrent_model()
    model.rnn.weight_ih_l0.data[:, 2] = 0
    explainer = fitlight.METHODS[name](model, make_standard_normal_generator(4), **BINARY_LOGITS)
    importance = explainer.attribute(x, measured="all").abs().mean((0, 1))
    assert importance[2] < 1e-4 * importance.max()


@pytest.mark.parametrize("name", EXTENSION_NAMES)
def test_scores_pass_randomisation_check(name):
    x = torch.randn(40, 8, 4)
    explainer = make_explainer(name, make_recurrent_model(), x, n_samples=10)
    assert abs(run_cascading_randomisation(explainer, Series.from_arrays(x, "all"))["rnn.ih_l0"]) < 0.3
