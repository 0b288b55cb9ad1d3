"""Random models that may use the series length, branches and data-dependent shapes, and their comparison."""

import math
import random
from typing import Literal

import torch
from torch import nn
from torch.nn import functional as F

import fitlight
from fitlight.core.errors import FitlightError
from tests.support import model_zoo
from tests.support.tracing import make_explainer_pair

RARE_THRESHOLD = 4
"""Only one series has inputs above this, and it is not among the longest, which the model checks read."""


def select_rare(x):
    """Return the excess of `x` over `RARE_THRESHOLD`, which is 0 for almost all inputs."""
    return (x - RARE_THRESHOLD).relu()


def add_by_index(x):
    result = x.clone()
    rows, steps = torch.where(x[..., 0] > RARE_THRESHOLD)
    if len(rows):
        result[rows, steps] += 1
    return result


def zero_last_step(x):
    return torch.cat([x[:, :-1], x.new_zeros(len(x), 1, x.shape[2])], 1)


def attend_without_diagonal(x):
    mask = torch.full([x.shape[1]] * 2, -1e9).triu()
    return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)


def compute_lengths(x):
    return torch.full([len(x), 1, 1], x.shape[1])


CAUSAL_LAYERS = {
    "identity": lambda x, size: x,
    "running mean": lambda x, size: x.cumsum(1) / model_zoo.count_steps(x),
    "shift": lambda x, size: F.pad(x, (0, 0, 2, 0))[:, : x.shape[1]],
    "positions": lambda x, size: x * torch.arange(x.shape[1])[:, None].cos(),
    "attention": lambda x, size: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "written attention": lambda x, size: (x @ x.mT).tril() @ x / 100,
    "roll": lambda x, size: model_zoo.multiply_by_rolled(x),
    "maximum length": lambda x, size: x if x.shape[1] <= 1000 else -x,
    "length mask": lambda x, size: x * (torch.arange(x.shape[1])[:, None] < compute_lengths(x)),
}
"""Functions of [series, time, 4] inputs and a random `size`, whose graph is the same for every prefix."""
IRREGULAR_LAYERS = {
    "length divisor": lambda x, size: x / x.shape[1],
    "root of length": lambda x, size: x / math.sqrt(x.size(1)),
    "element count": lambda x, size: x / x[0].numel(),
    "shape product": lambda x, size: x * (2 if x.shape[1:].numel() == 4 * size else 1),
    "recency weights": lambda x, size: x * 0.8 ** torch.arange(x.shape[1]).flip(0)[:, None],
    "relative positions": lambda x, size: x * torch.linspace(0, 1, x.shape[1])[:, None],
    "multiple of 4": lambda x, size: x * (torch.arange(x.shape[1]) < x.shape[1] // 4 * 4)[:, None],
    "one length": lambda x, size: 2 * x if x.shape[1] == size else x,
    "one len": lambda x, size: 2 * x if len(x[0]) == size else x,
    "length lookup": lambda x, size: x * {size: 2}.get(x.shape[1], 1),
    "length range": lambda x, size: -x if size <= x.shape[1] < size + 2 else x,
    "periodic length": lambda x, size: -x if (0.5 * x.shape[1]) % size == 0 else x,
    "short series": lambda x, size: x.flip(2) if x.shape[1] < size else x,
    "long series": lambda x, size: 3 * x if x.shape[1] > 2 * size else x,
    "length tensor": lambda x, size: x * (1 + (compute_lengths(x) == size)),
    "length table": lambda x, size: x * (1 + (torch.arange(100) == size))[compute_lengths(x)],
    "middle step": lambda x, size: x + x[:, x.shape[1] // 2, None],
    "clamped step": lambda x, size: x + x[:, :size][:, -1:],
    "initial mean": lambda x, size: x - x[:, :3].mean(1, keepdim=True),
    "last step zeroed": lambda x, size: zero_last_step(x),
    "wrapped roll": lambda x, size: x.roll(1, 1),
    "attention without diagonal": lambda x, size: attend_without_diagonal(x),
    "unmasked attention": lambda x, size: (x @ x.mT) @ x / 100,
    "mask after softmax": lambda x, size: (x @ x.mT).softmax(-1).tril() @ x,
    "index branch": lambda x, size: add_by_index(x + RARE_THRESHOLD - 0.5),
    "selection count": lambda x, size: 2 * x if x[x > 0.5].numel() else x,
    "unique count": lambda x, size: 2 * x if len((x > 0.5).unique()) > 1 else x,
    "tensor of values": lambda x, size: x + torch.tensor([series[-1, 0] for series in x])[:, None, None],
}
"""Functions whose graph depends on the length or the values, or that read later steps."""
POOLS = {
    "each step": lambda x: x,
    "last step": lambda x: x[:, -1],
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1),
    "maximum": lambda x: x.amax(1),
}


def make_model(layer, size, pool, inner_layer=CAUSAL_LAYERS["identity"], uses_rare=True, uses_rnn=False):
    """Return a model of two outputs of unlike scale, of which the smaller depends on `layer`."""

    def forward(net, x):
        hidden = layer(inner_layer(select_rare(x) if uses_rare else x.tanh(), size), size) + x.tanh()
        outputs = net.out(pool(net.rnn(hidden)[0] if uses_rnn else hidden))
        return outputs + torch.tensor([0, 40_000])

    return model_zoo.FunctionalModule(forward, rnn=nn.GRU(4, 4, batch_first=True), out=nn.Linear(4, 2))


def make_batch(rng):
    """Return [series, time, 4] inputs in random order and their lengths. One short series has rare values."""
    step_count = rng.randint(12, 22)
    lengths = torch.tensor([step_count] * 3 + [step_count - 1, rng.randint(1, step_count)])
    x = torch.randn(5, step_count, 4).clamp(-3, 3)
    x[3, :, :2] += 8 * (torch.rand(step_count, 2) < 0.5)
    order = torch.randperm(5)
    return x[order], lengths[order]


def compare_with_prefixes(model, x, lengths) -> Literal["equal", "fell back", "refused", "wrong"]:
    """Return how the predictions and scores of `model` compare with those from whole prefixes, for each output."""
    background = fitlight.Background(x, measured="all", lengths=lengths)
    traced, reference = make_explainer_pair(fitlight.Occlusion, model, background, task="regression", output="values")
    try:
        traced.attribute(x[lengths.argmax(), None, :8], measured="all")  # The probe is shorter than later batches.
        actual, expected = (each.explain(x, measured="all", lengths=lengths) for each in (traced, reference))
    except FitlightError as error:
        if "looks ahead" in str(error) or "batch" in str(error):
            return "refused"
        raise
    scales = 1 + expected.prediction.nan_to_num().abs().amax((0, 1))
    for name in ("prediction", "output_scores"):
        errors = (getattr(actual, name) - getattr(expected, name)).abs() / scales
        if (errors > 1e-4).any() or not getattr(actual, name).isnan().equal(getattr(expected, name).isnan()):
            return "wrong"
    return "equal" if traced.path.startswith("linear") else "fell back"


def run_random_program(seed):
    """Return a description of the random model with this `seed`, and its `compare_with_prefixes`."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers = rng.choice([CAUSAL_LAYERS, IRREGULAR_LAYERS, IRREGULAR_LAYERS])
    names = [rng.choice(list(choices)) for choices in (layers, CAUSAL_LAYERS, POOLS)]
    options = {"size": rng.randint(2, 11), "uses_rare": rng.random() < 0.8, "uses_rnn": rng.random() < 0.4}
    model = make_model(layers[names[0]], pool=POOLS[names[2]], inner_layer=CAUSAL_LAYERS[names[1]], **options)
    return f"{names} {options}", compare_with_prefixes(model, *make_batch(rng))
