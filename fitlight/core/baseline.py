"""The baseline of `Why`: typical feature values, and typical measurement rates."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fitlight.core.background import BackgroundSample
from fitlight.core.imputation import find_source_steps
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.core.statistics import FeatureStatistics

REFERENCE_MASK_COUNT = 8
"""The number of background observation masks that represent the measurement rates, for models that need booleans."""
MAX_MEAN_FILL_Z_SCORE = 0.25
"""A fill value within this many standard deviations of the mean is mean imputation, and replaces the mean."""


@dataclass(frozen=True)
class Baseline:
    """Reference values and observation masks. Tensors are [feature], over all columns of x, unless stated."""

    values: Tensor
    """The mean; but the mode of a discrete feature, and the median of integers, which may be codes."""
    rate: Tensor
    """The fraction of steps at which the feature is measured."""
    fill_values: Tensor
    """The value of gaps that are not forward-filled; NaN if it varies."""
    is_discrete: Tensor
    group_starts: Tensor
    """The first column of the feature's one-hot group, or the feature's own column."""
    masks: Tensor
    """[patient, time, feature]: observation masks whose mean rate is close to `rate`."""
    mask_lengths: Tensor

    @classmethod
    def from_background(cls, background: BackgroundSample) -> Self:
        """Estimate the baseline. The background's `typical` and `usual_rate`, if set, replace the estimates."""
        batch = background.series
        x = batch.values
        observed = batch.measured.clone()
        for column in background.statistics.context:  # A static feature counts once for each patient.
            is_static = ((x[..., column] == x[:, :1, column]) | ~batch.valid).all()
            mask = observed[..., column] if observed[..., column].any() else batch.valid
            observed[..., column] = mask & (mask.cumsum(1) == 1) if is_static else mask
        schema = Schema.from_columns(x.shape[2], categorical=background.statistics.categorical)
        statistics = FeatureStatistics.from_batches([Series(x, observed, batch.lengths)], schema, 0)

        source_steps = find_source_steps(x, batch.measured, torch.tensor(background.statistics.fill_limit))
        is_gap = batch.valid[..., None] & (source_steps < 0)
        min_fill = x.where(is_gap, torch.inf).amin((0, 1))
        fill_values = min_fill.where(min_fill == x.where(is_gap, -torch.inf).amax((0, 1)), torch.nan)
        mean = torch.tensor(statistics.mean, dtype=x.dtype)
        values = fill_values.where(
            (fill_values - mean).abs() <= MAX_MEAN_FILL_Z_SCORE * torch.tensor(statistics.scale), mean
        )
        for column, levels in enumerate(statistics.levels):
            measurements = x[..., column][observed[..., column]]
            if not len(measurements):
                values[column] = x[0, 0, column]
            elif levels or (measurements == measurements.round()).all():
                values[column] = measurements.mode().values if levels else measurements.median()
        group_starts = torch.arange(x.shape[2])
        for columns in statistics.one_hot:
            low, high = x.new_tensor([statistics.levels[column] for column in columns]).T
            mode_index = ((x[..., columns] == high) & observed[..., columns]).sum((0, 1)).argmax()
            values[columns] = high.where(torch.arange(len(columns)) == mode_index, low)
            group_starts[columns] = columns[0]
        rate = (
            batch.measured.sum((0, 1)) / batch.lengths.sum() if background.usual_rate is None else background.usual_rate
        )
        rows = _select_representative_rows(batch.measured.sum(1) / batch.lengths[:, None], rate)
        return cls(
            values if background.typical is None else background.typical,
            rate,
            fill_values,
            torch.tensor([bool(levels) for levels in statistics.levels]),
            group_starts,
            batch.measured[rows],
            batch.lengths[rows],
        )

    def to(self, reference: Tensor) -> Self:
        """Return a copy on the device of `reference`, with floating-point tensors in its dtype."""
        return type(self)(
            *(
                tensor.to(reference if tensor.is_floating_point() else reference.device)
                for tensor in vars(self).values()
            )
        )


def _select_representative_rows(rates: Tensor, target_rate: Tensor) -> list[int]:
    """Greedily select rows of [series, feature] `rates` whose mean is closest to the [feature] `target_rate`."""
    deviations = (rates - target_rate) / (target_rate + 0.01).sqrt()
    rows: list[int] = []
    for _ in range(REFERENCE_MASK_COUNT):
        rows.append(int((deviations[rows].sum(0) + deviations).square().sum(1).argmin()))
    return rows
