"""Counterfactual values: of a step, given a subset of its measurements, and of later steps, by generator rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fitlight.attribution.backends.protocol import Conditions, SamplingRequest
from fitlight.attribution.draws import Draws
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.nn.recurrent_forecasters import RecurrentForecaster


@dataclass(frozen=True)
class CounterfactualSampler:
    """Samples counterfactuals for `entries`, each of which is a step and a subset of its features."""

    forward: ForwardPass
    entries: Indices
    request: SamplingRequest

    @classmethod
    def from_subsets(
        cls, forward: ForwardPass, hidden: Tensor, entries: Indices, subsets: Tensor, max_size: int
    ) -> Self:
        """Return the sampler of boolean [entry, feature] `subsets` of at most `max_size` features.

        `hidden` holds the generator's hidden states, shaped [series, time, width].
        """
        steps, entry_rows = entries.find_unique_rows()
        is_member, members = subsets.max(1, keepdim=True) if max_size == 1 else subsets.byte().topk(max_size)
        needs_double = any(forward.statistics.levels) or forward.x.dtype == torch.float64
        request = SamplingRequest(
            forward.forecaster(hidden[steps.rows]),
            Conditions(entry_rows, members, is_member.bool(), subsets),
            forward.x[steps.rows],
            forward.perturbable[steps.rows],
            forward.elapsed_steps[steps.series, steps.steps],
            torch.float64 if needs_double else torch.float32,
            forward.forecaster.is_point,
        )
        return cls(forward, entries, request)

    def select_entries(self, indices: Tensor) -> Self:
        """Return the sampler of the entries at `indices`, which are on the CPU."""
        device_indices = indices.to(self.entries.device, non_blocking=True)
        conditions = Conditions(*(field[device_indices] for field in vars(self.request.conditions).values()))
        return type(self)(
            self.forward, self.entries.select_entries(indices), replace(self.request, conditions=conditions)
        )

    def sample_values(self, draws: Draws) -> tuple[Tensor, Tensor | None]:
        """Return values shaped [entry, draw, feature], and their [entry, draw] weights, or None if those are equal."""
        samples = self.forward.cached_pass.backend.draw_samples(self.request, draws)
        values = samples.materialize()
        if any(self.forward.statistics.levels):
            values = self.forward.statistics.quantise_values(values, self.request.is_fixed)
        return values.to(self.forward.x.dtype), samples.weights

    def sample_outputs(self, draws: Draws) -> tuple[Tensor, Tensor | None]:
        """Return the [entry, draw, output] outputs at each entry's step for `sample_values`, and the weights."""
        cached = self.forward.cached_pass
        if any(self.forward.statistics.levels):  # Only materialized values can be quantised.
            values, weights = self.sample_values(draws)
            return cached.evaluate_step(self.entries.series, self.entries.steps, values), weights
        samples = cached.backend.draw_samples(self.request, draws)
        return cached.evaluate_samples(self.entries.series, self.entries.steps, samples), samples.weights


def generate_rollout(
    forward: ForwardPass,
    hidden: Tensor,
    rows: tuple[Tensor, Tensor],
    first_values: Tensor | None,
    quantile_levels: Sequence[Tensor | None],
) -> Tensor:
    """Return the values of some steps and of the steps after them, shaped [row, lag, feature].

    Perturbable features are forecast, and the others are held. Each later step reuses the observation mask and the
    context of the first, so no later data is read.

    Args:
        forward: The forward pass that holds the steps.
        hidden: The generator's hidden states, shaped [series, time, width].
        rows: The series and the step of each row.
        first_values: The values of those steps, shaped [row, feature]. If None, they are forecast too.
        quantile_levels: For each forecast step, the levels for `Gaussians.transform_uniforms`, or None for the mean.
    """
    forecaster = forward.forecaster
    dtype = torch.float64
    # Single precision is twice as fast, and suffices if no threshold can amplify a rounding error.
    if (
        forward.cached_pass.backend.rollout_dtype == torch.float32
        and all(levels is None for levels in quantile_levels)
        and all(len(discrete_values) < 2 for discrete_values in forward.statistics.levels)
        and isinstance(forecaster, RecurrentForecaster)
    ):
        forecaster = forward.job.scheduler.float32_forecaster
        dtype = torch.float32
    hidden = hidden[rows].to(dtype)
    observed = forward.x[rows].to(dtype)
    measured = forward.measured[rows]
    is_fixed = ~forward.perturbable[rows]
    context = forward.batch.values[rows][:, forward.statistics.context].to(dtype)
    path = [] if first_values is None else [first_values.to(dtype)]
    for levels in quantile_levels:
        if path:
            hidden = forecaster.advance(hidden, path[-1], measured, context)
        values = forecaster.predict_mean(hidden) if levels is None else forecaster(hidden).transform_uniforms(levels)
        path.append(forward.statistics.quantise_values(observed.where(is_fixed, values), is_fixed))
    return torch.stack(path, 1)


def evaluate_paths(forward: ForwardPass, entries: Indices, input_steps: Tensor, paths: Tensor) -> Tensor:
    """Return the [entry, draw, lag, output] outputs for [entry, draw, lag, feature] `paths` from each entry's step on.

    The model's other input columns are those of `input_steps`, shaped [entry, lag] or [entry, 1].
    """
    inputs = forward.cached_pass.replace_inputs(entries.series, input_steps, paths.to(forward.x))
    return forward.cached_pass.run_rollout(entries.series, entries.steps, inputs)
