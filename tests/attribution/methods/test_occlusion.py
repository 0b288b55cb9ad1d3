"""The occlusion methods, against a reference loop."""

import pytest
import torch

import fitlight
from fitlight.attribution.draws import draw_stratified
from tests.support.helpers import assert_close, make_recurrent_model
from tests.support.reference_methods import BINARY_LOGITS


@pytest.mark.parametrize("name", ["occlusion", "fo", "afo"])
def test_scores_match_reference_loop(name, inputs):
    x, measured, background = inputs
    model = make_recurrent_model()
    levels = draw_stratified(0, range(5), 10, 4)
    expected = torch.zeros_like(x)
    for i, t, feature in measured.nonzero().tolist():
        training_values = background.series.values[..., feature].flatten()
        replacements = {
            "occlusion": x[i, max(t - 1, 0), feature, None],
            "fo": training_values.mean() + training_values.std(correction=0) * (6 * levels[t, :, feature] - 3),
            "afo": training_values.sort().values[(levels[t, :, feature] * len(training_values)).long()],
        }[name]
        for value in replacements:
            prefix = x[None, i, : t + 1].clone()
            prefix[0, t, feature] = value
            change = model(prefix).sigmoid() - model(x[None, i, : t + 1]).sigmoid()
            expected[i, t, feature] += change.abs().item() / len(replacements)
    explainer = fitlight.METHODS[name](model, background, **BINARY_LOGITS)
    assert_close(explainer.attribute(x, measured=measured), expected)
