"""The control methods."""

import torch

import fitlight
from tests.support.helpers import assert_close, make_recurrent_model
from tests.support.reference_methods import BINARY_LOGITS


def explain_inputs(name, inputs):
    x, measured, background = inputs
    return fitlight.METHODS[name](make_recurrent_model(), background, **BINARY_LOGITS).explain(x, measured=measured)


def test_change_scores_are_standardised_differences(inputs):
    x, _, background = inputs
    scale = background.series.values.std((0, 1), correction=0)
    assert_close(explain_inputs("change", inputs).scores[:, 1:], x.diff(dim=1).abs() / scale)


def test_shift_scores_equal_shift_at_measurements(inputs):
    _, measured, _ = inputs
    result = explain_inputs("shift", inputs)
    assert_close(result.scores, result.shift[..., None] * measured)


def test_random_scores_are_distinct(inputs):
    _, measured, _ = inputs
    assert len(explain_inputs("random", inputs).scores[measured].unique()) == measured.sum()


def test_blind_scores_rank_by_sensitivity_then_time_in_every_series(inputs):
    x, _, background = inputs
    weights = torch.tensor([[0.1], [0.4], [0.0], [0.2]])
    explainer = fitlight.METHODS["blind"](lambda x: x[:, -1] @ weights, background, **BINARY_LOGITS)
    scores = explainer.attribute(x, measured="all")
    assert (scores == scores[0]).all()
    assert scores[0, 0].argsort().tolist() == [2, 0, 3, 1]
    assert (scores[0, :, 1].diff() < 0).all()
