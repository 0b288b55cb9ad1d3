"""Skipping the padding of a ragged batch, compared with running each series separately."""

import pytest
import torch
from torch import nn

from fitlight.nn.ragged import run_ragged_batch
from fitlight.nn.tcn import TCN
from tests.support.helpers import assert_close


@pytest.fixture(params=[nn.GRU, nn.LSTM, TCN])
def network(request):
    return TCN(3, 5, 3) if request.param is TCN else request.param(3, 5, 2, batch_first=True)


def compute_outputs(network):
    """Return the valid steps' outputs from one ragged batch, and from running each series separately."""
    x = torch.randn(9, 30, 3)
    lengths = torch.tensor([3, 30, 1, 7, 7, 12, 2, 19, 4])
    batched = network(x, lengths) if isinstance(network, TCN) else run_ragged_batch(network, x, lengths)
    separate = [network(x[index, None, :length])[0].reshape(length, 5) for index, length in enumerate(lengths)]
    return batched[torch.arange(30) < lengths[:, None]], torch.cat(separate)


def test_ragged_outputs_match_separate_series(network):
    assert_close(*compute_outputs(network))


def test_ragged_gradients_match_separate_series(network):
    actual, expected = compute_outputs(network)
    parameters = list(network.parameters())
    assert_close(
        torch.autograd.grad(actual.square().mean(), parameters),
        torch.autograd.grad(expected.square().mean(), parameters),
    )
