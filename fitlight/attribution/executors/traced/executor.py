"""The executor of an unmodified module: a verified replay of its trace, with whole prefixes as the fallback."""

import logging
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from fitlight.attribution.backends.eager.backend import EAGER
from fitlight.attribution.backends.protocol import Backend
from fitlight.attribution.engine.cached_pass import CachedPass
from fitlight.attribution.engine.forward_pass import PassFactory
from fitlight.attribution.engine.scheduler import DEFAULT_MEMORY_MB, Scheduler
from fitlight.attribution.executors.base import ReadsMask
from fitlight.attribution.executors.prefix import PrefixExecutor, PrefixPass
from fitlight.attribution.executors.recurrent import RecurrentPass, UnpackedWeights, get_model_size
from fitlight.attribution.executors.traced.as_recurrent import convert_to_recurrent
from fitlight.attribution.executors.traced.graph import TracingError
from fitlight.attribution.executors.traced.length_check import LengthCheck
from fitlight.attribution.executors.traced.program import Program
from fitlight.attribution.executors.traced.traced_pass import TracedPass
from fitlight.attribution.executors.traced.tracer import Trace, trace_model
from fitlight.attribution.inference.caller import compute_max_difference
from fitlight.attribution.inference.dispatch import RNN_OPERATION_NAMES
from fitlight.core.errors import FitlightError
from fitlight.core.series import Series

log = logging.getLogger("fitlight")
MIN_TRACED_STEPS = 4
"""Shorter series are rerun as whole prefixes."""
MIN_CONCLUSIVE_STEPS = 48
"""The probe length from which a failed trace is final. On a shorter probe, the model's shifts may just be too long."""
MAX_OUTPUT_DIFFERENCE = 5e-5
"""The tolerance between a replay's outputs and the model's."""


class TracedExecutor(PrefixExecutor):
    """An executor that traces and verifies each chunk separately, as a model may run other code for longer series."""

    def __init__(self, model: Any, batch: Series, reads_mask: ReadsMask = False, by_prefix: bool = False) -> None:
        self._model_lock = RLock()
        """Serializes calls of the user's code, since a recurrent model's chunks run in several threads."""
        super().__init__(model, batch, reads_mask, by_prefix)
        x = self.probe
        self.is_traceable = self.is_recurrent = False
        self._has_warned = False
        self._length_check = LengthCheck()
        scheduler = Scheduler(x.device, x.dtype, x.shape[2], self.size, memory_mb=DEFAULT_MEMORY_MB)
        prefix_pass = self._create_prefix_pass(x, torch.arange(x.shape[2], device=x.device), scheduler)
        try:
            program = self._trace_program(x, scheduler, EAGER)
            traced_pass = TracedPass(program, prefix_pass, scheduler, lambda _: prefix_pass)
            verify_pass(traced_pass, prefix_pass, traced_pass.min_start_step)
        except TracingError as error:
            self.path = f"{self.path}, because {error}"
            self.is_conclusive &= x.shape[1] >= MIN_CONCLUSIVE_STEPS
            return
        self.is_traceable = True
        recurrent = convert_to_recurrent(program)
        self.is_recurrent = recurrent is not None
        self.size = program.size if recurrent is None else get_model_size(recurrent.rnn)
        labels_by_operation = dict.fromkeys(RNN_OPERATION_NAMES, "RNN") | {"convolution": "convolution"}
        labels = {labels_by_operation[node.name] for node in program.replays if node.name in labels_by_operation}
        labels |= {"attention"} if program.plan.key_value_width else set()
        self.path = f"linear time: its {' and '.join(sorted(labels)) or 'operations'} can go on from the recorded past"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model_lock=RLock())

    def call_model(self, x: Tensor) -> Tensor:
        with self._model_lock:
            return super().call_model(x)

    def _trace_model(self, x: Tensor, symbolic: bool = False) -> Trace:
        """Return the trace of the model's forward pass on [series, time, column] `x`, or raise `TracingError`."""
        try:
            with self._model_lock:
                # A single series is duplicated, because layouts cannot track an axis of size 1.
                return trace_model(self.call_model, x if len(x) > 1 else x.expand(2, -1, -1), symbolic)
        except FitlightError as error:
            raise TracingError(f"its run could not be recorded ({error.__cause__ or error})") from error

    def _trace_program(self, x: Tensor, scheduler: Scheduler, backend: Backend) -> Program:
        """Return the program that is valid for the prefixes of [series, time, column] `x`, or raise `TracingError`."""
        if x.shape[1] < MIN_TRACED_STEPS:
            raise TracingError("the series are very short")
        program = Program(self._trace_model(x).nodes, scheduler, backend)
        with self._model_lock:
            program.plan.min_start_step = self._length_check.find_min_start_step(program, self._trace_model)
        return program

    def _extend_to_length(self, probe_program: Program, x: Tensor, scheduler: Scheduler) -> bool:
        """Verify `probe_program` up to the length of `x`, and return whether it is valid for every prefix."""
        if self._length_check.get_verified_range(probe_program).step_count < x.shape[1]:
            self._trace_program(x[:2], scheduler, EAGER)
        verified = self._length_check.get_verified_range(probe_program)
        return verified.min_start_step == 0 and verified.step_count >= x.shape[1]

    def _create_prefix_pass(
        self, x: Tensor, columns: Tensor, scheduler: Scheduler, lengths: Tensor | None = None
    ) -> PrefixPass:
        """Return the pass that reruns whole prefixes of `x`. By default every series has the full length."""
        return PrefixPass(self, x, torch.full([len(x)], x.shape[1]) if lengths is None else lengths, columns, scheduler)

    def create_pass_factory(
        self, columns: Tensor, scheduler: Scheduler, backend: Backend = EAGER, live: bool = False
    ) -> PassFactory:
        if not self.is_traceable:
            return super().create_pass_factory(columns, scheduler, backend, live)
        # The probe is traced again, because the weights may have changed since construction.
        probe_program = self._trace_program(self.probe, scheduler, EAGER) if self.is_recurrent else None
        recurrent = probe_program and convert_to_recurrent(probe_program)
        weights = recurrent and UnpackedWeights(recurrent, columns, backend)

        def create_pass(x: Tensor, lengths: Tensor | None = None) -> CachedPass:
            prefix_pass = self._create_prefix_pass(x, columns, scheduler, lengths)
            try:
                if weights and probe_program and self._extend_to_length(probe_program, x, scheduler):
                    return verify_pass(RecurrentPass(weights, x, scheduler), prefix_pass, 0)
                traced_pass = TracedPass(
                    self._trace_program(x, scheduler, backend), prefix_pass, scheduler, create_pass
                )
                return verify_pass(traced_pass, prefix_pass, traced_pass.min_start_step)
            except TracingError as error:
                if x.shape[1] >= self.probe.shape[1] and not self._has_warned:
                    self._has_warned = True
                    log.warning(f"warning    Series of {x.shape[1]} steps are run as whole prefixes, as {error}.")
                return prefix_pass

        return lambda batch, _: create_pass(self.build_inputs(batch), batch.lengths)


@torch.no_grad()
def verify_pass(candidate: CachedPass, prefix_pass: PrefixPass, min_start_step: int) -> CachedPass:
    """Return `candidate` if its outputs match those of `prefix_pass`, and otherwise raise `TracingError`.

    They are compared on counterfactuals of the two longest series, at `min_start_step`, a middle step and the last.
    """
    x = prefix_pass.inputs
    series = prefix_pass.lengths.topk(min(2, len(x))).indices
    last_step = x.shape[1] - 1
    middle_step = (min_start_step + last_step) // 2
    replacements = x[series.flip(0)].flip(1)  # These values occur in the data, so embedding indices stay valid.
    for step, lag_count in {(min_start_step, 1), (middle_step, min(3, last_step - middle_step + 1)), (last_step, 1)}:
        steps = torch.full_like(series, step)
        values = replacements[:, None, step : step + lag_count].index_select(3, prefix_pass.columns)
        inputs = prefix_pass.replace_inputs(series, steps[:, None] + torch.arange(lag_count), values)[:, 0]
        expected = prefix_pass.evaluate_interval(series, steps, inputs, torch.full_like(series, lag_count))
        if lag_count == 1:
            actual = candidate.evaluate_step(series, steps, values[:, :, 0])[:, 0]
        else:
            actual = candidate.run_from_step(series, steps, inputs)[:, -1]
        if difference := compute_max_difference(actual, expected, MAX_OUTPUT_DIFFERENCE):
            raise TracingError(f"a shortcut missed its output at step {step + lag_count - 1} by {difference:.2g}")
    return candidate
