"""Metrics that are exact under DDP, and return their bootstrap resamples with their value.

`weights` is [1 + resample, patient]: a row of ones, and then each patient's count in each resample. A result is
[1 + resample]. Metrics that share their weights are paired.
"""

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fitlight.core.ranking_metrics import compute_ranking_metrics


def draw_bootstrap_weights(patient_count: int, resample_count: int, seed: int) -> Tensor:
    """Return the `weights` of the metrics, shaped [1 + resample, patient]."""
    counts = np.random.default_rng(seed).multinomial(
        patient_count, np.full(patient_count, 1 / patient_count), resample_count
    )
    return torch.cat([torch.ones(1, patient_count), torch.from_numpy(counts).float()])


class RatioMetric(Metric):
    """The ratio of two sums."""

    sums: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = weights
        self.add_state("sums", torch.zeros(weights.shape[1], 2, dtype=torch.float64), dist_reduce_fx="sum")
        self.update(*torch.zeros(3, 0, dtype=torch.long))  # Without rows, `compute` then returns NaN and does not warn.

    def update(self, patients: Tensor, numerator: Tensor, denominator: Tensor) -> None:
        """Add terms to their patients' sums. All arguments are [row]."""
        self.sums.index_add_(0, patients, torch.stack([numerator.double(), denominator.double()], 1))

    def compute(self) -> Tensor:
        numerator, denominator = (self.weights.double() @ self.sums.cpu()).T
        return numerator / denominator


class GatheredColumns(Metric):
    """The rows of all ranks, concatenated into one column for each of `dtypes`."""

    def __init__(self, *dtypes: torch.dtype) -> None:
        super().__init__()
        self.state_names = [f"column{index}" for index in range(len(dtypes))]
        for name in self.state_names:
            self.add_state(name, [], dist_reduce_fx="cat")
        # A rank without series must still send tensors of the right dtypes.
        self.update(*(torch.zeros(0, dtype=dtype) for dtype in dtypes))

    def update(self, *columns: Tensor) -> None:
        for name, column in zip(self.state_names, columns, strict=True):
            getattr(self, name).append(column)

    def compute(self) -> list[Tensor]:
        return [dim_zero_cat(getattr(self, name)) for name in self.state_names]


class RankingMetric(GatheredColumns):
    """AUROC and AUPRC. `update` takes each row's score, label and patient."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__(torch.float32, torch.bool, torch.int64)
        self.weights = weights

    def compute(self) -> list[Tensor]:
        scores, labels, patients = (column.cpu().numpy() for column in super().compute())
        return list(torch.from_numpy(compute_ranking_metrics(scores, labels, patients, self.weights.numpy())))
