"""The counterfactual inputs of intervals: with their values held, and also with a baseline observation mask."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fitlight.attribution.why.intervals import Intervals
from fitlight.core.baseline import Baseline
from fitlight.core.imputation import find_last_measured, find_source_steps, forward_fill
from fitlight.core.series import append_mask


class Counterfactuals:
    """The observed and the counterfactual inputs of some intervals.

    Tensors are [interval, lag, feature], where lag 0 is `Intervals.first_step`. Model inputs are
    [interval, lag, column], as they may include the observation mask. After an interval's end, all inputs are equal.
    A context column counts as measured whenever it changes, so a static feature is measured at step 0.
    """

    def __init__(self, intervals: Intervals, baseline: Baseline) -> None:
        forward = intervals.forward
        context = forward.job.context_columns
        rows, series = intervals.series.unique(return_inverse=True)
        x = forward.batch.values[rows]
        is_updated = forward.batch.measured[rows]
        is_updated[..., context] = x[..., context].diff(dim=1, prepend=x[:, :1, context] + torch.inf) != 0
        self.baseline = baseline.to(x)
        self.reads_mask = forward.cached_pass.inputs.shape[2] > x.shape[2]
        self.is_context = torch.isin(torch.arange(x.shape[2]), torch.tensor(context, dtype=torch.long)).to(x.device)
        self.fill_limit = torch.tensor(forward.statistics.fill_limit, device=x.device)
        self.fill_limit[context] = x.shape[1]

        steps = intervals.first_step[:, None] + torch.arange(int(intervals.step_counts.max()))
        index = series[:, None], steps.minimum(intervals.end[:, None])
        start = intervals.start.to(x.device)[:, None, None]
        self.is_inside = (steps <= intervals.end[:, None]).to(x.device)[..., None]
        self.steps = index[1].to(x.device)[..., None]
        self.starts_at_baseline = start < 0
        self.values = x[index]
        self.measured = forward.batch.measured[rows][index]
        self.source_steps = find_source_steps(x, is_updated, self.fill_limit)[index]
        """The step of the measurement that each value is, or is a copy of; otherwise -1."""
        self.mask_steps = self.source_steps.where(self.is_context, self.steps)
        """The step to which a change of the mask is attributed: the same step, or a context column's source step."""
        self.start_values = self.baseline.values.where(
            self.starts_at_baseline, forward_fill(x, is_updated)[series, intervals.start, None]
        )
        """[interval, 1, feature]: the values that are held."""
        self.held_values = self.start_values.where(self.is_inside & (self.source_steps > start), self.values)
        last_updates = find_last_measured(is_updated)[series, intervals.first_step - 1, None]
        self.previous_measurement_steps = last_updates.where(self.steps[:, :1] > 0, -1)
        """[interval, 1, feature]: the step of the last measurement before lag 0, or -1."""
        self.observed_inputs = self._build_inputs(self.values, self.measured)
        self.held_inputs = self._build_inputs(self.held_values, self.measured)

    def _build_inputs(self, values: Tensor, mask: Tensor) -> Tensor:
        return append_mask(values, mask) if self.reads_mask else values

    def iterate_baseline_inputs(self, use_rate_mask: bool) -> Iterator[Tensor]:
        """Yield model inputs with the held values and a baseline observation mask.

        With `use_rate_mask` there is one, whose mask holds the measurement rates. Otherwise there is one for each
        reference mask, with its gaps imputed again for that mask. The mask of a context column is replaced only in an
        interval that starts at the baseline.
        """
        is_replaced = self.is_inside & (self.starts_at_baseline | ~self.is_context)
        values = self.start_values.where(self.starts_at_baseline & self.is_inside, self.held_values)
        if use_rate_mask:
            yield self._build_inputs(values, self.baseline.rate.where(is_replaced, self.measured))
            return
        is_imputed = self.is_inside & ~self.is_context & ~self.baseline.fill_values.isnan()
        for reference_mask, length in zip(self.baseline.masks, self.baseline.mask_lengths, strict=True):
            mask = reference_mask[self.steps[..., 0] % length]
            last_lags = find_last_measured(mask)
            last_steps = (last_lags + self.steps[:, :1]).where(last_lags >= 0, self.previous_measurement_steps)
            is_filled = (last_steps >= 0) & (self.steps - last_steps <= self.fill_limit)
            imputed = self.start_values.where(is_filled, self.baseline.fill_values)
            yield self._build_inputs(imputed.where(is_imputed, values), mask.where(is_replaced, self.measured))

    def convert_to_lags(self, steps: Tensor) -> Tensor:
        """Return [interval, lag, feature] `steps` as lags, shaped [interval, lag, column]. Earlier steps get lag 0."""
        lags = (steps - self.steps[:, :1]).clamp(min=0).expand_as(self.values)
        return lags.repeat(1, 1, 2) if self.reads_mask else lags

    def sum_by_step(self, attributions: Tensor, steps: Tensor, step_count: int) -> Tensor:
        """Sum [interval, lag, column, target] `attributions` at `steps`, into [interval, time, feature, target]."""
        by_feature = attributions.unflatten(2, (-1, self.values.shape[2])).sum(2)
        sums = by_feature.new_zeros(len(by_feature), step_count, *by_feature.shape[2:])
        return sums.scatter_add_(1, steps.clamp(min=0)[..., None].expand_as(by_feature), by_feature)
