"""The executor of a model that implements the `Stateful` protocol."""

from typing import Any

import torch
from torch import Tensor

from fitlight.attribution.backends.protocol import Backend
from fitlight.attribution.engine.forward_pass import PassFactory
from fitlight.attribution.engine.scheduler import ModelSize, Scheduler
from fitlight.attribution.executors.base import SHORT_PROBE_STEPS, Executor
from fitlight.attribution.executors.prefix import PrefixExecutor
from fitlight.attribution.executors.stateful_pass import StatefulPass
from fitlight.attribution.inference.caller import compute_max_difference
from fitlight.attribution.inference.inference_context import get_first_weight
from fitlight.attribution.inference.model_checks import check_pure_function
from fitlight.attribution.wrappers.stateful import Stateful
from fitlight.core.errors import FitlightError
from fitlight.core.series import Series


class Float32Steps:
    """A `Stateful` model whose inputs are rounded to float32."""

    def __init__(self, model: Stateful) -> None:
        self.model = model

    def initial_state(self, count: int) -> Any:
        return self.model.initial_state(count)

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        return self.model.step(x.float(), state)


class StatefulExecutor(Executor):
    """The executor that calls the model's `step` once for each counterfactual."""

    path = "linear time: one of its own steps for each counterfactual"

    def inspect_model(self, batch: Series) -> None:
        x = self.probe
        has_forward = callable(self.model) and getattr(type(self.model), "forward", None) is not torch.nn.Module.forward
        reference = PrefixExecutor(self.model, batch, self.reads_mask, self.by_prefix) if has_forward else None
        scheduler = Scheduler(x.device, x.dtype, 0, ModelSize(1), memory_mb=1)

        def run_steps(inputs: Tensor) -> StatefulPass:
            return StatefulPass(self._stepper, inputs, batch.lengths[:0], scheduler, None)

        self._stepper: Stateful = self.model
        if get_first_weight(self.model) is None:  # Only a call shows its precision, and a monitor may get either.
            try:
                run_steps(x[:, :2].double())
            except Exception:
                self._stepper = Float32Steps(self.model)
        probe_pass = run_steps(x)
        self.size = probe_pass.size
        length = min(x.shape[1], SHORT_PROBE_STEPS)
        expected = probe_pass.outputs[:, :length]
        rows = torch.arange(len(x)).flip(0)
        start = length // 2
        repeated = probe_pass.run_from_step(rows, torch.full_like(rows, start), x[rows, start:length])
        check_pure_function(lambda inputs: run_steps(inputs).outputs, x, {length: expected})
        if compute_max_difference(repeated, expected[rows, start:]):
            raise FitlightError(
                "repeating `step` from a series' state returns a different output: keep all memory in the state"
            )
        if not reference:
            return
        if reference.has_time_axis and not self.by_prefix:
            steps = list(range(x.shape[1]))
            expected = reference.predict_all_steps(x.clone())
        else:
            steps = [length - 1 for length in self.select_prefix_lengths()]
            expected = torch.stack([reference.predict_last_step(x[:, : step + 1].clone()) for step in steps], 1)
        if difference := compute_max_difference(probe_pass.outputs[:, steps], expected):
            raise FitlightError(f"the model's `step` differs from its forward pass by up to {difference:.3g}")

    def create_pass_factory(self, columns: Tensor, scheduler: Scheduler, backend: Backend, live: bool) -> PassFactory:
        return lambda batch, state: StatefulPass(self._stepper, self.build_inputs(batch), columns, scheduler, state)
