"""The folding of a recurrent model's head."""

import pytest
import torch

from tests.support.helpers import assert_close, make_binary_fit, make_random_generator, make_recurrent_model


@pytest.mark.parametrize("weight", [1e-41, -1e-41, 1e-30, 0.0, 1e-15])
@pytest.mark.parametrize("compile", [False, True])
def test_near_zero_batch_norm_weight_does_not_overflow(weight, compile):
    model = make_recurrent_model()
    x = torch.randn(3, 5, 4)
    model.head[0].weight.data[:2] = weight
    model.head[0].bias.data[:2] = torch.tensor([0.7, -0.7])
    result = make_binary_fit(model, make_random_generator()).explain(x, measured="all", compile=compile)
    assert_close(result.prediction[:, -1], model(x).sigmoid().detach())
