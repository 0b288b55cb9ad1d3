"""Dynamask, on a model that reads one known value."""

import pytest
import torch

from tests.support.helpers import make_explainer


@pytest.mark.parametrize("deletion", [False, True])
@pytest.mark.parametrize("perturbation", ["blur", "average", "previous"])
def test_mask_selects_only_the_value_that_the_model_reads(perturbation, deletion):
    x = 0.1 * torch.randn(3, 10, 2)
    x[:, 4] = 2

    def predict_logits(prefix):
        return prefix[:, 4, :1] if prefix.shape[1] > 4 else 0 * prefix[:, 0, :1]

    explainer = make_explainer(
        "dynamask", predict_logits, x, perturbation=perturbation, deletion=deletion, epochs=25, area=0.05
    )
    mask = explainer.attribute(x, measured="all")
    assert (mask[:, 4, 0] > 0.6).all()
    assert ((mask > 0.3).sum((1, 2)) == 1).all()
