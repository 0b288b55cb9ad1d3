"""The base class of cached passes, which evaluate a model on inputs that differ from some step on."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fitlight.attribution.backends.eager.backend import EAGER
from fitlight.attribution.backends.protocol import Backend, Samples
from fitlight.attribution.engine.scheduler import ModelSize, Scheduler


class CachedPass:
    """A model's pass over a batch of series, which can be resumed from any step with counterfactual inputs.

    Each executor has a subclass. In all methods, `series` and `steps` are on the CPU and sorted by step, unless stated
    otherwise.

    Args:
        inputs: The model's inputs, including any observation mask, shaped [series, time, column].
        columns: The indices of the dynamic columns, which counterfactuals may change.
        scheduler: The scheduler that splits rows into model calls.
    """

    outputs: Tensor
    """[series, time, output]: the outputs for `inputs`."""
    is_stateless = False
    """Whether the model has no state, and reads the last `size.window` steps for each output."""
    backend: Backend = EAGER
    """The backend that draws the samples for `evaluate_samples`."""

    def __init__(self, inputs: Tensor, columns: Tensor, scheduler: Scheduler) -> None:
        self.inputs = inputs
        self.columns = columns
        self.scheduler = scheduler

    @property
    def size(self) -> ModelSize:
        return self.scheduler.model_size

    def run_from_step(self, series: Tensor, steps: Tensor, inputs: Tensor) -> Tensor:
        """Return the [row, lag, output] outputs for [row, lag, column] `inputs` that start at each row's step.

        The rows must lie within one slice of `split_rows`. The result is differentiable.
        """
        raise NotImplementedError

    def get_state(self) -> object:
        """Return the model's state after the last step, as built-in containers of [series, ...] tensors."""
        raise NotImplementedError

    def split_rows(self, steps: Tensor, lag_count: int = 1, copy_count: int = 1) -> Iterator[slice]:
        """Return the slice of rows for each model call, if a row runs for `lag_count` steps in `copy_count` copies."""
        return self.scheduler.split_rows(self.size, steps, lag_count, copy_count)

    def split_rollout_rows(self, series: Tensor, steps: Tensor, lag_count: int) -> Iterator[slice]:
        """Return the slice of rows for each model call of `run_rollout`."""
        return self.split_rows(steps, lag_count)

    def replace_inputs(self, series: Tensor, steps: Tensor, values: Tensor) -> Tensor:
        """Return [entry, draw, lag, column] inputs at [entry, lag] `steps`, with `values` in the dynamic columns."""
        observed = self.inputs[series[:, None], steps][:, None].expand(*values.shape[:3], -1)
        return observed.index_copy(3, self.columns, values)

    def run_rollout(self, series: Tensor, steps: Tensor, inputs: Tensor) -> Tensor:
        """Return [entry, draw, lag, output] `run_from_step` results for any number of [entry, draw] `inputs`."""
        series = series.repeat_interleave(inputs.shape[1])
        steps = steps.repeat_interleave(inputs.shape[1])
        flat_inputs = inputs.flatten(0, 1)
        outputs = [
            self.run_from_step(series[rows], steps[rows], flat_inputs[rows])
            for rows in self.split_rollout_rows(series, steps, flat_inputs.shape[1])
        ]
        return torch.cat(outputs).unflatten(0, inputs.shape[:2])

    def evaluate_step(self, series: Tensor, steps: Tensor, values: Tensor) -> Tensor:
        """Return the [entry, draw, output] outputs for [entry, draw, dynamic column] `values` at each entry's step."""
        return self.run_rollout(series, steps, self.replace_inputs(series, steps[:, None], values[:, :, None]))[:, :, 0]

    def evaluate_samples(self, series: Tensor, steps: Tensor, samples: Samples) -> Tensor:
        """Return `evaluate_step` of `samples`, which `self.backend` has drawn."""
        return self.evaluate_step(series, steps, samples.materialize().to(self.inputs.dtype))

    def evaluate_interval(self, series: Tensor, steps: Tensor, inputs: Tensor, spans: Tensor) -> Tensor:
        """Return the differentiable output at the end of each row's interval, shaped [row, output].

        Args:
            series: Each row's series. The rows may be in any order.
            steps: The first step of each row's interval.
            inputs: The inputs from that step on, shaped [row, lag, column].
            spans: The length of each row's interval, in steps.
        """

        def run_rows(rows: Tensor) -> Tensor:
            outputs = self.run_from_step(series[rows], steps[rows], inputs[rows, : int(spans[rows].max())])
            return outputs[torch.arange(len(rows)), spans[rows] - 1]

        return map_groups(steps, run_rows)

    def run_series(self, inputs: Tensor, step_mask: Tensor) -> Tensor:
        """Return the [series, time, output] outputs for whole series of `inputs`, valid only within `step_mask`."""
        series = torch.arange(len(inputs))
        return self.run_rollout(series, torch.zeros_like(series), inputs[:, None])[:, 0]


def map_groups(keys: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Call `function` on the row indices of each unique key, and return the [row, ...] results in row order."""
    keys, order = keys.sort(stable=True)
    groups = order.split(keys.unique_consecutive(return_counts=True)[1].tolist())
    return torch.cat([function(rows) for rows in groups])[order.argsort()]
