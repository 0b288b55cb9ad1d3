"""The cached pass that replays a `Program`."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from fitlight.attribution.engine.cached_pass import CachedPass, map_groups
from fitlight.attribution.engine.indices import compute_row_keys
from fitlight.attribution.engine.scheduler import Scheduler
from fitlight.attribution.executors.prefix import PrefixPass
from fitlight.attribution.executors.traced.layout import narrow_clamped
from fitlight.attribution.executors.traced.program import Program


class TracedPass(CachedPass):
    """A pass that replays together the rows that start at the same step.

    Args:
        program: The trace of `prefix_pass.inputs`.
        prefix_pass: The fallback for rows that start before `program.plan.min_start_step`.
        scheduler: Divides the rows into calls.
        create_pass: Creates the pass of other inputs. A forecast runs past the last recorded step, so it needs a trace
            of the inputs extended in time.
    """

    def __init__(
        self,
        program: Program,
        prefix_pass: PrefixPass,
        scheduler: Scheduler,
        create_pass: Callable[[Tensor], CachedPass],
    ) -> None:
        super().__init__(prefix_pass.inputs, prefix_pass.columns, scheduler)
        self.program = program
        self.prefix_pass = prefix_pass
        self.min_start_step = program.plan.min_start_step
        # The closure must not capture `self`: a reference cycle would delay freeing the recorded tensors.
        self._get_extended_pass = cache(lambda length: create_pass(narrow_clamped(prefix_pass.inputs, 1, 0, length)))

    @cached_property
    def outputs(self) -> Tensor:  # type: ignore[override]
        if not self.program.has_output_per_step:
            return self.run_series(self.inputs, torch.ones(self.inputs.shape[:2], dtype=torch.bool))
        outputs = self.program.output.value[: len(self.inputs)].reshape(*self.inputs.shape[:2], -1)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if not self.min_start_step:
            return outputs
        early_inputs = self.inputs[:, : self.min_start_step]
        early_outputs = self.prefix_pass.run_series(early_inputs, torch.ones(early_inputs.shape[:2], dtype=torch.bool))
        return torch.cat([early_outputs, outputs[:, self.min_start_step :]], 1)

    def run_from_step(self, series: Tensor, steps: Tensor, inputs: Tensor) -> Tensor:
        step = int(steps[0])
        if step + inputs.shape[1] > self.inputs.shape[1]:
            extended_pass = self._get_extended_pass(self.inputs.shape[1] + inputs.shape[1] - 1)
            return extended_pass.run_from_step(series, steps, inputs)
        if step >= self.min_start_step:
            copy_count = _compute_group_size(series)
            return self.program.compute_outputs(series[::copy_count], copy_count, inputs, start_step=step)
        early_count = self.min_start_step - step
        early_inputs = inputs[:, :early_count]
        if self.program.has_output_per_step and inputs.shape[1] > early_count:
            all_outputs = self.prefix_pass.executor.predict_all_steps(
                torch.cat([self.inputs[series, :step], inputs], 1)
            )
            early_outputs = self.prefix_pass.run_from_step(series, steps, early_inputs)
            return torch.cat([early_outputs, all_outputs[:, self.min_start_step :]], 1)
        # The lags from `min_start_step` on can be replayed if the earlier ones equal the recorded inputs, and no
        # gradient is needed.
        if early_inputs.requires_grad or not early_inputs.equal(
            self.inputs[series, step : step + early_inputs.shape[1]]
        ):
            return self.prefix_pass.run_from_step(series, steps, inputs)
        outputs = [self.prefix_pass.run_from_step(series, steps, early_inputs)]
        if inputs.shape[1] > early_count:
            outputs.append(self.run_from_step(series, steps + early_count, inputs[:, early_count:]))
        return torch.cat(outputs, 1)

    def split_rollout_rows(self, series: Tensor, steps: Tensor, lag_count: int) -> Iterator[slice]:
        """Yield the rows of each call, ending at a series boundary if possible, so that its copies form a group."""
        boundaries = [0, *compute_row_keys(series, steps).unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]
        start = 0
        for rows in self.split_rows(steps, lag_count):
            boundary = boundaries[bisect_right(boundaries, rows.stop) - 1]
            stop = boundary if boundary > rows.start else rows.stop
            yield slice(start, stop)
            start = stop

    def evaluate_step(self, series: Tensor, steps: Tensor, values: Tensor) -> Tensor:
        """Return [entry, draw, output], replaying entries of different steps together if the program allows it."""
        if self.program.plan.needs_common_start:
            return super().evaluate_step(series, steps, values)
        early_count = int((steps < self.min_start_step).sum())
        early = slice(early_count)
        outputs = [super().evaluate_step(series[early], steps[early], values[early])] if early_count else []
        draw_count = values.shape[1]
        block_size = max(1, self.scheduler.get_max_cell_rows(self.size.activation_elements // 4) // draw_count)
        for start in range(early_count, len(series), block_size):
            block_series = series[start : start + block_size]
            block_steps = steps[start : start + block_size]
            inputs = self.replace_inputs(
                block_series, block_steps[:, None], values[start : start + block_size, :, None]
            )
            group_size = _compute_group_size(compute_row_keys(block_series, block_steps))
            block_outputs = self.program.compute_outputs(
                block_series[::group_size],
                group_size * draw_count,
                inputs.flatten(0, 1),
                group_steps=block_steps[::group_size],
            )
            outputs.append(block_outputs.view(len(block_series), draw_count, -1))
        return torch.cat(outputs)

    def evaluate_interval(self, series: Tensor, steps: Tensor, inputs: Tensor, spans: Tensor) -> Tensor:
        def evaluate_rows(rows: Tensor) -> Tensor:
            is_early = steps[rows[0]] < self.min_start_step
            evaluate = self.prefix_pass.evaluate_interval if is_early else super(TracedPass, self).evaluate_interval
            return evaluate(series[rows], steps[rows], inputs[rows], spans[rows])

        return map_groups(steps < self.min_start_step, evaluate_rows)


def _compute_group_size(keys: Tensor) -> int:
    """Return the greatest common divisor of the run lengths of `keys`: each group of that size has a single key."""
    return int(np.gcd.reduce(keys.unique_consecutive(return_counts=True)[1].numpy()))
