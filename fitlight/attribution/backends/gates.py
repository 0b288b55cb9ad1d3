"""The formulas of the recurrent cells. The eager backend runs them on tensors, and `numba.loops` compiles them.

Each takes four pre-activations and the carried state (c for an LSTM, otherwise h), and returns the new (h, c).
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

State = tuple[Tensor, Tensor]


def compute_tanh(x: Tensor) -> Tensor:
    """Return tanh(x) by way of the sigmoid. `torch.tanh` takes five times as long on some processors."""
    return 2 * (x + x).sigmoid() - 1


def step_gru(reset_gate: Tensor, update_gate: Tensor, candidate: Tensor, recurrent: Tensor, hidden: Tensor) -> State:
    """Return the next GRU state. `candidate` and `recurrent` are the input and hidden terms of torch's new gate."""
    candidate = compute_tanh(candidate + reset_gate.sigmoid() * recurrent)
    hidden = candidate + update_gate.sigmoid() * (hidden - candidate)
    return hidden, hidden


def step_lstm(input_gate: Tensor, forget_gate: Tensor, candidate: Tensor, output_gate: Tensor, cell: Tensor) -> State:
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * compute_tanh(candidate)
    return output_gate.sigmoid() * compute_tanh(cell), cell


def step_rnn_tanh(preactivation: Tensor, _b: Tensor, _c: Tensor, _d: Tensor, _state: Tensor) -> State:
    hidden = compute_tanh(preactivation)
    return hidden, hidden


def step_rnn_relu(preactivation: Tensor, _b: Tensor, _c: Tensor, _d: Tensor, _state: Tensor) -> State:
    hidden = preactivation.relu()
    return hidden, hidden


class Cell(NamedTuple):
    """A cell's formula, whose arguments are called parts, and the mapping of torch's gates to those parts."""

    formula: Callable[..., State]
    input_parts: tuple[int, ...]
    """The part to which each gate of `weight_ih` is added."""
    state_parts: tuple[int, ...]
    """The part to which each gate of `weight_hh` is added."""


CELLS = {
    "GRU": Cell(step_gru, (0, 1, 2), (0, 1, 3)),
    "LSTM": Cell(step_lstm, (0, 1, 2, 3), (0, 1, 2, 3)),
    "RNN_TANH": Cell(step_rnn_tanh, (0,), (0,)),
    "RNN_RELU": Cell(step_rnn_relu, (0,), (0,)),
}
"""The cell for each `nn.RNNBase.mode`."""
PART_COUNT = 5
"""The number of a formula's arguments."""
