"""Small models, generators and data for the tests."""

import subprocess
import sys

import torch
from torch import nn

import fitlight
from fitlight.attribution.backends.numba.backend import NUMBA
from fitlight.attribution.engine.scheduler import ModelSize, Scheduler
from fitlight.attribution.executors.recurrent import RecurrentPass, UnpackedWeights
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.core.imputation import find_last_measured
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.data import Cohort
from fitlight.data.module import InMemoryDataModule
from fitlight.nn.forecasters import Forecaster
from fitlight.nn.gaussians import Gaussians


def make_sparse_series(series_count=4, step_count=6, feature_count=4, measured_fraction=0.6):
    """Return forward-filled [series, time, feature] values, and their random observation mask."""
    measured = torch.rand(series_count, step_count, feature_count) < measured_fraction
    last_measured = find_last_measured(measured)
    return torch.randn(series_count, step_count, feature_count).gather(1, last_measured.clamp(min=0)) * (
        last_measured >= 0
    ), measured


def make_random_generator(x=None, feature_count=4, context=(), **settings):
    """Return a generator with random weights, whose components differ and whose features are correlated."""
    x = torch.randn(20, 8, feature_count) if x is None else x
    cohort = Cohort.from_series(Series.from_arrays(x, "all"), Schema.from_columns(x.shape[2], context=context))
    generator = fitlight.Generator.for_data(InMemoryDataModule(cohort), **{"hidden_size": 8, **settings})
    with torch.no_grad():
        for parameter in generator.parameters():
            parameter.mul_(2)
    return generator.eval()


class FixedForecaster(Forecaster):
    """A forecaster that predicts the same Gaussians at every step."""

    def __init__(self, statistics, gaussians):
        super().__init__(statistics, *gaussians.factor.shape[1:3])
        self.gaussians = gaussians

    def encode(self, x, measured):
        return x

    def advance(self, summary, x, measured, context):
        return summary

    def forward(self, summary):
        parameters = vars(self.gaussians).values()
        return Gaussians(*(parameter.double().expand(len(summary), *parameter.shape[1:]) for parameter in parameters))


def make_fixed_generator(mean, factor, scale, weights=(1.0,)):
    """Return a generator that predicts one mixture at every step.

    `mean` and `scale` are shaped [component, feature], and `factor` is shaped [component, rank, feature].
    """
    parameters = [torch.tensor(weights).log(), *(torch.as_tensor(values) for values in (mean, factor, scale))]
    generator = make_random_generator(feature_count=parameters[1].shape[1])
    generator.forecaster = FixedForecaster(
        generator.forecaster.statistics, Gaussians(*(parameter[None] for parameter in parameters))
    )
    return generator


def make_paper_head(hidden_size, output_count):
    """Return the paper's head, with random batch norm statistics and scales of both signs."""
    head = nn.Sequential(nn.BatchNorm1d(hidden_size), nn.ReLU(), nn.Dropout(), nn.Linear(hidden_size, output_count))
    with torch.no_grad():
        for tensor in (head[0].weight, head[0].bias, head[0].running_mean):
            tensor.normal_(0, 0.5)
        head[0].running_var.uniform_(0.05, 0.2)
        head[3].weight.normal_(0, 1)
    return head


def make_recurrent_model(rnn_class=nn.GRU, feature_count=4, output_count=1, **settings):
    """Return a recurrent model whose weights are scaled up, so that its outputs depend strongly on its inputs."""
    rnn = rnn_class(feature_count, 7, **{"batch_first": True, **settings})
    for name, weight in rnn.named_parameters():
        weight.data *= 5 if "weight_ih" in name or "weight_hr" in name else 1.5
    return fitlight.Recurrent(rnn, make_paper_head(settings.get("proj_size", 7), output_count)).eval()


def make_binary_fit(model, generator, **options):
    return fitlight.FIT(model, generator, task="binary", output="logits", **options)


def make_numba_pass(model, x, columns):
    """Return a recurrent model's cached pass on the Numba backend, with the dynamic `columns`."""
    scheduler = Scheduler(x.device, x.dtype, len(columns), ModelSize(1, hidden_units=1), memory_mb=4096)
    return RecurrentPass(UnpackedWeights(model, torch.tensor(columns, dtype=torch.long), NUMBA), x, scheduler)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True, check_dtype=False)


def run_python(*args):
    """Run Python with `args` in a subprocess, and return the completed process."""
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=180)


def make_explainer(name, model, x, context=(), **settings):
    """Return the explainer of the method `name`, with a generator or a background that depends only on `x`."""
    explainer_class = fitlight.METHODS[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if issubclass(explainer_class, GeneratorMethod):
            reference = make_random_generator(x, context=context)
        else:
            reference = fitlight.Background(x, measured="all", context=context)
    return explainer_class(model, reference, **{"task": "binary", "output": "logits", **settings})
