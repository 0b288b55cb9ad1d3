"""Unmodified models: the shortcut against whole prefixes and against `Recurrent`, and trees through `Adapter`.

python benchmarks/any_model.py [PART ...] [--series N]
"""

import sys
from pathlib import Path

import lightgbm
import numpy as np
import torch
from common import (
    BINARY,
    ICU_MEASURED_SHARE,
    check_target,
    create_generator,
    create_parser,
    exit_with_status,
    measure_best_seconds,
    measure_seconds,
)

import fitlight

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import model_zoo

FEATURE_COUNT = 10
MODEL_FACTORIES = {
    "Transformer, fused attention": lambda: model_zoo.Encoder(FEATURE_COUNT, width=64, head_count=4),
    "Transformer, explicit attention": lambda: model_zoo.Decoder("matmul", FEATURE_COUNT, width=64, head_count=4),
    "TCN": lambda: model_zoo.TCN(FEATURE_COUNT, width=64, level_count=3),
    "convolution and LSTM": lambda: model_zoo.ConvLSTM(FEATURE_COUNT, width=64),
}


def benchmark_prefixes(args):
    """Time both executors on the same series. Each call has a new explainer, so tracing and validation count."""
    for step_count, series_count, target in ((48, args.series, 15), (200, max(2, args.series // 4), 100)):
        x = torch.randn(series_count, step_count, FEATURE_COUNT).cumsum(1) / step_count**0.5
        generator = create_generator(x)
        for name, create_model in MODEL_FACTORIES.items():
            model, scores = create_model(), {}

            def compute_scores(by_prefix, model=model, scores=scores, x=x, generator=generator):
                explainer = fitlight.FIT(model, generator, **BINARY, by_prefix=by_prefix)
                scores[by_prefix] = explainer.attribute(x, measured="all")

            seconds, prefix_seconds = measure_best_seconds(compute_scores, False), measure_seconds(compute_scores, True)
            difference = (scores[True] - scores[False]).abs().max()
            label = f"{name}, {list(x.shape)}: {prefix_seconds:.1f} s over {seconds:.2f} s, within {difference:.0e}"
            yield check_target(label, prefix_seconds / seconds, minimum=target)


def benchmark_recurrent(_):
    for series_count, measured_share in ((200, 1.0), (200, ICU_MEASURED_SHARE), (20, ICU_MEASURED_SHARE)):
        x = torch.randn(series_count, 48, 27)
        measured = torch.rand(x.shape) < measured_share
        generator, network = create_generator(x), model_zoo.PlainGRU(27, 150)
        models = network, fitlight.Recurrent(network.rnn, network.head)
        explainers = [fitlight.FIT(model, generator, **BINARY) for model in models]
        seconds = [[measure_seconds(fit.attribute, x, measured=measured) for fit in explainers] for _ in range(6)]
        plain_seconds, wrapped_seconds = np.min(seconds, 0)
        label = (
            f"{series_count} series, {measured_share:.0%} measured: a GRU module, {plain_seconds:.3f} s, over Recurrent"
        )
        yield check_target(label, plain_seconds / wrapped_seconds, maximum=1.3)


def compute_rolling_features(x):
    window = x[:, -6:]
    return np.concatenate([x[:, -1], window.mean(1), window.min(1), window.max(1)], 1)


def benchmark_trees(_):
    x = torch.randn(2000, 192, FEATURE_COUNT)
    rows = compute_rolling_features(x.numpy())
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(rows, rows[:, 10] > rows[:, 1]))
    adapter = fitlight.Adapter(
        booster, lambda booster, x, measured: booster.predict(compute_rolling_features(x)), numpy=True
    )
    generator = create_generator(x)
    for name, model in (("alone", adapter), ("in a Window", fitlight.Window(adapter, 6, pad=None))):
        explainer = fitlight.FIT(model, generator, task="binary", output="probabilities")
        seconds = [measure_best_seconds(explainer.attribute, x[:20, :steps], measured="all") for steps in (48, 192)]
        label = f"trees through an Adapter {name}: {seconds[1]:.2f} s at 4 T over {seconds[0]:.2f} s"
        yield check_target(label, seconds[1] / seconds[0], maximum=5)


if __name__ == "__main__":
    parts = {"prefixes": benchmark_prefixes, "recurrent": benchmark_recurrent, "trees": benchmark_trees}
    parser = create_parser(__doc__, parts)
    parser.add_argument("--series", type=int, default=32, help="For prefixes at 48 steps. 200 steps use a quarter.")
    args = parser.parse_args()
    torch.manual_seed(0)
    exit_with_status(is_met for part in args.parts for is_met in parts[part](args))
