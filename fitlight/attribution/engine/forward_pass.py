"""A batch of series and a model's pass over it: the input of every attribution method and every evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

import torch
from torch import Tensor

from fitlight.attribution.engine.cached_pass import CachedPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost, Scheduler
from fitlight.attribution.likelihoods import Likelihood
from fitlight.core.errors import FitlightError
from fitlight.core.imputation import find_source_steps, get_previous_values
from fitlight.core.series import Series
from fitlight.core.statistics import FeatureStatistics
from fitlight.nn.forecasters import Forecaster

PassFactory = Callable[[Series, Any], CachedPass]
"""A function that runs a model over a batch, from a `CachedPass.get_state` result, or from the start given None."""


@dataclass(frozen=True)
class Job:
    """The configuration that all forward passes of one call share."""

    create_pass: PassFactory
    likelihood: Likelihood
    statistics: FeatureStatistics
    context_columns: list[int]
    """The columns that stay as observed, including the context columns of `statistics`."""
    scheduler: Scheduler
    every_class: bool = False
    """Whether a signed method explains every class, or only the predicted one."""


@dataclass(frozen=True)
class StreamingState:
    """The state from which a forward pass continues series by one step."""

    elapsed_steps: Tensor
    """[series], on the CPU: the number of earlier steps."""
    distribution: Tensor
    """[series, term, parameter]: the predictive distribution at the previous step."""
    generator_hidden: Tensor
    """[series, width]: the generator's hidden state for the new step."""
    model_state: Any
    """The result of `CachedPass.get_state`."""
    peak_shift: Tensor
    """[series]: the largest shift at any earlier step."""


class ForwardPass:
    """An immutable batch of series, with the model's cached pass and predictions.

    Here a feature is a dynamic one: a column that is not context to the generator or the background.

    Args:
        job: The model and its configuration.
        batch: The series, on the model's device.
        streaming_state: The state after earlier steps, if `batch` continues series by one step.
        scored_steps: A boolean [series, time] mask. The other steps stay as observed, and cost nothing.
    """

    def __init__(
        self, job: Job, batch: Series, streaming_state: StreamingState | None = None, scored_steps: Tensor | None = None
    ) -> None:
        dynamic_columns = job.statistics.dynamic
        self.job: Final = job
        self.batch: Final = batch
        self.streaming_state: Final = streaming_state
        self.likelihood: Final = job.likelihood
        self.statistics: Final = job.statistics
        self.cached_pass: Final = job.create_pass(batch, streaming_state and streaming_state.model_state)
        self.x: Final = batch.values[..., dynamic_columns]
        self.measured: Final = batch.measured[..., dynamic_columns]
        is_scored = self.measured.new_tensor([column not in job.context_columns for column in dynamic_columns])
        self.perturbable: Final = self.measured & (
            is_scored if scored_steps is None else is_scored & scored_steps[..., None]
        )
        """[series, time, feature], boolean: the values that a counterfactual may change, and that get a score."""
        steps = torch.arange(self.x.shape[1]).expand(self.x.shape[:2])
        self.elapsed_steps: Final = steps + (streaming_state.elapsed_steps[:, None] if streaming_state else 0)
        """[series, time], on the CPU: the steps since the start of each series, which select the random numbers."""

    @property
    def forecaster(self) -> Forecaster:
        """The generator's network, in double precision."""
        assert self.job.scheduler.forecaster is not None
        return self.job.scheduler.forecaster

    def encode_history(self) -> Tensor:
        """Return the generator's hidden state before each step, shaped [series, time, width]."""
        if self.streaming_state:
            return self.streaming_state.generator_hidden[:, None]
        return self.forecaster.encode(self.batch.values.double(), self.batch.measured)

    @cached_property
    def distribution(self) -> Tensor:
        """[series, time, term, parameter]: p_t, the predictive distribution."""
        self.likelihood.check_outputs(self.cached_pass.outputs[self.batch.valid])
        return self.likelihood.to_distribution(self.cached_pass.outputs.double())

    @cached_property
    def prediction(self) -> Tensor:
        """[series, time, output]: the mean of the predictive distribution."""
        return self.likelihood.compute_mean(self.distribution)

    @cached_property
    def previous_distribution(self) -> Tensor:
        """[series, time, term, parameter]: p_t−1, or p_t at the first step of a series."""
        first = self.streaming_state.distribution[:, None] if self.streaming_state else self.distribution[:, :1]
        return torch.cat([first, self.distribution[:, :-1]], 1)

    @cached_property
    def shift(self) -> Tensor:
        """[series, time]: KL(p_t ‖ p_t−1)."""
        return self.likelihood.compute_kl(self.distribution, self.previous_distribution).sum(-1)

    @cached_property
    def peak_shift(self) -> Tensor:
        """[series, time]: the running maximum of `shift`."""
        peak = self.shift.cummax(1).values
        return peak.maximum(self.streaming_state.peak_shift[:, None]) if self.streaming_state else peak

    @cached_property
    def perturbable_counts(self) -> Tensor:
        """[series, time], on the CPU: the number of perturbable features."""
        return self.perturbable.sum(-1).cpu()

    @cached_property
    def previous_values(self) -> Tensor:
        """[series, time, feature]: the last measurement before each step. The first step has its own value."""
        return get_previous_values(self.x, self.measured)

    @cached_property
    def source_steps(self) -> Tensor:
        """[series, time, feature]: the step of the measurement that each value is, or is imputed from, or -1."""
        fill_limits = torch.tensor(self.statistics.fill_limit)[self.statistics.dynamic]
        return find_source_steps(self.x, self.measured, fill_limits.to(self.x.device, non_blocking=True))

    def get_future_steps(self, steps: Tensor, lag_count: int) -> Tensor:
        """Return `steps` plus each lag below `lag_count`, clamped to the batch's last step, shaped [..., lag]."""
        return (steps[..., None] + torch.arange(lag_count)).clamp(max=self.x.shape[1] - 1)

    def get_lag_mask(self, lag_count: int) -> Tensor:
        """Return whether each step plus each lag lies within its series, shaped [series, time, lag]."""
        steps = torch.arange(self.x.shape[1])[:, None] + torch.arange(lag_count)
        return steps.to(self.x.device) < self.batch.lengths[:, None, None]

    def replace_values(self, entries: Indices, replacements: Tensor, mask: Tensor) -> Tensor:
        """Return the entries' [entry, draw, feature] values, with `replacements` where perturbable and in `mask`."""
        mask = self.statistics.expand_to_groups(mask & self.perturbable[entries.rows][:, None])
        return replacements.where(mask, self.x[entries.rows][:, None])

    def predict_step(self, entries: Indices, values: Tensor) -> Tensor:
        """Return the [entry, draw, output] predictions for [entry, draw, feature] `values` at each entry's step."""
        return self.to_prediction(self.cached_pass.evaluate_step(entries.series, entries.steps, values))

    def predict_series(self, values: Tensor, step_mask: Tensor) -> Tensor:
        """Return the [series, time, output] predictions for whole series of `values`, valid within `step_mask`."""
        if not step_mask.any():
            return self.prediction
        outputs = self.cached_pass.run_series(
            self.cached_pass.inputs.index_copy(2, self.cached_pass.columns, values), step_mask
        )
        predictions = check_finite(self.to_prediction(outputs[step_mask].double()))
        return predictions.new_zeros(*step_mask.shape, predictions.shape[1]).index_put_((step_mask,), predictions)

    def to_distribution(self, outputs: Tensor) -> Tensor:
        """Convert the model's [..., output] `outputs` on counterfactuals to [..., term, parameter] distributions.

        If any output is out of range, the result is NaN, which `check_finite` rejects later. Raising here would
        synchronise a GPU.
        """
        return self.likelihood.to_distribution(
            outputs + torch.where(self.likelihood.is_in_range(outputs), 0, torch.nan)
        )

    def to_prediction(self, outputs: Tensor) -> Tensor:
        """Convert the model's `outputs` on counterfactuals to probabilities or predicted values."""
        return self.likelihood.compute_mean(self.to_distribution(outputs))

    def create_table(self, item_count: int, *shape: int) -> Tensor:
        """Return zeros shaped [series, time, item, *shape], for `fill_table`."""
        return self.prediction.new_zeros(*self.x.shape[:2], item_count, *shape)

    def fill_table(self, table: Tensor, mask: Tensor, function: Callable[[Indices], Tensor], cost: EntryCost) -> Tensor:
        """Fill the selected entries of `table` in place, and return it.

        Args:
            table: A tensor shaped [series, time, item, ...]. The entries outside `mask` keep their values.
            mask: The entries to compute, as [series, time, item] booleans.
            function: Returns the [entry, ...] results of a tile of entries. It may run in several threads at once.
            cost: The memory cost of one entry.
        """
        entries = Indices.from_mask(mask)
        if len(entries.steps):
            table.index_put_(entries.cells, self.map_entries(function, entries, cost).to(table.dtype))
        return table

    def map_entries(self, function: Callable[[Indices], Tensor], entries: Indices, cost: EntryCost) -> Tensor:
        """Apply `function` to `entries` tile by tile, and return the checked results, shaped [entry, ...]."""
        return check_finite(self.job.scheduler.map_tiles(function, entries, cost, self.prediction.shape[2]))


def check_finite(results: Tensor) -> Tensor:
    """Return `results`, or raise if they hold NaN, which marks an invalid model output."""
    if results.sum().isnan():
        raise FitlightError(
            "on a counterfactual, the model gives NaN or infinity, or an impossible probability or variance"
        )
    return results
