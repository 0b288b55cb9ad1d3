"""Models and helpers for the tests of `Why`."""

import numpy as np
from torch import nn

import fitlight
from fitlight.nn.stateful_network import StatefulNetwork
from fitlight.nn.transformer import CausalTransformer
from tests.support.helpers import make_recurrent_model

BINARY = {"task": "binary", "output": "logits"}
REGRESSION = {"task": "regression", "output": "values"}


def make_why(model, x, measured="all", context=(), **settings):
    """Return a `Why` with `x` as its background. The task is binary by default."""
    return fitlight.Why(model, fitlight.Background(x, measured=measured, context=context), **BINARY | settings)


def sum_parts(parts):
    """Return the sum of all parts, shaped [series, output]."""
    return parts.value.sum((1, 2)) + parts.measuring.sum((1, 2)) + parts.rest


def make_mask_reading_model(model_type, output_count=1):
    """Return a model that reads four features and their observation mask."""
    recurrent = make_recurrent_model(nn.LSTM, feature_count=8, output_count=output_count, num_layers=2)
    linear = nn.Linear(24, output_count)
    weights = linear.weight.detach().numpy().T
    return {
        "recurrent": recurrent,
        "stateful": StatefulNetwork(CausalTransformer(8, 8, 1), nn.Linear(8, output_count)).eval(),
        "prefix": lambda x: recurrent(x),
        "window": fitlight.Window(linear, 3, flatten=True),
        "numpy": fitlight.Window(lambda window: np.tanh(window @ weights * 3), 3, flatten=True, numpy=True),
    }[model_type]
