"""Per-feature statistics of the training data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.core.imputation import find_fill_limits, find_last_measured, forward_fill
from fitlight.core.schema import Schema
from fitlight.core.series import Series

MAX_LEVELS = 12
"""A feature with at most this many distinct values, each occurring at least twice on average, is discrete."""
MAX_INLIER_RANGE_WIDTHS = 4
"""An outlier lies more than this many widths of the central 99% range outside that range."""
MAX_EXPECTED_Z_SCORE = 10
"""A few values of a sick patient can exceed it, but not most features or most patients."""


@dataclass(frozen=True)
class FeatureStatistics:
    """Statistics in the units of the model's input. They are plain lists, so that a checkpoint can store them."""

    names: list[str]
    context: list[int]
    mean: list[float]
    scale: list[float]
    step_size: list[float]
    """The root mean square of the change from one measurement to the next."""
    levels: list[list[float]]
    """A discrete feature's possible values; empty for a continuous one."""
    one_hot: list[list[int]]
    """Groups of adjacent binary features of which exactly one is high at every step."""
    fill_limit: list[int]
    """The number of steps for which a measurement is forward-filled."""
    categorical: list[int] = field(default_factory=list)
    """The features that were declared categorical. They are discrete, however many levels they have."""

    @cached_property
    def dynamic(self) -> list[int]:
        """The indices of the features that are not context."""
        return [index for index in range(len(self.mean)) if index not in self.context]

    @classmethod
    def from_batches(cls, batches: Iterable[Series], schema: Schema, fill_limit: int | None = None) -> Self:
        """Compute the statistics of training series. Without a `fill_limit`, each feature's is inferred from them."""
        if all(feature.context for feature in schema.features):
            raise FitlightError("every feature is context, so there is nothing to explain")
        if fill_limit is not None and not (isinstance(fill_limit, int) and fill_limit >= 0):
            raise FitlightError(f"fill_limit must be a non-negative integer, got {fill_limit!r}")
        batches = [Series(batch.values, batch.measured, batch.lengths) for batch in batches]
        measurements = []
        changes = []
        for batch in batches:
            observed = batch.measured.clone()
            observed[..., schema.context] = True
            measurements.append(batch.values.where(observed, torch.nan)[batch.valid])
            is_remeasured = observed[:, 1:] & (find_last_measured(observed)[:, :-1] >= 0)
            changes.append(
                forward_fill(batch.values, observed).diff(dim=1).where(is_remeasured, torch.nan)[batch.valid[:, 1:]]
            )
        values = torch.cat(measurements).numpy()
        mean, scale = zip(*map(compute_moments, values.T), strict=True)
        inlier_changes = [remove_outliers(column) for column in torch.cat(changes).numpy().T]
        step_size = torch.tensor([np.sqrt(np.square(column).sum() / max(len(column), 1)) for column in inlier_changes])
        levels = [
            [] if feature.context else _find_levels(column, feature.categorical)
            for feature, column in zip(schema.features, values.T, strict=True)
        ]
        return cls(
            names=schema.names,
            context=schema.context,
            mean=list(mean),
            scale=list(scale),
            step_size=step_size.where(step_size > 0, torch.tensor(scale)).tolist(),
            levels=levels,
            one_hot=_find_one_hot_groups(values, levels),
            fill_limit=find_fill_limits(batches) if fill_limit is None else [fill_limit] * len(mean),
            categorical=schema.categorical,
        )

    def find_outlying_features(self, values: Tensor) -> list[int]:
        """Return the features whose [series, time, feature] `values`, NaN where unknown, seem to be in other units.

        A feature is outlying if 90% of its values exceed `MAX_EXPECTED_Z_SCORE`. It is returned if it is measured in
        at least 20 series, or if at least half of the features are outlying.
        """
        mean, scale = _create_tensor_like(values, [self.mean, self.scale])
        observed = ~values.isnan()
        counts = observed.sum((0, 1)).cpu()
        outlier_counts = ((values - mean).abs() > MAX_EXPECTED_Z_SCORE * scale).sum((0, 1)).cpu()
        # A z-score is meaningless for a feature that was constant in training, whose scale is 1, and for a rare level.
        is_testable = (counts > 0) & torch.tensor(
            [spread != 1 and not levels for spread, levels in zip(self.scale, self.levels, strict=True)]
        )
        is_outlying = is_testable & (outlier_counts >= 0.9 * counts)
        is_widespread = is_outlying.sum() >= max(2, is_testable.sum() / 2) and outlier_counts[is_outlying].sum() >= 10
        is_reported = is_outlying if is_widespread else is_outlying & (observed.any(1).sum(0).cpu() >= 20)
        return is_reported.nonzero()[:, 0].tolist()

    def expand_to_groups(self, mask: Tensor) -> Tensor:
        """Expand a boolean [..., dynamic feature] `mask` to whole one-hot groups, which can only change together."""
        mask = mask.clone() if self.one_hot else mask
        for columns in map(self._get_dynamic_slice, self.one_hot):
            mask[..., columns] = mask[..., columns].any(-1, keepdim=True)
        return mask

    def _get_dynamic_slice(self, group: list[int]) -> slice:
        """Return the slice of a one-hot `group` among the dynamic features."""
        start = self.dynamic.index(group[0])
        return slice(start, start + len(group))

    def quantise_values(self, draws: Tensor, is_fixed: Tensor | None = None) -> Tensor:
        """Round [..., dynamic feature] `draws` in place to valid levels and one-hot vectors, and return them.

        Entries at which the boolean `is_fixed` is true are unchanged.
        """
        is_fixed = torch.zeros_like(draws, dtype=torch.bool) if is_fixed is None else is_fixed
        for group in self.one_hot:
            columns = self._get_dynamic_slice(group)
            low, high = _create_tensor_like(draws, [self.levels[column] for column in group]).T
            scores = (draws[..., columns] - low) / (high - low)
            scores = scores.where(~is_fixed[..., columns], (scores - 0.5) * torch.inf)
            is_argmax = scores.argmax(-1, keepdim=True) == torch.arange(len(group), device=draws.device)
            draws[..., columns] = draws[..., columns].where(is_fixed[..., columns], high.where(is_argmax, low))
        for index, column in enumerate(self.dynamic):
            if self.levels[column]:
                levels = _create_tensor_like(draws, self.levels[column])
                nearest = levels[torch.bucketize(draws[..., index].contiguous(), (levels[1:] + levels[:-1]) / 2)]
                draws[..., index] = draws[..., index].where(is_fixed[..., index], nearest)
        return draws

    def generate_probe(self, series_count: int, step_count: int, spread: float = 1.0) -> Series:
        """Return fully measured series of independent, valid values, for checks that have no data."""
        noise = torch.randn(series_count, step_count, len(self.mean), generator=torch.Generator().manual_seed(0))
        x = torch.tensor(self.mean) + spread * torch.tensor(self.scale) * noise
        x[..., self.dynamic] = self.quantise_values(x[..., self.dynamic])
        return Series.from_arrays(x, "all")


def remove_outliers(column: np.ndarray) -> np.ndarray:
    """Return the values of `column` in float64, without NaN and without outliers that would dominate the variance."""
    values = column[~np.isnan(column)].astype(np.float64)
    if len(values) < 10:
        return values
    tail_count = max(1, len(values) // 200)
    low, high = np.partition(values, [tail_count, -tail_count - 1])[[tail_count, -tail_count - 1]]
    # A binary feature's rare value is no outlier, so a nearly constant feature's margin depends on its magnitude.
    margin = MAX_INLIER_RANGE_WIDTHS * (high - low) or 100 * max(abs(high), 1)
    return values[(values >= low - margin) & (values <= high + margin)]


def compute_moments(column: np.ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation of `column` without outliers. The latter is 1 for a constant column."""
    inliers = remove_outliers(column)
    if not inliers.size:
        return 0.0, 1.0
    return float(inliers.mean()), float(inliers.std()) if np.ptp(inliers) else 1.0


def _create_tensor_like(reference: Tensor, values: list[Any]) -> Tensor:
    """Return `values` with the dtype and device of `reference`. Unlike `new_tensor`, it does not synchronise a GPU."""
    return torch.tensor(values, dtype=reference.dtype).to(reference.device, non_blocking=True)


def _find_levels(column: np.ndarray, is_categorical: bool) -> list[float]:
    """Return the distinct values of a discrete `column`, or an empty list for a continuous one."""
    values = column[~np.isnan(column)]
    levels = np.unique(values)
    return levels.tolist() if is_categorical or len(levels) <= min(MAX_LEVELS, len(values) // 2) else []


def _find_one_hot_groups(values: np.ndarray, levels: list[list[float]]) -> list[list[int]]:
    """Return the runs of binary columns of [step, feature] `values` that have exactly one high value in each step."""
    groups: list[list[int]] = []
    for start in range(len(levels)):
        if groups and start <= groups[-1][-1]:
            continue
        high_counts = np.zeros(len(values))
        for end in range(start, len(levels)):
            if len(levels[end]) != 2:
                break
            high_counts += np.where(np.isnan(values[:, end]), np.nan, values[:, end] == levels[end][1])
            observed_counts = high_counts[~np.isnan(high_counts)]
            if not len(observed_counts) or observed_counts.max() > 1:
                break
            if observed_counts.min() == 1:
                groups.append(list(range(start, end + 1)))
                break
    return groups
