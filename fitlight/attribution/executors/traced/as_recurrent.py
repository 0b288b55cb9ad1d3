"""Conversion of a program that is one RNN between per-step layers to a `Recurrent`, which is faster than a replay."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn

from fitlight.attribution.executors.traced.graph import Node
from fitlight.attribution.executors.traced.layout import ReplayBatch
from fitlight.attribution.executors.traced.program import Program
from fitlight.attribution.executors.traced.rules.recurrence import build_rnn_module, get_initial_state
from fitlight.attribution.inference.dispatch import RNN_OPERATION_NAMES
from fitlight.attribution.wrappers.recurrent import Recurrent

DATA_MOVEMENT_OPERATIONS = {
    *("alias", "clone", "view", "_unsafe_view", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "select", "slice", "cat"),
}


@dataclass(frozen=True)
class Subprogram:
    """The per-step operations of `program` from `source` to `target`, as a function of [row, width] tensors."""

    program: Program
    source: Node
    target: Node

    def __call__(self, rows: Tensor) -> Tensor:
        batch = ReplayBatch(rows.new_zeros(1, dtype=torch.long), copy_count=len(rows), start_step=0, lag_count=1)
        batch.changed[self.source] = rows.reshape(batch.get_shape(self.program.plan.layouts[self.source]))
        self.program.propagate_changes(batch, self.target)
        return batch.changed[self.target].reshape(len(rows), -1)


def convert_to_recurrent(program: Program) -> Recurrent | None:
    """Return the `Recurrent` that equals `program`, or None if there is none.

    That requires exactly one RNN, no other operation across steps, no skip connection around the RNN, and the same
    initial state for all series.
    """
    rnn_nodes = [node for node in program.replays if node.name in RNN_OPERATION_NAMES]
    if len(rnn_nodes) != 1 or not program.plan.is_stepwise or program.plan.min_start_step:
        return None
    (rnn_node,) = rnn_nodes
    downstream_nodes = [rnn_node]
    for node in program.replays:
        is_downstream = [operand in downstream_nodes for operand in node.operands if program.plan.is_replayed(operand)]
        if any(is_downstream):
            if not all(is_downstream):
                return None
            downstream_nodes.append(node)
    state = get_initial_state(rnn_node)
    if any(not part.equal(part[:, :1].expand_as(part)) for part in state):
        return None
    encoder = Subprogram(program, program.input, rnn_node.arguments["input"])
    only_moves_data = all(
        node.name in DATA_MOVEMENT_OPERATIONS for node in program.replays if node not in downstream_nodes
    )
    is_identity = only_moves_data and _preserves_columns(encoder)
    head = Subprogram(program, rnn_node, program.output)
    head_module = _convert_to_sequential(head, downstream_nodes[1:])
    initial_state = state[0][:, 0] if len(state) == 1 else (state[0][:, 0], state[1][:, 0])
    return Recurrent(build_rnn_module(rnn_node), head_module or head, None if is_identity else encoder, initial_state)


def _preserves_columns(subprogram: Subprogram) -> bool:
    """Return whether `subprogram`, which only moves data, returns all its columns in their original order."""
    axes = subprogram.program.plan.layouts[subprogram.source].axes
    column_count = prod(size for axis in axes for role, size in axis if role == "feature")
    rows = torch.arange(2 * column_count).view(2, -1).to(subprogram.source.value)
    return subprogram(rows).equal(rows)


def _convert_to_sequential(head: Subprogram, nodes: list[Node]) -> nn.Module | None:
    """Return `head`, which consists of `nodes`, as linear, batch norm and ReLU modules, or None if it has others.

    A backend can fold such modules into the RNN's last layer.
    """
    layers = nn.Sequential()
    for node in nodes:
        arguments = {name: value.value if isinstance(value, Node) else value for name, value in node.arguments.items()}
        layer: nn.Module
        if node.name == "linear":
            layer = nn.Linear(arguments["weight"].shape[1], len(arguments["weight"]), device="meta")
        elif node.name == "batch_norm" and arguments["weight"] is not None:
            layer = nn.BatchNorm1d(node.shape[1], node.arguments["eps"], device="meta")
            layer.num_batches_tracked = None
        elif node.name == "relu":
            layer = nn.ReLU()
        elif node.name in DATA_MOVEMENT_OPERATIONS - {"cat"} and _preserves_columns(
            Subprogram(head.program, node.operands[0], node)
        ):
            continue
        else:
            return None
        for name in [*layer._parameters, *layer._buffers.keys() & arguments.keys()]:
            is_parameter = name in layer._parameters and arguments[name] is not None
            setattr(layer, name, nn.Parameter(arguments[name].detach(), False) if is_parameter else arguments[name])
        layers.append(layer)
    # A skipped reshape may have split the units into groups, so both versions are run on recorded RNN outputs.
    rows = head.source.value.flatten(0, 1)[:16]
    try:
        return layers if layers.eval()(rows).allclose(head(rows), rtol=1e-4, atol=1e-6) else None
    except RuntimeError:
        return None
