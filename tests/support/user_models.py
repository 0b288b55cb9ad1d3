"""Models of the types that users bring, and helpers that explain them."""

import torch
from torch import nn

import fitlight
from tests.support.helpers import assert_close, make_binary_fit, make_random_generator, make_sparse_series
from tests.support.oracle import run_algorithm_1

BINARY_TASK = {"task": "binary", "output": "logits"}
REGRESSION_TASK = {"task": "regression", "output": "values"}
SERIES_LENGTHS = [7, 2, 5]
SINGLETON_SUBSETS = [[0], [1], [2], [3]]


class AttentionModel(nn.Module):
    """A one-layer transformer with an output for each step."""

    def __init__(self, is_causal=True):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(4, 1)
        self.is_causal = is_causal

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if self.is_causal else None
        return self.head(self.layer(x, mask))


class DecayingSum:
    """A `Stateful` model whose state grows and is modified in place. `__call__` always uses a decay of 0.6."""

    def __init__(self, decay=0.6):
        self.decay = decay

    def __call__(self, x):
        return (x.sum(-1) * 0.6 ** torch.arange(x.shape[1]).flip(0)).sum(1, keepdim=True) + 0.1 * x.shape[1]

    def initial_state(self, count):
        return {"sum": torch.zeros(count), "history": (torch.zeros(count, 0), 0)}

    def step(self, x, state):
        state["sum"].mul_(self.decay).add_(x.sum(-1))
        inputs, step_count = state["history"]
        state["history"] = torch.cat([inputs, x], 1), step_count + 1
        return state["sum"] + 0.1 * (step_count + 1), state


def explain_with_occlusion(model, x, measured="all", **options):
    """Return the occlusion explanation of `x`, with `x` as the background. The task is binary by default."""
    background = fitlight.Background(x, measured=measured)
    return fitlight.Occlusion(model, background, **BINARY_TASK | options).explain(x, measured=measured)


def attribute_random_batch(model):
    """Return FIT's scores of `model` on 3 random series of 7 steps and 4 features."""
    return make_binary_fit(model, make_random_generator()).attribute(torch.randn(3, 7, 4), measured="all")


def assert_matches_algorithm_1(model, reference_model, **options):
    """Assert that FIT's scores of `model` equal the literal Algorithm 1 on `reference_model`, and are not all 0."""
    x, measured = make_sparse_series(3, 7)
    generator = make_random_generator()
    expected, _ = run_algorithm_1(reference_model, generator, x, measured, SERIES_LENGTHS, SINGLETON_SUBSETS)
    explainer = fitlight.FIT(model, generator, n_samples=10, **BINARY_TASK | options)
    assert expected.nan_to_num().abs().max() > 1e-3
    assert_close(explainer.attribute(x, measured=measured, lengths=SERIES_LENGTHS), expected)
