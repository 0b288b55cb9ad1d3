"""LIME, against Captum called on each prefix."""

import math

from captum import attr
from captum._utils.models.linear_model import SkLearnRidge

import fitlight
from fitlight.attribution.methods.lime import RIDGE_PENALTY, build_regression
from tests.support.helpers import assert_close, make_recurrent_model
from tests.support.reference_methods import BINARY_LOGITS, LastStepModel, list_steps


def compute_kernel_weight(original, perturbed, is_kept, **kwargs):
    return math.exp(-(is_kept == 0).sum().item() / (2 * (0.75 * 2) ** 2))


def test_scores_match_captum_on_each_prefix(inputs):
    x, measured, background = inputs
    model = make_recurrent_model()
    scores = fitlight.LIME(model, background, **BINARY_LOGITS).attribute(x, measured=measured)
    is_replaced, _ = build_regression(0, 41, 4)
    for i, t in list_steps([5] * 3):
        masks = iter((~is_replaced).long().split(1))
        captum_lime = attr.Lime(
            LastStepModel(model, x[None, i, :t]),
            SkLearnRidge(alpha=RIDGE_PENALTY),
            compute_kernel_weight,
            lambda *_, masks=masks, **__: next(masks),
        )
        baseline = background.series.values.mean((0, 1)).where(measured[i, t], x[None, i, t])
        expected = captum_lime.attribute(x[None, i, t], baseline, n_samples=41)
        assert_close(scores[i, t], expected[0] * measured[i, t])
