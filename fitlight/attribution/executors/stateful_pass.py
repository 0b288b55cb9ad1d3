"""The cached pass of a model that implements the `Stateful` protocol."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from fitlight.attribution.engine.cached_pass import CachedPass
from fitlight.attribution.engine.scheduler import ModelSize, Scheduler
from fitlight.attribution.inference.caller import ModelFunction, get_last_output
from fitlight.attribution.wrappers.stateful import Stateful
from fitlight.core.errors import FitlightError

ASSUMED_ACTIVATION_ELEMENTS = 4096
"""The number of activations that `step` is assumed to hold for each series, excluding copies of the state."""


@dataclass(frozen=True)
class BufferedModel:
    """A function of a prefix as a `Stateful` model, whose state is a buffer of the last `window` input steps."""

    predict_last_step: ModelFunction
    window: int

    def initial_state(self, count: int) -> list[Tensor]:
        return []

    def step(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        prefix = torch.cat([*state, x[:, None]], 1)[:, -self.window :]
        return self.predict_last_step(prefix.clone()), [prefix]


class StatefulPass(CachedPass):
    """A pass that caches the state before each step, so that a counterfactual takes one call of `step`."""

    def __init__(self, model: Stateful, inputs: Tensor, columns: Tensor, scheduler: Scheduler, state: Any) -> None:
        super().__init__(inputs, columns, scheduler)
        self.model = model
        self.states = [model.initial_state(len(inputs)) if state is None else state]
        outputs = []
        for step_inputs in inputs.unbind(1):
            output, state = self._call_step(step_inputs, self._copy_state(self.states[-1], torch.arange(len(inputs))))
            outputs.append(output)
            self.states.append(state)
        self.outputs = torch.stack(outputs, 1)

    @cached_property
    def size(self) -> ModelSize:
        element_counts: list[int] = []
        apply_to_collection(self.get_state(), Tensor, lambda tensor: element_counts.append(tensor[0].numel()))
        return ModelSize(ASSUMED_ACTIVATION_ELEMENTS + 3 * sum(element_counts), cached_elements=sum(element_counts))

    def _copy_state(self, state: Any, rows: Tensor) -> Any:
        """Return a copy of `rows` of `state`, which the model may modify in place."""

        def copy_rows(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != self.inputs.shape[:1]:
                raise FitlightError(
                    f"each tensor of the model's state must have the series on its first axis, "
                    f"but for {len(self.inputs)} series one has shape {list(tensor.shape)}"
                )
            return tensor.index_select(0, rows.to(tensor.device))

        return apply_to_collection(state, Tensor, copy_rows)

    def _call_step(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Return the [row, output] outputs and the next state, for one step's [row, column] inputs."""
        result = self.model.step(inputs.clone(), state)
        if not isinstance(result, tuple) or len(result) != 2:
            raise FitlightError(f"the model's `step` must return the pair (output, state), got {type(result).__name__}")
        return get_last_output(result[0], len(inputs)), result[1]

    def get_state(self) -> Any:
        return self.states[-1]

    def run_from_step(self, series: Tensor, steps: Tensor, inputs: Tensor) -> Tensor:
        state = self._copy_state(self.states[int(steps[0])], series)
        outputs = []
        for step_inputs in inputs.unbind(1):
            output, state = self._call_step(step_inputs, state)
            outputs.append(output)
        return torch.stack(outputs, 1)
