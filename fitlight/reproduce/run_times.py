"""The run time of each method, for the paper's Table 9. The models are untrained, as weights do not affect it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.core.background import BackgroundSample
from fitlight.core.schema import Feature, Schema
from fitlight.core.series import Series
from fitlight.data.cohort import Cohort
from fitlight.data.module import InMemoryDataModule
from fitlight.reproduce.experiments import PAPER_SAMPLE_COUNT
from fitlight.runs.model_resolution import MODEL_CLASSES
from fitlight.runs.variants import Variant

SHAPES = {"simulated": (100, 3, 200), "icu": (48, 27, 150)}
"""The step count, the feature count and the GRU's hidden size, as in the paper."""


def measure_run_times(specs: Sequence[str], series_count: int) -> dict[str, dict[str, float]]:
    """Return the seconds to score `series_count` fully observed series, by shape and method spec.

    Each measurement follows a warm-up on two series.
    """
    run_times: dict[str, dict[str, float]] = {shape: {} for shape in SHAPES}
    for shape, (step_count, feature_count, hidden_size) in SHAPES.items():
        torch.manual_seed(0)
        x = torch.randn(series_count, step_count, feature_count)
        batch = Series.from_arrays(x, "all")
        labels = torch.randint(2, (series_count * step_count, 1)).float().numpy()
        schema = Schema(tuple(Feature(f"x{index}") for index in range(feature_count)), ("label",))
        data = InMemoryDataModule(replace(Cohort.from_series(batch, schema), labels=labels))
        models = {role: model_class.for_data(data) for role, model_class in MODEL_CLASSES.items() if role != "trees"}
        models["blackbox"] = MODEL_CLASSES["blackbox"].for_data(data, hidden_size=hidden_size)
        for spec in specs:
            variant = Variant.from_spec(spec, {"n_samples": PAPER_SAMPLE_COUNT}, None)
            method: Any = variant.method  # The base class does not declare the second positional argument.
            distribution = (
                models["generator"] if issubclass(method, GeneratorMethod) else BackgroundSample(x, measured="all")
            )
            explainer = method(
                models[method.model_role], distribution, task="binary", output="logits", **variant.settings
            )
            # Warm up with the backend of the full job, so that loading the Numba kernels is not measured.
            explainer.attribute(x[:2], measured="all", compile=explainer.for_job(batch, series_count).compile)
            start_time = time.perf_counter()
            explainer.attribute(x, measured="all")
            run_times[shape][spec] = time.perf_counter() - start_time
    return run_times
