"""A recurrent layer in plain torch: its pass through time, and one step for many inputs that share a state."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitlight.attribution.backends.gates import CELLS, PART_COUNT
from fitlight.attribution.backends.heads import FoldedHead, Head, apply_head
from fitlight.attribution.backends.protocol import LayerTrace, RecurrentLayer


class EagerLayer(RecurrentLayer):
    """A layer of `nn.GRU`, `nn.LSTM` or `nn.RNN` that computes once what the counterfactuals of a step share.

    They share the terms of the pre-activations that come from the bias, the state and the columns outside `dynamic`.
    """

    def __init__(self, rnn: nn.RNNBase, index: int, dynamic: Tensor | None, head: Head | None) -> None:
        self.mode = rnn.mode
        self.width = rnn.hidden_size
        self.cell = CELLS[rnn.mode]
        self.head = head
        self.weight_ih = getattr(rnn, f"weight_ih_l{index}").detach().clone()
        self.weight_hh = getattr(rnn, f"weight_hh_l{index}").detach().clone()
        self.projection: Tensor | None = getattr(rnn, f"weight_hr_l{index}", None)
        self.bias = self.weight_ih.new_zeros(PART_COUNT - 1, self.width)
        for name, parts in (("ih", self.cell.input_parts), ("hh", self.cell.state_parts)) if rnn.bias else ():
            self.bias[list(parts)] += getattr(rnn, f"bias_{name}_l{index}").detach().view(-1, self.width)
        columns = torch.arange(self.weight_ih.shape[1], device=self.weight_ih.device)
        self.dynamic_columns = columns if dynamic is None else dynamic
        self.fixed_columns = columns[~torch.isin(columns, self.dynamic_columns)]
        self.dynamic_weights = [
            gate.T.contiguous() for gate in self.weight_ih[:, self.dynamic_columns].split(self.width)
        ]
        self.fixed_weights = self.weight_ih[:, self.fixed_columns]
        self.activations = 2 * len(self.weight_ih)

    def unroll_steps(self, inputs: Tensor, h: Tensor, c: Tensor, keep: bool = True) -> LayerTrace:
        preactivations = inputs.new_empty(*inputs.shape[:2], PART_COUNT, self.width)
        states = [(h, c)]
        for fixed_inputs, dynamic_inputs, shared_parts in zip(
            inputs.index_select(2, self.fixed_columns),
            inputs.index_select(2, self.dynamic_columns),
            preactivations,
            strict=True,
        ):
            shared_parts[:, :-1] = self.bias
            shared_parts[:, -1] = c if self.mode == "LSTM" else h
            _add_gate_terms(shared_parts, self.cell.state_parts, F.linear(h, self.weight_hh))
            if len(self.fixed_columns):
                _add_gate_terms(shared_parts, self.cell.input_parts, F.linear(fixed_inputs, self.fixed_weights))
            h, c = self._step_cell(dynamic_inputs, shared_parts)
            states.append((h, c))
        hidden, cell = map(torch.stack, zip(*states, strict=True))
        return LayerTrace(self._compute_outputs(hidden[1:]), hidden, cell, preactivations)

    def step_counterfactuals(self, inputs: Tensor, preactivations: Tensor, steps: Tensor, series: Tensor) -> Tensor:
        rows = (steps * preactivations.shape[1] + series).to(inputs.device, non_blocking=True)
        return self._compute_outputs(
            self._step_cell(inputs.contiguous(), preactivations.flatten(0, 1).index_select(0, rows))[0]
        )

    def _compute_outputs(self, hidden: Tensor) -> Tensor:
        """Return the head's outputs for `hidden`, or `hidden` itself if the layer has no head."""
        if self.head is None:
            return hidden
        # A user's head may modify its input in place.
        return apply_head(self.head, hidden if isinstance(self.head, FoldedHead) else hidden.clone())

    def _step_cell(self, inputs: Tensor, shared_parts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next (h, c) for [..., row, dynamic column] `inputs` and [row, part, width] `shared_parts`."""
        parts = list(shared_parts.unbind(1))
        for part, weights in zip(self.cell.input_parts, self.dynamic_weights, strict=True):
            parts[part] = (inputs.flatten(0, -2) @ weights).view(*inputs.shape[:-1], -1).add_(parts[part])
        h, c = self.cell.formula(*parts)
        return h if self.projection is None else F.linear(h, self.projection), c


def _add_gate_terms(shared_parts: Tensor, gate_parts: tuple[int, ...], terms: Tensor) -> None:
    """Add each gate of [row, gate × width] `terms` to its part of [row, part, width] `shared_parts`, in place."""
    for part, term in zip(gate_parts, terms.chunk(len(gate_parts), 1), strict=True):
        shared_parts.select(1, part).add_(term)
