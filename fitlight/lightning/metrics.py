"""Validation metrics that are exact under DDP."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fitlight.core.ranking_metrics import compute_ranking_metrics


class _RatioMetric(Metric):
    """A metric whose state is a weighted total and its weight, both summed across ranks."""

    full_state_update = False
    total: Tensor
    weight: Tensor

    def __init__(self, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        for name in ("total", "weight"):
            self.add_state(name, torch.tensor(0.0), dist_reduce_fx="sum")


class WeightedMean(_RatioMetric):
    """A weighted mean that propagates NaN. torchmetrics' `MeanMetric` drops either the NaNs or the weights."""

    def update(self, value: Tensor, weight: Tensor) -> None:
        self.total = self.total + value * weight
        self.weight = self.weight + weight

    def compute(self) -> Tensor:
        return self.total / self.weight


class RootMeanSquaredError(_RatioMetric):
    """The RMSE over the labels that are not NaN, with the same interface as `RankingMetrics`."""

    def update(self, predictions: Tensor, labels: Tensor) -> None:
        errors = (predictions - labels)[~labels.isnan()]
        self.total = self.total + errors.square().sum()
        self.weight = self.weight + len(errors)

    def compute(self) -> dict[str, Tensor]:
        return {"rmse": (self.total / self.weight).sqrt()}


class RankingMetrics(Metric):
    """One-vs-rest AUROC and AUPRC, averaged over outputs.

    NaN labels are skipped, as are outputs whose labels have only one class. If no output remains, the result is empty.
    """

    full_state_update = False
    scores: list[Tensor]
    labels: list[Tensor]

    def __init__(self, output_count: int, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        self.output_count = output_count
        self.add_state("scores", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        """Accumulate `probabilities` and `labels`, both shaped [row, output]."""
        self.scores.append(probabilities.float().flatten())
        self.labels.append(labels.float().flatten())

    def compute(self) -> dict[str, Tensor]:
        """Return "auroc" and "auprc", and the number of skipped outputs as "left_out" if there are any."""
        scores = dim_zero_cat(self.scores).view(-1, self.output_count).T
        labels = dim_zero_cat(self.labels).view(-1, self.output_count).T
        metrics = []
        for output_scores, output_labels in zip(scores.cpu().numpy(), labels.cpu().numpy(), strict=True):
            is_labelled = ~np.isnan(output_labels)
            targets = output_labels[is_labelled].astype(np.int64)
            if 0 < targets.sum() < len(targets):
                metrics.append(compute_ranking_metrics(output_scores[is_labelled], targets == 1)[:, 0])
        if not metrics:
            return {}
        auroc, auprc = torch.from_numpy(np.mean(metrics, 0)).to(scores)
        skipped = (
            {"left_out": torch.tensor(self.output_count - len(metrics))} if len(metrics) < self.output_count else {}
        )
        return {**skipped, "auroc": auroc, "auprc": auprc}

    @staticmethod
    def format_metrics(metrics: Mapping[str, float | Tensor]) -> str:
        """Return the result of `compute` as one line of text."""
        if "auroc" not in metrics:
            return "AUROC undefined, as the labels hold one class"
        suffix = (
            f" (outputs left out for holding one class: {metrics['left_out']:.0f})" if "left_out" in metrics else ""
        )
        return f"AUROC {metrics['auroc']:.3f}, AUPRC {metrics['auprc']:.3f}{suffix}"
