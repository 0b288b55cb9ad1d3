"""The executor of a `Recurrent`: one pass caches the states, and each counterfactual then takes one cell step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fitlight.attribution.backends.eager.backend import EAGER
from fitlight.attribution.backends.gates import PART_COUNT
from fitlight.attribution.backends.heads import apply_head, fold_head
from fitlight.attribution.backends.protocol import Backend, LayerTrace, RecurrentLayer, Samples
from fitlight.attribution.engine.cached_pass import CachedPass
from fitlight.attribution.engine.forward_pass import PassFactory
from fitlight.attribution.engine.scheduler import ModelSize, Scheduler
from fitlight.attribution.executors.base import SHORT_PROBE_STEPS, Executor
from fitlight.attribution.inference.model_checks import check_pure_function
from fitlight.attribution.wrappers.recurrent import Recurrent
from fitlight.core.series import Series


def get_model_size(rnn: nn.RNNBase) -> ModelSize:
    """Return the memory that `rnn` needs for one step of one series."""
    cached_elements = ((PART_COUNT + 2) * rnn.num_layers + 6) * rnn.hidden_size
    return ModelSize(len(next(rnn.parameters())), cached_elements, hidden_units=rnn.hidden_size)


class RecurrentExecutor(Executor):
    """The executor that steps the layers of a `Recurrent` in a backend."""

    path = "linear time: one cell step for each counterfactual"

    def inspect_model(self, batch: Series) -> None:
        self.size = get_model_size(self.model.rnn)
        weights = UnpackedWeights(self.model, batch.lengths[:0])

        def predict_steps(x: Tensor) -> Tensor:
            return weights.unroll_layers(x, *self.model.create_initial_state(len(x)))[-1].outputs.transpose(0, 1)

        x = self.probe[:, :SHORT_PROBE_STEPS]
        # The effect of a wrong initial state decays, so it is largest at the first step.
        lengths = self.select_prefix_lengths() if self.model.has_reference else sorted({1, x.shape[1]})
        outputs = predict_steps(x)
        check_pure_function(predict_steps, x, {x.shape[1]: outputs})
        if lengths[-1] > x.shape[1]:
            outputs = predict_steps(self.probe)
        for length in reversed(lengths):
            self.model.check_last_outputs(
                self.probe[:, :length], outputs[:, length - 1], allow_failure=length != lengths[-1]
            )

    def create_pass_factory(self, columns: Tensor, scheduler: Scheduler, backend: Backend, live: bool) -> PassFactory:
        weights = UnpackedWeights(self.model, columns, backend)
        return lambda batch, state: RecurrentPass(weights, self.build_inputs(batch), scheduler, state)


class UnpackedWeights:
    """A recurrent model's layers, laid out for stepping when only the dynamic `columns` of its input vary."""

    def __init__(self, model: Recurrent, columns: Tensor, backend: Backend = EAGER) -> None:
        self.model = model
        self.columns = columns
        self.backend = backend.for_network(model.rnn)
        self.layers: list[RecurrentLayer] = []
        for index in range(model.rnn.num_layers):
            dynamic_columns = columns if index == 0 and model.encoder is None else None
            head = fold_head(model.head) if index == model.rnn.num_layers - 1 else None
            self.layers.append(self.backend.create_layer(model.rnn, index, dynamic_columns, head))

    def unroll_layers(self, x: Tensor, h: Tensor, c: Tensor, keep_states: bool = True) -> list[LayerTrace]:
        """Return each layer's trace over [series, time, column] inputs, starting from [layer, series, width] states."""
        inputs = self.model.encode_inputs(x).transpose(0, 1)
        traces = []
        for index, layer in enumerate(self.layers):
            traces.append(layer.unroll_steps(inputs, h[index], c[index], keep_states))
            inputs = traces[-1].outputs
        return traces


class RecurrentPass(CachedPass):
    """A pass that caches the states and preactivations of each layer at each step."""

    def __init__(
        self, weights: UnpackedWeights, inputs: Tensor, scheduler: Scheduler, state: Sequence[Tensor] | None = None
    ) -> None:
        super().__init__(inputs, weights.columns, scheduler)
        self.weights = weights
        self.model = weights.model
        self.backend = weights.backend
        # A stored state is [series, layer, width], and the layers take [layer, series, width].
        h, c = (
            self.model.create_initial_state(len(inputs))
            if state is None
            else [tensor.transpose(0, 1) for tensor in state]
        )
        self.traces = weights.unroll_layers(inputs, h, c)
        self.outputs = self.traces[-1].outputs.transpose(0, 1)

    def _gather_states(self, *index: Tensor | int) -> tuple[Tensor, Tensor]:
        """Return `h` and `c` at an `index` into the traces' [time, series] axes, each shaped [layer, row, width]."""
        return (
            torch.stack([trace.hidden[index] for trace in self.traces]),
            torch.stack([trace.cell[index] for trace in self.traces]),
        )

    def get_state(self) -> list[Tensor]:
        return [tensor.transpose(0, 1) for tensor in self._gather_states(-1)]

    def run_from_step(self, series: Tensor, steps: Tensor, inputs: Tensor) -> Tensor:
        h, c = self._gather_states(steps, series)
        if self.backend.unrolls_faster_than_torch and not torch.is_grad_enabled():
            return self.weights.unroll_layers(inputs, h, c, keep_states=False)[-1].outputs.transpose(0, 1)
        return apply_head(self.model.head, self.model.compute_hidden(inputs, h, c))

    def evaluate_interval(self, series: Tensor, steps: Tensor, inputs: Tensor, spans: Tensor) -> Tensor:
        hidden = self.model.compute_hidden(inputs[:, : int(spans.max())], *self._gather_states(steps, series))
        return apply_head(self.model.head, hidden[torch.arange(len(spans)), spans - 1][:, None])[:, 0]

    def evaluate_step(self, series: Tensor, steps: Tensor, values: Tensor) -> Tensor:
        max_rows = self._get_max_rows()
        if values.shape[1] > max_rows:
            return torch.cat([self.evaluate_step(series, steps, draws) for draws in values.split(max_rows, 1)], 1)

        def step_first_layer(block: slice) -> Tensor:
            inputs = values[block]
            if self.model.encoder is not None:
                inputs = self.model.encode_inputs(
                    self.replace_inputs(series[block], steps[block, None], inputs[:, :, None])[:, :, 0]
                )
            return self.weights.layers[0].step_counterfactuals(
                inputs.transpose(0, 1), self.traces[0].preactivations, steps[block], series[block]
            )

        return self._step_layers(step_first_layer, series, steps, max_rows // values.shape[1])

    def evaluate_samples(self, series: Tensor, steps: Tensor, samples: Samples) -> Tensor:
        step_factored = samples.step_factored
        if (
            step_factored is None
            or self.model.encoder is not None
            or samples.count > (max_rows := self._get_max_rows())
        ):
            return super().evaluate_samples(series, steps, samples)

        def step_first_layer(block: slice) -> Tensor:
            return step_factored(
                self.weights.layers[0], block, self.traces[0].preactivations, steps[block], series[block]
            )

        return self._step_layers(step_first_layer, series, steps, max_rows // samples.count)

    def _get_max_rows(self) -> int:
        """Return the maximum number of rows, which is entries times draws, in one cell step."""
        encoder_elements = 0 if self.model.encoder is None else self.model.rnn.input_size + self.inputs.shape[2]
        return self.scheduler.get_max_cell_rows(
            encoder_elements + max(layer.activations for layer in self.weights.layers)
        )

    def _step_layers(
        self, step_first_layer: Callable[[slice], Tensor], series: Tensor, steps: Tensor, max_entries: int
    ) -> Tensor:
        """Take one cell step through all layers, in blocks of entries, and return [entry, draw, output] outputs.

        Args:
            step_first_layer: Returns the first layer's [draw, entry, width] outputs for a block of entries.
            series: Each entry's series.
            steps: Each entry's step.
            max_entries: The maximum size of a block.
        """
        # Two ceiling divisions: the minimum number of blocks, and then the size that balances them.
        block_size = -(-len(steps) // -(-len(steps) // max_entries))
        outputs = []
        for block in (slice(start, start + block_size) for start in range(0, len(steps), block_size)):
            hidden = step_first_layer(block)
            for layer, trace in zip(self.weights.layers[1:], self.traces[1:], strict=True):
                hidden = layer.step_counterfactuals(hidden, trace.preactivations, steps[block], series[block])
            outputs.append(hidden)
        return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).transpose(0, 1)
