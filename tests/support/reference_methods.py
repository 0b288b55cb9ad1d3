"""Building blocks of the unoptimised reference implementations that the scoring methods are compared with."""

from itertools import combinations

import torch
from torch import nn

from tests.support import oracle
from tests.support.helpers import make_fixed_generator

BINARY_LOGITS = {"task": "binary", "output": "logits"}


class LastStepModel(nn.Module):
    """The predicted probability after `history` and one more step, as a function of that step."""

    def __init__(self, model, history):
        super().__init__()
        self.model = model
        self.sigmoid = nn.Sigmoid()
        self.history = history

    def forward(self, step):
        prefix = torch.cat([self.history.expand(len(step), -1, -1), step[:, None]], 1)
        return self.sigmoid(self.model(prefix))[:, 0]


def list_steps(lengths):
    """Return the (series, step) pairs of series with these `lengths`."""
    return [(series, step) for series, length in enumerate(lengths) for step in range(length)]


def list_subsets(feature_count):
    """Return all non-empty subsets of the features, in order of size."""
    return [list(subset) for size in range(1, feature_count + 1) for subset in combinations(range(feature_count), size)]


def make_standard_normal_generator(feature_count):
    """Return a generator that forecasts independent standard normal features at every step."""
    return make_fixed_generator(
        torch.zeros(1, feature_count), torch.zeros(1, 0, feature_count), torch.ones(1, feature_count)
    )


def predict_distribution(model, prefix):
    """Return a binary model's predictive distribution at the last step of a [time, feature] `prefix`."""
    return oracle.to_distribution(model(prefix[None])[0], "binary")


def resample_last_step(forecaster, x, measured, levels=None):
    """Return x with its last step's measurements replaced by the forecast's mean, or its quantiles at `levels`."""
    dynamic = forecaster.statistics.dynamic
    x = x.clone()
    gaussians = forecaster(forecaster.encode(x[None].double(), measured[None])[:, -1])
    values = (
        gaussians.log_weights.exp() @ gaussians.mean[0]
        if levels is None
        else gaussians.transform_uniforms(levels[None])
    )
    x[-1, dynamic] = values[0].float().where(measured[-1, dynamic], x[-1, dynamic])
    return x


def append_forecast(forecaster, x, measured, levels=None):
    """Return x and `measured` with one forecast step appended, which repeats the last step's mask and context."""
    measured = torch.cat([measured, measured[-1:]])
    return resample_last_step(forecaster, torch.cat([x, x[-1:]]), measured, levels), measured
