"""WinIT, against a reference loop."""

import copy

import pytest
import torch

import fitlight
from fitlight.attribution.draws import draw_stratified
from tests.support.helpers import make_random_generator, make_recurrent_model, make_sparse_series
from tests.support.reference_methods import (
    BINARY_LOGITS,
    append_forecast,
    list_steps,
    predict_distribution,
    resample_last_step,
)


@torch.no_grad()
def test_scores_match_reference_loop():
    x, measured = make_sparse_series(2, 6)
    model = make_recurrent_model()
    generator = make_random_generator()
    lengths = [6, 4]
    forecaster = copy.deepcopy(generator.forecaster).double()
    levels = draw_stratified(0, range(6), 2, 3 * 8).unflatten(2, (3, 8))

    def compute_change(i, start, t, feature):
        """Return the mean absolute change at t when the measurements of `feature` from `start` on are resampled."""
        steps = [step for step in range(start, t + 1) if measured[i, step, feature]]
        if not steps:
            return 0
        total = 0
        for draw_levels in levels[steps[0]]:
            mask = measured[i, : steps[0] + 1]
            rollout = resample_last_step(forecaster, x[i, : steps[0] + 1], mask, draw_levels[0])
            for lag in range(1, t - steps[0] + 1):
                rollout, mask = append_forecast(forecaster, rollout, mask, draw_levels[lag])
            prefix = x[i, : t + 1].clone()
            for step in steps:
                prefix[step:, feature] = rollout[step, feature]
            total += (predict_distribution(model, prefix) - predict_distribution(model, x[i, : t + 1]))[0, 0].abs()
        return total / 2

    explainer = fitlight.WinIT(model, generator, **BINARY_LOGITS, horizon=2, n_samples=2, rollout="draws")
    scores = explainer.attribute(x, measured=measured, lengths=lengths)
    for i, start in list_steps(lengths):
        for feature in range(4):
            terms = [
                compute_change(i, start, t, feature) - compute_change(i, start + 1, t, feature)
                for t in range(start, min(start + 3, lengths[i]))
            ]
            assert scores[i, start, feature] == pytest.approx(abs(float(sum(terms))) / len(terms), abs=1e-5)
