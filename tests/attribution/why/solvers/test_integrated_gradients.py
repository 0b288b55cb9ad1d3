"""Adaptive integrated gradients, against Captum and on steep or discontinuous models."""

import pytest
import torch
from captum import attr
from torch import nn

import fitlight
from fitlight.core.imputation import forward_fill
from tests.support.helpers import assert_close, make_sparse_series
from tests.support.why import make_why, sum_parts

STEEP_MODELS = {
    "steep": lambda x: 300 * (x[:, -1, 0] - 0.3),
    "bounded step": lambda x: 12 * (2000 * (x[:, -1, 0] - 0.3)).tanh(),
    "conjunction": lambda x: 200 * torch.minimum(x[:, -1, 0] - 0.3, x[:, -2:, 1].mean(1)),
    "peak": lambda x: 8 - 100 * (x[:, -1, 0] - 0.3).abs(),
    "slope and jump": lambda x: 0.1 * x[:, -1, :2].sum(1) + 9 * (x[:, -1, 0] > 0.3) - 4,
    "jump": lambda x: 9.0 * (x[:, -1, 0] > 0.3) - 4 + 0.01 * x[:, -1, 1],
    "noise": lambda x: 3 * (3000 * x[:, -1, 0]).sin(),
}


def test_value_converges_to_captum_summed_at_source_steps():
    x, measured = make_sparse_series(20, 10)
    model = fitlight.Recurrent(nn.GRU(4, 8, batch_first=True), nn.Linear(8, 1))
    model.head.weight.data *= 8
    held = torch.cat([x[:, :4], x[:, 3:4].expand(-1, 6, -1)], 1)
    by_input = attr.IntegratedGradients(lambda x: model(x).sigmoid()[:, 0]).attribute(x, held, n_steps=200).float()
    source_steps = forward_fill(torch.arange(10.0)[:, None].expand_as(x), measured).long()
    expected = torch.zeros_like(x).scatter_add_(1, source_steps, by_input)
    for tolerance, max_error in ((0.02, 0.01), (1e-5, 1e-4)):
        actual = make_why(model, x, measured, tolerance=tolerance).explain(x, measured=measured, start=3).value[..., 0]
        assert (actual - expected).abs().sum() < max_error * expected.abs().sum()


@pytest.fixture(scope="module", params=STEEP_MODELS)
def steep_case(request):
    """Return the model's name, x, and the parts from step 1 to step 3."""
    torch.manual_seed(0)
    x = torch.randn(100, 4, 4)
    x[..., 3] = x[..., 3] > 0
    return request.param, x, make_why(STEEP_MODELS[request.param], x).explain(x, measured="all", start=1)


def test_parts_are_complete_on_steep_models(steep_case):
    name, x, parts = steep_case
    model = STEEP_MODELS[name]
    assert_close(parts.value.sum((1, 2, 3)), model(x).sigmoid() - model(x[:, [0, 1, 1, 1]]).sigmoid())
    assert_close(sum_parts(parts)[:, 0], model(x).sigmoid() - model(x[:, :2]).sigmoid())


def test_ignored_inputs_get_zero_on_steep_models(steep_case):
    _, _, parts = steep_case
    assert not parts.value[:, :, 2:].any()
    assert not parts.measuring.any()


def test_attributions_are_bounded_on_steep_models(steep_case):
    name, _, parts = steep_case
    assert parts.value.abs().max() < 1.5
    if "jump" in name:  # The jump in feature 0 must not be attributed to feature 1, which has a gradient.
        assert parts.value[:, :, 1].abs().max() < 0.03
