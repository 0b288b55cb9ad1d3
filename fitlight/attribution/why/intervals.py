"""The prediction at the end of an interval, as a function of the inputs within it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass, check_finite

InputBuilder = Callable[[slice], Tensor]
"""Builds the [row, lag, column] inputs of a slice of the requested rows. All of them might not fit in memory."""


@dataclass(frozen=True)
class Intervals:
    """Ranges of steps in the series of a forward pass. All inputs before an interval are held as observed.

    `series`, `start` and `end` are [interval], on the CPU. So are the `rows` that index the intervals.
    """

    forward: ForwardPass
    series: Tensor
    start: Tensor
    """The last step that is held as observed, or -1 to start at the baseline."""
    end: Tensor
    outputs: Tensor
    """[interval, target], on the device: the indices of the outputs that are explained."""

    @classmethod
    def for_all_outputs(cls, forward: ForwardPass, start: Tensor, end: Tensor) -> Self:
        """Return one interval for each series of `forward`, after validating the model's outputs at one step."""
        zero = torch.zeros(1, dtype=torch.long)
        outputs = forward.cached_pass.evaluate_interval(zero, zero, forward.cached_pass.inputs[:1, :1], zero + 1)
        forward.likelihood.check_outputs(outputs)
        targets = torch.arange(forward.to_prediction(outputs).shape[1], device=forward.x.device)
        return cls(forward, torch.arange(len(start)), start, end, targets.expand(len(start), -1))

    @property
    def first_step(self) -> Tensor:
        """[interval]: the first step that can affect the prediction. A window model reads no earlier one."""
        cached = self.forward.cached_pass
        return torch.maximum(self.start, self.end - cached.size.window) + 1 if cached.is_stateless else self.start + 1

    @property
    def step_counts(self) -> Tensor:
        """[interval]: the number of steps from `first_step` through `end`."""
        return self.end + 1 - self.first_step

    def select_rows(self, rows: Tensor) -> Self:
        """Return the intervals with the indices `rows`."""
        return type(self)(self.forward, self.series[rows], self.start[rows], self.end[rows], self.outputs[rows])

    def predict_rows(self, rows: Tensor, build_inputs: InputBuilder) -> Tensor:
        """Return the predictions at the ends of the intervals `rows`, shaped [row, target], in double precision."""
        with torch.no_grad():
            distributions = [
                self._compute_distribution(rows[block], build_inputs(block))
                for block in self._split_rows(len(rows), needs_gradients=False)
            ]
        predictions = self.forward.likelihood.compute_mean(torch.cat(distributions))
        return check_finite(predictions.gather(1, self.outputs[rows]))

    def predict_all(self, inputs: Tensor) -> Tensor:
        """Return the predictions for [interval, lag, column] `inputs`, shaped [interval, target]."""
        return self.predict_rows(torch.arange(len(inputs)), inputs.__getitem__)

    def predict_mean(self, alternatives: Iterable[Tensor]) -> Tensor:
        """Return the mean of `predict_all` over several inputs."""
        return torch.stack([self.predict_all(inputs) for inputs in alternatives]).mean(0)

    def predict_observed(self, steps: Tensor) -> Tensor:
        """Return the predictions for the observed inputs at [interval] `steps`, shaped [interval, target]."""
        if (
            self.forward.cached_pass.is_stateless
        ):  # `forward.prediction` is not computed yet, and would cover every prefix.
            last_steps = replace(self, start=steps - 1, end=steps)
            return last_steps.predict_all(self.forward.cached_pass.inputs[self.series, steps, None])
        return self.forward.prediction[self.series, steps].gather(1, self.outputs)

    def compute_gradients(self, rows: Tensor, build_inputs: InputBuilder, target: int) -> tuple[Tensor, Tensor]:
        """Return one target on the likelihood's link scale, [row], and its gradient, [row, lag, column]."""
        values = []
        gradients: list[Tensor] = []
        for block in self._split_rows(len(rows), needs_gradients=True):
            with torch.enable_grad():
                x = build_inputs(block).detach().requires_grad_()
                logits = self.forward.likelihood.apply_link(self._compute_distribution(rows[block], x))
                target_logits = logits.gather(1, self.outputs[rows[block], target, None])[:, 0]
                gradients += torch.autograd.grad(target_logits.sum(), x, materialize_grads=True)
            values.append(target_logits.detach())
        return check_finite(torch.cat(values)), torch.cat(gradients)

    def _split_rows(self, row_count: int, needs_gradients: bool) -> list[slice]:
        """Return the blocks of rows that fit in the memory budget of one model call."""
        block_size = self.forward.job.scheduler.get_max_interval_rows(
            int(self.step_counts.max()),
            int(self.end.max()) + 1,
            self.forward.cached_pass.inputs.shape[2],
            needs_gradients,
        )
        return [slice(offset, offset + block_size) for offset in range(0, row_count, block_size)]

    def _compute_distribution(self, rows: Tensor, inputs: Tensor) -> Tensor:
        """Return the parameters of the predictive distribution at the ends of the intervals `rows`."""
        outputs = self.forward.cached_pass.evaluate_interval(
            self.series[rows], self.first_step[rows], inputs, self.step_counts[rows]
        )
        return self.forward.to_distribution(outputs.double())
