"""The validation of a model's outputs on counterfactuals."""

import pytest
import torch
from torch import nn

import fitlight
from tests.support.helpers import make_binary_fit, make_paper_head, make_random_generator


def test_nan_output_on_counterfactual_raises():
    x = torch.rand(4, 6, 4) + 0.01  # The log encoder is finite on x, and NaN on negative counterfactuals.
    model = fitlight.Recurrent(nn.GRU(4, 7, batch_first=True), make_paper_head(7, 1), torch.log).eval()
    with pytest.raises(fitlight.FitlightError, match="NaN"):
        make_binary_fit(model, make_random_generator()).attribute(x, measured="all", compile=True)
