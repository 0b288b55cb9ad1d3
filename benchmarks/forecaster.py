"""A pretrained forecaster, explained on ICU stays. It needs `pip install chronos-forecasting`, and downloads the model.

python benchmarks/forecaster.py DIRECTORY
"""

import argparse

import torch
from chronos import BaseChronosPipeline
from common import check_target, exit_with_status, measure_seconds

import fitlight
from fitlight.core.imputation import forward_fill
from fitlight.core.schema import Feature, Schema
from fitlight.data import PhysioNet2012

CHANNELS = {"HR": "bpm", "MAP": "mmHg"}
HORIZONS = (1, 3, 6)
MEDIAN_INDEX = 4
"""The median's index among the model's quantiles."""


def compute_forecasts(net, x, measured):
    """Return medians shaped [series, channel, horizon]. Channels are independent, and NaN marks a missing value."""
    quantiles = net(context=x.where(measured, torch.nan).mT.flatten(0, 1)).quantile_preds
    return quantiles[:, MEDIAN_INDEX, [horizon - 1 for horizon in HORIZONS]].unflatten(0, (len(x), len(CHANNELS)))


def load_stays(root):
    """Return the values and masks of stays that have both channels in the first hour and in 90% of the hours."""
    data = PhysioNet2012(root, cache=None)
    batch = data.tensors("train")
    raw = batch.raw[..., [data.cohort.schema.names.index(name) for name in CHANNELS]]
    measured = ~raw.isnan()
    is_selected = measured[:, 0].all(1) & (measured.float().mean((1, 2)) > 0.9)
    return forward_fill(raw, measured)[is_selected], measured[is_selected]


def benchmark_forecaster(root):
    x, measured = load_stays(root)
    net = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny").model
    model = fitlight.Window(fitlight.Adapter(net, compute_forecasts), 32, pad=None)
    task_settings = {"task": "regression", "output": "values", "variance": 10.0**2}
    training = {"x": x[4:], "measured": measured[4:], "feature_names": list(CHANNELS)}
    fit = fitlight.FIT(model, fitlight.fit_generator(**training), **task_settings)
    x, measured = x[:4], measured[:4]
    with torch.no_grad():
        expected = compute_forecasts(net, x[:, -32:], measured[:, -32:]).flatten(1)
    yield check_target(
        "distance from the model's direct forecasts",
        fit.check_predictions(x, expected, measured=measured),
        maximum=1e-4,
    )
    print(f"FIT on {len(x)} stays: {measure_seconds(fit.explain, x, measured=measured):.1f} s, in {fit.path}")
    outputs = tuple(f"{name} in {horizon} h" for name in CHANNELS for horizon in HORIZONS)
    for output, scores in zip(outputs, fit.explain(x, measured=measured).output_scores.mean((0, 1)).T, strict=True):
        print(f"mean score for {output}:", ", ".join(f"{n} {s:.3f}" for n, s in zip(CHANNELS, scores, strict=True)))

    schema = Schema(tuple(Feature(*channel) for channel in CHANNELS.items()), outputs, time_unit="hour")
    why = fitlight.Why(model, fitlight.Background(**training), **task_settings)
    parts = why.explain(x, measured=measured, start=24, end=30, schema=schema)
    print(*(parts.story(series=series) for series in range(len(x))), sep="\n")
    cross_channel = max(
        parts.value[:, :, 0, len(HORIZONS) :].abs().max(), parts.value[:, :, 1, : len(HORIZONS)].abs().max()
    )
    yield check_target("largest part of one channel in the other's forecast", float(cross_channel), maximum=1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="The directory of Challenge 2012.")
    exit_with_status(benchmark_forecaster(parser.parse_args().root))
