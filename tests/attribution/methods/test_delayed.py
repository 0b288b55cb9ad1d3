"""FIT over a horizon of observed steps, on a model with a known delay."""

import torch

import fitlight
from tests.support.reference_methods import BINARY_LOGITS, make_standard_normal_generator


def explain_impulse(method_class):
    """Explain a model that reads feature 0 with a delay of two steps, on an impulse at step 3."""
    x = torch.zeros(1, 8, 2)
    x[0, 3] = 3
    model = fitlight.Window(lambda window: 2 * window[:, 0, :1], 3, pad=0.0)
    return method_class(model, make_standard_normal_generator(2), **BINARY_LOGITS).explain(x, measured="all")


def test_plain_fit_scores_delayed_effect_zero():
    assert explain_impulse(fitlight.FIT).scores.abs().max() < 1e-6


def test_delayed_effect_is_scored_only_at_its_lag():
    lag_scores = explain_impulse(fitlight.FITDelayed).lag_scores[0]
    assert lag_scores[3, 0, 2] > 0.5
    lag_scores[3, 0, 2] = 0
    assert lag_scores.abs().max() < 1e-6
