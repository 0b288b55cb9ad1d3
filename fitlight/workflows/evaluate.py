"""The evaluation loop, which `fitlight.evaluate` and `fitlight evaluate` both call."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.inference.inference_context import get_module
from fitlight.attribution.scoring import ScoringMethod
from fitlight.attribution.why.method import WhyMethod
from fitlight.core.errors import FitlightError
from fitlight.core.series import Series
from fitlight.data.module import SeriesDataModule
from fitlight.evaluation.causes import KnownCauseMetrics
from fitlight.evaluation.metrics import draw_bootstrap_weights
from fitlight.evaluation.randomisation import MAX_RANDOMISED_SERIES, run_cascading_randomisation
from fitlight.evaluation.suite import EvaluationSuite, SuiteSettings
from fitlight.reporting.text.evaluation import build_metric_record

WHY_NOT_COMPARABLE = "why is compared with the methods only on known causes, and not randomised: see fit_causes.yaml"


class MethodEvaluator(nn.Module):
    """Accumulates the metrics of one method over the batches of `data.split`."""

    def __init__(self, method: AttributionMethod, tests: SuiteSettings, data: SeriesDataModule) -> None:
        super().__init__()
        self.method = method
        self.data = data
        cohort = data.cohort
        rows = data.get_rows(data.split or "test")
        patient_ids = cohort.ids[rows] if cohort.groups is None else cohort.groups[rows]
        patients, patient_indices = np.unique(patient_ids, return_inverse=True)
        self.patient_by_row = torch.zeros(len(cohort.ids), dtype=torch.long)
        self.patient_by_row[rows] = torch.from_numpy(patient_indices)
        weights = draw_bootstrap_weights(len(patients), tests.resamples, seed=0)
        self.suite: KnownCauseMetrics | EvaluationSuite
        if data.cause_window and isinstance(method, ScoringMethod | WhyMethod):
            self.suite = KnownCauseMetrics(method, data.cause_window, weights)
        elif isinstance(method, ScoringMethod):
            ground_truths = list(data.get_ground_truths(cohort.get_batch(rows[:1], data.scaling)))
            self.suite = EvaluationSuite(
                method, tests, cohort.schema, ground_truths, weights, cohort.labels is not None
            )
        else:
            raise FitlightError(WHY_NOT_COMPARABLE)

    def update(self, batch: Series) -> None:
        """Add a batch, which must be on the evaluator's device. The empty batch of a rank without series is skipped."""
        assert batch.rows is not None
        if batch.lengths.any():
            patients = self.patient_by_row[batch.rows.cpu()].to(batch.values.device)
            self.suite.update(batch, self.data.get_ground_truths(batch), patients)


def evaluate_methods(
    methods: Mapping[str, AttributionMethod],
    data: SeriesDataModule,
    tests: SuiteSettings,
    records: dict[str, dict[str, Any]],
    compute_metrics: Callable[[MethodEvaluator], dict[str, Tensor]],
    *,
    randomised: Collection[str],
    seed: int,
    device: torch.device | None = None,
) -> Iterator[str]:
    """Complete the record of each method, and then yield its name.

    Args:
        methods: The methods by name.
        data: The data set, prepared for their models. Its `split` is evaluated.
        tests: The settings of the tests.
        records: The methods' records by name, updated in place. What a record already holds is not computed again.
        compute_metrics: Passes all batches to an evaluator, and returns what its suite computes.
        randomised: The names of the methods that also get the randomisation check.
        seed: The seed of the randomised weights.
        device: Where the randomisation check runs. By default the model stays on its device.
    """
    for name, method in methods.items():
        record = records.setdefault(name, {})
        if "figures" not in record:
            start_time = time.time()
            metrics = compute_metrics(MethodEvaluator(method, tests, data))
            record["seconds"] = round(time.time() - start_time, 1)
            record["figures"] = {key: build_metric_record(value.numpy()) for key, value in metrics.items()}
        if name in randomised and "randomised" not in record and isinstance(method, ScoringMethod):
            if device and (model := get_module(method.model)):
                model.to(device)
            batch = data.cohort.get_batch(data.get_rows(data.split or "test")[:MAX_RANDOMISED_SERIES], data.scaling)
            record["randomised"] = run_cascading_randomisation(method, batch, seed)
        yield name
