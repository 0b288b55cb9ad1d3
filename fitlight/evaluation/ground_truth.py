"""Metrics of attributions against a simulator's ground truth."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fitlight.evaluation.metrics import RankingMetric, RatioMetric


def compute_top_1_accuracy(importance: Tensor, truth: Tensor) -> Tensor:
    """Return the fraction of the features tied for the highest [..., feature] `importance` that are true, as [...]."""
    is_highest = importance == importance.amax(-1, keepdim=True)
    return (is_highest & truth).sum(-1) / is_highest.sum(-1)


class GroundTruthMetrics(nn.Module):
    """AUROC and AUPRC over all values for each ground truth, and the top-1 accuracy at the steps with a change.

    `later` is the ground truth `changes` without the first step, which the FIT paper's method cannot score.
    """

    def __init__(self, truth_names: Sequence[str], weights: Tensor) -> None:
        super().__init__()
        self.rankings = nn.ModuleDict({name: RankingMetric(weights) for name in (*truth_names, "later")})
        self.accuracies = nn.ModuleDict({name: RatioMetric(weights) for name in ("changes", "later")})

    def update(self, importance: Tensor, truths: Mapping[str, Tensor], is_valid: Tensor, patients: Tensor) -> None:
        """Add some series.

        Args:
            importance: [series, time, feature].
            truths: Booleans shaped like `importance`, by name.
            is_valid: [series, time]: false for padding.
            patients: [series]: each series' column of the weights.
        """
        is_later = is_valid & (torch.arange(is_valid.shape[1], device=is_valid.device) > 0)
        for name, metric in self.rankings.items():
            is_scored = is_later if name == "later" else is_valid
            scores = importance[is_scored].float()
            truth = truths["changes" if name == "later" else name][is_scored]
            step_patients = patients[is_scored.nonzero()[:, 0]]
            metric.update(scores.flatten(), truth.flatten(), step_patients.repeat_interleave(scores.shape[1]))  # type: ignore[operator]
            if name in self.accuracies:
                self.accuracies[name].update(step_patients, compute_top_1_accuracy(scores, truth), truth.any(1))  # type: ignore[operator]

    def compute(self) -> dict[str, Tensor]:
        """Return the metrics by name, each shaped [1 + resample]."""
        metrics = {}
        for name, metric in self.rankings.items():
            metrics[f"{name}/auroc"], metrics[f"{name}/auprc"] = metric.compute()  # type: ignore[operator]
        return metrics | {f"{name}/which": metric.compute() for name, metric in self.accuracies.items()}  # type: ignore[operator]
