"""The behaviour shared by the methods that use a background."""

import pytest
import torch

import fitlight
from tests.support.helpers import make_explainer, make_recurrent_model
from tests.support.reference_methods import BINARY_LOGITS


def test_tensor_as_background_is_rejected():
    with pytest.raises(fitlight.FitlightError, match=r"needs a fitlight\.Background.* got Tensor"):
        fitlight.AFO(make_recurrent_model(), torch.randn(3, 5, 4), **BINARY_LOGITS)


@pytest.mark.parametrize("name", ["fo", "afo", "occlusion", "lime", "blind"])
def test_perturbations_keep_binary_and_one_hot_features_valid(name):
    x = torch.cat([torch.randint(2, (30, 4, 1)), torch.eye(3)[torch.randint(3, (30, 4))]], -1)

    def predict_logits(prefix):
        assert ((prefix == 0) | (prefix == 1)).all()
        assert (prefix[..., 1:].sum(-1) == 1).all()
        return prefix[:, -1] @ torch.arange(1.0, 5)[:, None] / 4

    assert make_explainer(name, predict_logits, x).attribute(x, measured="all").abs().sum((0, 1)).all()
