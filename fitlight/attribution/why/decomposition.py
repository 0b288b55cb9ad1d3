"""Decomposing the change of a prediction into `value`, `measuring` and `rest`, and selecting its main causes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fitlight.attribution.why.counterfactuals import Counterfactuals
from fitlight.attribution.why.intervals import Intervals
from fitlight.attribution.why.solvers.protocol import AttributionSolver, PermutationSampling
from fitlight.core.baseline import REFERENCE_MASK_COUNT, Baseline
from fitlight.core.schema import MEASURING_FLAG, VALUE_FLAG

MAX_CAUSE_COUNT = 3
MIN_CAUSE_FRACTION = 0.1
"""The main causes are the largest attributions that have the sign of the change, and at least this fraction of it.

Half this fraction is enough for the largest, unless `rest` is larger.
"""
MAX_EXTENSION_STEPS = 6
MAX_REST_FRACTION = 0.3
MIN_CHANGE_FRACTION = 0.75


@dataclass(frozen=True)
class Decomposition:
    """The baseline and the solver with which one model's predictions are decomposed."""

    baseline: Baseline
    solver: AttributionSolver
    sampling: PermutationSampling
    players: Tensor
    """[column]: columns with the same number change together."""
    use_rate_mask: bool
    """Whether the baseline mask is each feature's measurement rate. Otherwise the reference masks are averaged over."""

    def compute_parts(self, intervals: Intervals, step_count: int | None) -> dict[str, Tensor]:
        """Return the arrays of `Parts` by name, shaped [interval, ..., target].

        `step_count` is the length of the time axis of `value` and `measuring`. With None, that axis is summed over.
        """
        return _map_groups(intervals, lambda group: self._decompose_group(group, step_count))

    def extend_interval_start(self, intervals: Intervals, min_starts: Tensor, directions: Tensor) -> Intervals:
        """Return the intervals with their starts moved back, by up to `MAX_EXTENSION_STEPS`, to include their causes.

        A prediction may rise some steps after its cause, or once its cause persists. Each interval gets the latest
        start at which `rest` is at most `MAX_REST_FRACTION` of the change, or within 0.1 of the smallest such fraction.
        Only starts whose change is at least `MIN_CHANGE_FRACTION` of the largest are considered.

        Args:
            intervals: The intervals, with one target each.
            min_starts: [interval]: the earliest start that is allowed.
            directions: [interval]: 1 for a rise, and -1 for a fall.
        """
        starts = (intervals.start[:, None] - torch.arange(MAX_EXTENSION_STEPS + 1)).maximum(min_starts[:, None])
        repeated = intervals.select_rows(torch.arange(len(starts)).repeat_interleave(starts.shape[1]))
        changes = (
            intervals.predict_observed(intervals.end) - repeated.predict_observed(starts.flatten()).view(starts.shape)
        ).cpu()
        directed_changes = directions[:, None] * changes
        is_large = directed_changes >= MIN_CHANGE_FRACTION * directed_changes.amax(1, keepdim=True)
        rest_fractions = torch.full_like(changes, torch.inf)
        for extension in range(starts.shape[1]):
            is_new = starts[:, extension] < starts[:, extension - 1] if extension else True
            is_pending = (rest_fractions.amin(1) > MAX_REST_FRACTION) & is_large[:, extension] & is_new
            if len(rows := is_pending.nonzero()[:, 0]):
                extended = replace(intervals.select_rows(rows), start=starts[rows, extension])
                rest = _map_groups(extended, self._compute_rest)["rest"]
                rest_fractions[rows, extension] = (rest[:, 0].cpu() / changes[rows, extension]).nan_to_num(0)
        is_acceptable = rest_fractions <= (rest_fractions.amin(1, keepdim=True) + 0.1).clamp(min=MAX_REST_FRACTION)
        return replace(intervals, start=starts.gather(1, is_acceptable.byte().argmax(1, keepdim=True))[:, 0])

    def _compute_rest(self, intervals: Intervals) -> dict[str, Tensor]:
        """Return only the array `rest`, which needs no solver, for intervals that fit in memory together."""
        baseline_inputs = Counterfactuals(intervals, self.baseline).iterate_baseline_inputs(self.use_rate_mask)
        return {"rest": intervals.predict_mean(baseline_inputs) - intervals.predict_observed(intervals.start)}

    def _decompose_group(self, intervals: Intervals, step_count: int | None) -> dict[str, Tensor]:
        """Return the result of `compute_parts` for intervals that fit in memory together."""
        counterfactuals = Counterfactuals(intervals, self.baseline)
        held_inputs = counterfactuals.held_inputs

        def attribute_change(before: Tensor, after: Tensor, steps: Tensor, sampling: PermutationSampling) -> Tensor:
            source_lags = counterfactuals.convert_to_lags(steps) if step_count else None
            attributions = self.solver.attribute_change(intervals, before, after, source_lags, sampling)
            return counterfactuals.sum_by_step(
                attributions, steps if step_count else torch.zeros_like(steps), step_count or 1
            )

        value = attribute_change(
            held_inputs, counterfactuals.observed_inputs, counterfactuals.source_steps, self.sampling
        )
        baseline_inputs = list(counterfactuals.iterate_baseline_inputs(self.use_rate_mask))
        mask_count = len(baseline_inputs)
        permutations = -(-self.sampling.permutations // mask_count)
        measuring = torch.zeros_like(value)
        for mask_index, inputs in enumerate(baseline_inputs):
            sampling = PermutationSampling(permutations, self.sampling.seed * REFERENCE_MASK_COUNT + mask_index)
            measuring += attribute_change(inputs, held_inputs, counterfactuals.mask_steps, sampling) / mask_count

        attributed = (value + measuring).sum((1, 2))
        after = intervals.predict_observed(intervals.end)
        before = after - attributed if intervals.start.max() < 0 else intervals.predict_observed(intervals.start)
        cause_flags = select_main_causes(value.sum(1), measuring.sum(1), after - before)
        without_causes = [
            intervals.predict_mean(self._remove_causes(counterfactuals, baseline_inputs, flags))[:, target]
            for target, flags in enumerate(cause_flags.unbind(2))
        ]
        return {
            "value": value if step_count else value[:, 0],
            "measuring": measuring if step_count else measuring[:, 0],
            "rest": after - before - attributed,
            "before": before,
            "after": after,
            "named": cause_flags,
            "held": torch.stack(without_causes, 1),
        }

    def _remove_causes(
        self, counterfactuals: Counterfactuals, baseline_inputs: list[Tensor], cause_flags: Tensor
    ) -> Iterator[Tensor]:
        """Yield model inputs without the causes in [interval, feature] `cause_flags`: one for each mask that is needed.

        A flagged feature has its values held, and with `MEASURING_FLAG` it also gets the baseline mask.
        """
        players = self.players.to(cause_flags.device)
        is_same_player = (players[: cause_flags.shape[1], None] == players).float()
        is_held = ((cause_flags > 0).float() @ is_same_player > 0)[:, None]
        has_baseline_mask = ((cause_flags >= MEASURING_FLAG).float() @ is_same_player > 0)[:, None]
        held_inputs = counterfactuals.held_inputs.where(is_held, counterfactuals.observed_inputs)
        for inputs in baseline_inputs if has_baseline_mask.any() else baseline_inputs[:1]:
            yield inputs.where(has_baseline_mask, held_inputs)


def _map_groups(intervals: Intervals, function: Callable[[Intervals], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Apply `function` to groups of intervals that fit in memory, and return its arrays in the order of `intervals`."""
    groups = intervals.forward.job.scheduler.split_intervals(
        intervals.step_counts, intervals.forward.cached_pass.inputs.shape[2], intervals.outputs.shape[1]
    )
    results = [function(intervals.select_rows(rows)) for rows in groups]
    order = torch.cat(groups).argsort()
    return {name: torch.cat([result[name] for result in results])[order] for name in results[0]}


def select_main_causes(value: Tensor, measuring: Tensor, change: Tensor) -> Tensor:
    """Return sums of `VALUE_FLAG` and `MEASURING_FLAG` that mark the main causes, shaped [interval, feature, target].

    Args:
        value: [interval, feature, target]: the attributions to values.
        measuring: The attributions to the observation mask, shaped like `value`.
        change: [interval, target]: the change of the prediction.
    """
    fractions = torch.cat([value, measuring], 1) / change[:, None].where(change[:, None] != 0, torch.inf)
    largest, indices = fractions.topk(min(MAX_CAUSE_COUNT, fractions.shape[1]), 1)
    is_cause = largest >= MIN_CAUSE_FRACTION
    is_cause[:, 0] |= largest[:, 0] >= (1 - fractions.sum(1)).clamp(min=MIN_CAUSE_FRACTION / 2)
    by_value, by_measuring = torch.zeros_like(fractions).scatter_(1, indices, is_cause.to(fractions)).chunk(2, 1)
    return VALUE_FLAG * by_value + MEASURING_FLAG * by_measuring
