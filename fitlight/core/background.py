"""The sample of training series that methods without a generator use."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Columns, Schema
from fitlight.core.series import Array, Measured, Series, as_tensor
from fitlight.core.statistics import FeatureStatistics


def select_spaced_rows(row_count: int, max_count: int = 1000) -> range:
    """Return at most `max_count` evenly spaced indices below `row_count`."""
    return range(0, row_count, -(-row_count // max_count))


def select_baseline_rows(row_count: int, step_count: int, feature_count: int) -> range:
    """Return the rows of `Why`'s background: up to 1,000 series, but as few as 50 if they are long or wide."""
    return select_spaced_rows(row_count, min(1000, max(50, 4_000_000 // (step_count * feature_count))))


class BackgroundSample:
    """Training series as tensors, with their feature statistics. `fitlight.Background` documents the arguments."""

    def __init__(
        self,
        x: Array,
        *,
        measured: Measured,
        lengths: Array | Sequence[int] | None = None,
        feature_names: Sequence[str] | None = None,
        context: Columns = (),
        categorical: Columns = (),
        fill_limit: int | None = None,
        typical: Array | Sequence[float] | None = None,
        usual_rate: Array | Sequence[float] | None = None,
    ) -> None:
        self.series = Series.from_arrays(x, measured, lengths).to("cpu")
        schema = Schema.from_columns(self.series.values.shape[2], feature_names, context, categorical)
        self.statistics = FeatureStatistics.from_batches([self.series], schema, fill_limit)
        self.typical = None if typical is None else self._validate_feature_vector(typical, "typical")
        self.usual_rate = None if usual_rate is None else self._validate_feature_vector(usual_rate, "usual_rate")
        if self.usual_rate is not None and ((self.usual_rate < 0) | (self.usual_rate > 1)).any():
            raise FitlightError(
                "usual_rate must lie between 0 and 1, "
                f"got values from {self.usual_rate.min():g} to {self.usual_rate.max():g}"
            )

    def _validate_feature_vector(self, values: Array | Sequence[float], argument_name: str) -> Tensor:
        """Return `values` as a finite [feature] tensor with the dtype of the series."""
        vector = as_tensor(values).to(self.series.values)
        if vector.shape != self.series.values.shape[2:] or not vector.isfinite().all():
            raise FitlightError(
                f"{argument_name} must be one finite number for each of the {len(self.statistics.names)} features, "
                f"got {vector.tolist()!s:.80}"
            )
        return vector

    def get_probe(self, max_series: int, max_steps: int) -> Series:
        """Return a small batch of evenly spaced series to test a model on. It is the same for every batch and rank."""
        rows = torch.tensor(select_spaced_rows(len(self.series.lengths), max_series))
        return replace(self.series, lengths=self.series.lengths.clamp(max=max_steps)).select_rows(rows)

    @cached_property
    def _sorted_measurements(self) -> list[Tensor]:
        """Each dynamic feature's sorted measurements, or 0, which is its mean, if it has none."""
        columns = [
            self.series.values[..., index][self.series.measured[..., index]] for index in self.statistics.dynamic
        ]
        return [torch.from_numpy(np.sort(column.numpy())) if len(column) else column.new_zeros(1) for column in columns]

    def get_quantiles(self, levels: Tensor) -> Tensor:
        """Return the empirical quantiles of the dynamic features at [..., feature] `levels` in [0, 1)."""
        quantiles = [
            column[(level * len(column)).long()]
            for column, level in zip(self._sorted_measurements, levels.unbind(-1), strict=True)
        ]
        return self.statistics.quantise_values(torch.stack(quantiles, -1))

    def unstandardise_values(self, z_scores: Tensor) -> Tensor:
        """Return the values of the dynamic features that have these [..., feature] `z_scores`."""
        mean, scale = torch.tensor([self.statistics.mean, self.statistics.scale])[:, self.statistics.dynamic]
        return mean + scale * z_scores
