"""The rules infer the right layouts and replays for any shape and any composition of layers."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fitlight
from tests.support import model_zoo
from tests.support.helpers import assert_close
from tests.support.tracing import TRACEABLE_MODELS, create_cached_pass, make_explainer_pair


@pytest.mark.parametrize("shape", [(1, 8), (4, 4), (8, 8), (2, 6), (3, 2), (1, 1)])
@pytest.mark.parametrize(
    "model_name", ["encoder, time first, norm first", "attention, einsum", "flattened rows", "GRU, final state"]
)
def test_axes_of_equal_size_are_distinguished(model_name, shape):
    x = torch.randn(*shape, 4)
    model = TRACEABLE_MODELS[model_name]()
    background = fitlight.Background(torch.randn(9, 5, 4), measured="all")
    traced, reference = make_explainer_pair(fitlight.FO, model, background)
    assert_close(traced.attribute(x, measured="all"), reference.attribute(x, measured="all"))


def make_random_layer(rng):
    """Return a random causal module that maps [series, time, 4] to the same shape."""
    lag = rng.randint(1, 3)
    conv = nn.Conv1d(4, 4, 2, dilation=lag, padding=lag, groups=rng.choice([1, 2]))
    rnn = nn.GRU(4, 4, batch_first=True)
    attention = model_zoo.CausalSelfAttention(4, 2, rng.choice(model_zoo.ATTENTION_STYLES))
    forward_function = rng.choice(
        [
            lambda net, x: F.pad(x, (0, 0, lag, 0), value=0.5)[:, :-lag],
            lambda net, x: F.pad(F.pad(x, (0, 0, lag, 0)), (0, 0, 0, -lag)) * x,
            lambda net, x: torch.cat([x[:, :1].expand(-1, lag, -1), x], 1)[:, : x.shape[1]] - x,
            lambda net, x: torch.cat([x[:, :lag], x[:, lag:] - x[:, :-lag]], 1),
            lambda net, x: torch.cat([x[:, :1], 0.5 * x[:, :-1]], 1),
            lambda net, x: x - x[:, :1],
            lambda net, x: x.cumsum(1) / model_zoo.count_steps(x),
            lambda net, x: F.max_pool1d(F.pad(x.mT, (lag, 0)), lag + 1, 1).mT,
            lambda net, x: net.conv(x.mT)[..., :-lag].mT.tanh(),
            lambda net, x: net.rnn(x)[0] + x,
            lambda net, x: net.attention(x) + x,
            lambda net, x: (
                x.transpose(0, 1).reshape(-1, 4).flip(1).view(-1, len(x), 4) * model_zoo.count_steps(x)[..., None].cos()
            ).transpose(0, 1),
            lambda net, x: model_zoo.append_lagged_in_place(x)[..., 2:6],
        ]
    )
    return model_zoo.FunctionalModule(forward_function, conv=conv, rnn=rnn, attention=attention)


@pytest.mark.parametrize("seed", [*range(30), 307, 354, 448])
def test_random_layer_stack_matches_whole_prefixes_at_every_step(seed):
    """Check all steps, because `verify_pass` checks only three."""
    rng = random.Random(seed)
    pool = rng.choice([nn.Identity(), nn.Identity(), lambda hidden: hidden[:, -1], lambda hidden: hidden.mean(1)])
    layers = nn.Sequential(*(make_random_layer(rng) for _ in range(rng.randint(1, 4))))
    model = model_zoo.FunctionalModule(lambda net, x: pool(net.layers(x)), layers=layers)
    x = torch.randn(3, 20, 4)
    background = fitlight.Background(x, measured="all")
    traced, reference = make_explainer_pair(fitlight.Occlusion, model, background, task="regression", output="values")
    steps, series = torch.ones(20, 3).nonzero().T
    inputs = torch.randn(60, 2, 4, 4)
    with torch.no_grad():
        traced_pass = create_cached_pass(traced, x)
        prefix_pass = create_cached_pass(reference, x)
        assert traced.path.startswith("linear"), traced.path
        assert_close(traced_pass.outputs, prefix_pass.outputs, 1e-4)
        assert_close(
            traced_pass.run_rollout(series, steps, inputs), prefix_pass.run_rollout(series, steps, inputs), 1e-4
        )
        values = inputs[:, :, 0]
        assert_close(
            traced_pass.evaluate_step(series, steps, values), prefix_pass.evaluate_step(series, steps, values), 1e-4
        )
