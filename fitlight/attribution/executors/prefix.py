"""The executor of any function of a prefix. Each counterfactual reruns its whole prefix, in quadratic time overall."""

import time
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fitlight.attribution.backends.protocol import Backend
from fitlight.attribution.engine.cached_pass import CachedPass, map_groups
from fitlight.attribution.engine.forward_pass import PassFactory
from fitlight.attribution.engine.scheduler import ModelSize, Scheduler
from fitlight.attribution.executors.base import SHORT_PROBE_STEPS, Executor
from fitlight.attribution.executors.stateful_pass import BufferedModel, StatefulPass
from fitlight.attribution.inference.caller import ModelCaller, compute_max_difference, get_last_output
from fitlight.attribution.inference.model_checks import check_pure_function
from fitlight.core.errors import FitlightError
from fitlight.core.series import Series

ASSUMED_ACTIVATION_ELEMENTS = 1024
"""The number of activations that an opaque model is assumed to hold for each step of a prefix."""
TIMING_BATCH_STEPS = 40_000
"""The total number of steps in a batch of prefixes that is timed."""
MIN_TIMED_JOB_STEPS = 5_000_000
"""The minimum total number of steps of a job that is timed. Below it, no model is slow enough to warn about."""


class PrefixExecutor(Executor):
    """The executor that calls an opaque model on each prefix."""

    path = "quadratic time: each counterfactual reruns its whole prefix"
    window = 2**31
    """The maximum number of trailing steps of a prefix that the model receives."""

    def inspect_model(self, batch: Series) -> None:
        self.size = self.prefix_size = ModelSize(self.probe.shape[2] + ASSUMED_ACTIVATION_ELEMENTS, window=self.window)
        self._caller = ModelCaller(self.model)
        # Three prefix lengths distinguish a time axis from an output axis that has the same size by coincidence.
        x = self.probe if self.probe.shape[1] > 2 else self.probe[:, [0, -1, -1]]
        lengths = dict.fromkeys([x.shape[1], x.shape[1] - 1, min(x.shape[1] // 2, SHORT_PROBE_STEPS), 1])
        raw_outputs = {length: self.call_model(x[:, :length].clone()).clone() for length in lengths}
        self.has_time_axis = all(raw_outputs[length].shape[1:2] == (length,) for length in lengths if length > 1)
        self._check_consistency(x, raw_outputs)

    def call_model(self, x: Tensor) -> Tensor:
        """Return the model's raw output for [series, time, column] inputs."""
        return self._caller(*x.chunk(2, -1)) if self.reads_mask == "argument" else self._caller(x)

    def predict_last_step(self, prefix: Tensor) -> Tensor:
        """Return the outputs at the last step of `prefix`, shaped [series, output]."""
        return self._select_last_step(self.call_model(prefix), *prefix.shape[:2])

    def predict_all_steps(self, prefix: Tensor) -> Tensor:
        """Return the outputs at every step, shaped [series, time, output]. The raw output must have a time axis."""
        return get_last_output(self.call_model(prefix), len(prefix)).view(*prefix.shape[:2], -1)

    def _select_last_step(self, raw_output: Tensor, series_count: int, step_count: int) -> Tensor:
        """Return the last step of `raw_output`, shaped [series, output]. A time axis of size 1 may be squeezed away."""
        return get_last_output(raw_output, series_count, self.has_time_axis and step_count > 1)

    def compute_last_outputs(self, batch: Series) -> Tensor:
        return self.predict_last_step(self.build_inputs(batch).clone())

    def estimate_prefix_seconds(self, batch: Series, evaluation_count: int) -> float:
        mean_length = int(batch.lengths.square().sum() / batch.lengths.sum())  # Each series is weighted by its length.
        if (
            self.size != self.prefix_size
            or evaluation_count * mean_length < MIN_TIMED_JOB_STEPS
            or mean_length > self.window
        ):
            return 0.0
        longest_series = self.build_inputs(batch)[batch.lengths.argmax()]
        mean_seconds = 0.0
        for fraction in (0.21, 0.79):  # Two-point Gauss-Legendre quadrature is exact for a cubic.
            prefix = longest_series[: int(fraction * mean_length) + 1]
            prefixes = prefix.repeat(TIMING_BATCH_STEPS // len(prefix) + 1, 1, 1)
            start_time = time.perf_counter()
            self.predict_last_step(prefixes).cpu()
            mean_seconds += (time.perf_counter() - start_time) / len(prefixes) / 2
        return evaluation_count * mean_seconds

    def _check_consistency(self, x: Tensor, raw_outputs: dict[int, Tensor]) -> None:
        """Raise `FitlightError` unless the model is deterministic, independent across series, and causal.

        Args:
            x: The [series, time, column] inputs.
            raw_outputs: The model's raw outputs for prefixes of `x`, by prefix length.
        """

        def split_steps(raw_output: Tensor, prefix: Tensor) -> Tensor:
            """Return all outputs for `prefix`, shaped [series, step, output]. Without a time axis there is one step."""
            step_count = prefix.shape[1] if self.has_time_axis else 1
            return get_last_output(raw_output, len(prefix)).view(len(prefix), step_count, -1)

        expected = {length: split_steps(raw, x[:, :length]) for length, raw in raw_outputs.items()}
        check_pure_function(
            lambda prefix: split_steps(self.call_model(prefix), prefix),
            x,
            {length: outputs for length, outputs in expected.items() if length != x.shape[1] - 1},
        )
        full_outputs = expected.pop(x.shape[1])
        # `Likelihood.check_outputs` reports non-finite outputs, which attention spreads to earlier steps.
        if self.has_time_axis and not self.by_prefix and full_outputs.isfinite().all():
            for length, outputs in expected.items():
                if difference := compute_max_difference(outputs, full_outputs[:, :length]):
                    raise FitlightError(
                        f"the model looks ahead: its outputs up to step {length - 1} change by {difference:.3g} when "
                        "later steps are removed. To explain its last output on each prefix instead, set by_prefix"
                    )

    def create_pass_factory(self, columns: Tensor, scheduler: Scheduler, backend: Backend, live: bool) -> PassFactory:
        if live:
            model = BufferedModel(self.predict_last_step, self.window)
            return lambda batch, state: StatefulPass(model, self.build_inputs(batch), columns, scheduler, state)
        return lambda batch, _: PrefixPass(self, self.build_inputs(batch), batch.lengths, columns, scheduler)


class PrefixPass(CachedPass):
    """A pass without a state, which batches the prefixes of equal length into one model call."""

    is_stateless = True

    def __init__(
        self, executor: PrefixExecutor, inputs: Tensor, lengths: Tensor, columns: Tensor, scheduler: Scheduler
    ) -> None:
        super().__init__(inputs, columns, replace(scheduler, model_size=executor.prefix_size))
        self.executor = executor
        self.lengths = lengths.cpu()

    @cached_property
    def outputs(self) -> Tensor:  # type: ignore[override]
        return self.run_series(self.inputs, torch.arange(self.inputs.shape[1]) < self.lengths[:, None])

    def run_series(self, inputs: Tensor, step_mask: Tensor) -> Tensor:
        steps, series = step_mask.T.nonzero().cpu().T
        window = self.size.window
        call_outputs = []
        for rows in self.split_rows(steps.clamp(max=window - 1)):  # Full windows share a call, whatever their step.
            if (end := int(steps[rows.start]) + 1) < window:
                prefixes = inputs[series[rows], :end]
            else:
                prefixes = inputs[series[rows, None], steps[rows, None] + torch.arange(1 - window, 1)]
            call_outputs.append(self.executor.predict_last_step(prefixes).to(inputs.device))
        if len(output_counts := {output.shape[1] for output in call_outputs}) > 1:
            raise FitlightError(
                "the model's number of outputs changes with the length of the prefix: "
                f"got {min(output_counts)} to {max(output_counts)}"
            )
        outputs = call_outputs[0].new_zeros(*inputs.shape[:2], call_outputs[0].shape[1])
        outputs[series, steps] = torch.cat(call_outputs)
        return outputs

    def evaluate_interval(self, series: Tensor, steps: Tensor, inputs: Tensor, spans: Tensor) -> Tensor:
        ends = steps + spans
        lengths = ends.clamp(max=self.size.window)

        def predict_rows(rows: Tensor) -> Tensor:
            """Return the [row, output] outputs of `rows`, whose prefixes have equal length."""
            prefix_steps = ends[rows, None] + torch.arange(-int(lengths[rows[0]]), 0)
            lags = prefix_steps - steps[rows, None]
            prefix = inputs[rows[:, None], lags.clamp(min=0)]
            if lags.min() < 0:  # Steps before the interval keep their observed inputs.
                prefix = prefix.where(
                    (lags >= 0).to(inputs.device)[..., None], self.inputs[series[rows, None], prefix_steps]
                )
            return self.executor.predict_last_step(prefix).to(inputs.device)

        return map_groups(lengths, predict_rows)

    def run_from_step(self, series: Tensor, steps: Tensor, inputs: Tensor) -> Tensor:
        step = int(steps[0])
        if inputs.shape[1] == 1:  # Overwriting the last step copies the history once, where `cat` would copy it twice.
            prefix = self.inputs[:, max(0, step + 1 - self.size.window) : step + 1]
            prefix = prefix.index_select(0, series.to(inputs.device, non_blocking=True))
            prefix[:, -1:] = inputs
            return self.executor.predict_last_step(prefix).to(inputs.device)[:, None]
        outputs = []
        for end in range(1, inputs.shape[1] + 1):
            history = self.inputs[series, max(0, step + end - self.size.window) : step]
            outputs.append(
                self.executor.predict_last_step(
                    torch.cat([history, inputs[:, max(0, end - self.size.window) : end]], 1)
                )
            )
        return torch.stack(outputs, 1).to(inputs.device)


class WindowExecutor(PrefixExecutor):
    """The executor of a `Window`, which receives only the last `size` steps of each prefix."""

    path = "linear time: each counterfactual reruns one window"

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.model.size
