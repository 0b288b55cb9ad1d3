"""The accuracy of the vectorised activation functions."""

import pytest
import torch
from torch import nn

import fitlight
from tests.support.helpers import assert_close, make_numba_pass


@pytest.mark.parametrize(
    "x",
    [torch.linspace(-40, 40, 400_001), torch.tensor([1e30, -1e30, torch.inf, -torch.inf, torch.nan])],
    ids=["unclamped", "extreme_or_nan"],
)
@torch.no_grad()
def test_tanh_matches_double_precision(x):
    rnn = nn.RNN(1, 1, bias=False, batch_first=True)
    rnn.weight_ih_l0.fill_(1)
    model = fitlight.Recurrent(rnn, nn.Identity())
    assert_close(make_numba_pass(model, x[:, None, None], [0]).outputs.flatten(), x.double().tanh(), 5e-7)
