"""The interface of a rule: it takes a `Plan` and a node, and returns a `Replay`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fitlight.attribution.backends.protocol import Backend
from fitlight.attribution.engine.scheduler import Scheduler
from fitlight.attribution.executors.traced.graph import Node, OperationRegistry, TracingError, map_instances
from fitlight.attribution.executors.traced.layout import (
    Axis,
    Layout,
    ReplayBatch,
    get_roles,
    is_feature_axis,
    make_feature_axis,
    merge_feature_factors,
)
from fitlight.attribution.inference.dispatch import flatten_arguments

Reader = Callable[[ReplayBatch], Any]
"""A function that returns the counterfactual values of a node or an argument for a batch."""


class Replay(NamedTuple):
    """The layout of a node, and the function that computes its changed values."""

    layout: Layout
    compute: Reader | None
    """None if the changed values are those of the node's first operand."""


@dataclass
class Plan:
    """The state of the analysis of a graph, which each rule reads and updates."""

    step_count: int
    """The length of the traced input."""
    nodes: list[Node]
    """The whole graph, in execution order."""
    scheduler: Scheduler
    backend: Backend
    layouts: dict[Node, Layout] = field(default_factory=dict)
    """The layouts of the replayed nodes so far. All other nodes are constants, which no replay changes."""
    min_start_step: int = 0
    """The earliest step that a replay may change. A model may treat its first steps specially, as with statics."""
    is_stepwise: bool = True
    """Whether all operations but the RNNs apply the same function to each series and step independently."""
    needs_common_start: bool = False
    """Whether some rule requires all rows of a batch to start at the same step."""
    recurrent_unit_count: int = 0
    """The sum of the hidden sizes of the RNNs."""
    key_value_width: int = 0
    """The number of key and value elements that all attention operations read for each earlier step."""

    def create_reader(self, operand: Any, layout: Layout) -> Reader:
        """Return a reader of `operand`, aligned with the changed values of a result that has `layout`.

        The operand may be a node, any other argument of an operation, or a list of those.
        """
        if isinstance(operand, list):
            readers = [self.create_reader(element, layout) for element in operand]
            return lambda batch: [read(batch) for read in readers]
        if not isinstance(operand, Node):
            return lambda _: operand
        if operand not in self.layouts:
            value = operand.value
            aligned_axes = zip(value.shape[::-1], layout.axes[::-1], strict=False)
            if all(size == 1 or is_feature_axis(axis) for size, axis in aligned_axes):
                return lambda _: value
            self.mark_recorded_read(layout)
            return lambda batch: batch.select_recorded(value, layout)
        operand_layout = self.layouts[operand]
        first_lag = operand_layout.offset - layout.offset
        if first_lag == 0:
            return lambda batch: batch.changed[operand]
        operand_layout.find_dim("time")  # Without a separate time axis, this fails now rather than in a replay.
        if operand_layout.has_role("keys"):
            raise TracingError("it shifts the weights of its attention")
        self.mark_recorded_read(operand_layout)
        return lambda batch: batch.select_window(operand, operand_layout, first_lag, batch.lag_count)

    def mark_recorded_read(self, layout: Layout) -> None:
        """Note that a replay reads recorded values with `layout`. Flattened axes cannot be indexed by group steps."""
        self.is_stepwise = False
        self.needs_common_start |= any(len(axis) > 1 and not is_feature_axis(axis) for axis in layout.axes)

    def broadcast_layouts(self, node: Node, feature_dims: Sequence[int] = ()) -> Layout:
        """Return the layout of `node`, whose operands are broadcast against each other.

        Args:
            node: The result. Its replayed operands must agree on every axis that is not a feature axis.
            feature_dims: The negative indices of the axes that the operation concatenates or contracts. They must be
                feature axes.
        """
        layouts = [self.layouts[operand] for operand in node.operands if operand in self.layouts]
        axes: list[Axis] = []
        for dim in range(-len(node.shape), 0):
            operand_axes = [layout.axes[dim] for layout in layouts if len(layout.axes) >= -dim and layout.axes[dim]]
            if all(map(is_feature_axis, operand_axes)):
                axes.append(make_feature_axis(node.shape[dim]))
            else:
                check_supported(
                    node, dim not in feature_dims and len(set(map(merge_feature_factors, operand_axes))) == 1
                )
                axes.append(operand_axes[0])
        roles = [role for axis in axes for role in get_roles(axis) if role != "feature"]
        check_supported(node, len(roles) == len(set(roles)))
        check_supported(node, "last_step" not in roles or len(roles) == 1)
        return Layout(tuple(axes), max(layout.offset for layout in layouts))

    def bind_operation(self, node: Node, readers: dict[str, Reader]) -> Reader:
        """Return a function that calls the operation of `node`, with `readers` supplying arguments by name.

        The other arguments keep their recorded values, so they must be constants.
        """
        operation = node.operation
        recorded = {
            name: map_instances(argument, Node, lambda operand: operand.value.detach())
            for name, argument in node.arguments.items()
        }
        constants = flatten_arguments(node.arguments[name] for name in recorded.keys() - readers)
        check_supported(node, not any(map(self.is_replayed, constants)))
        kwargs = {
            parameter.name: recorded[parameter.name]
            for parameter in operation._schema.arguments
            if parameter.kwarg_only
        }
        args = [(readers.get(name), value) for name, value in recorded.items() if name not in kwargs]

        def call_operation(batch: ReplayBatch) -> Tensor:
            result = operation(*[value if read is None else read(batch) for read, value in args], **kwargs)
            return result if node.result_index is None else result[node.result_index]

        return call_operation

    def bind_unary_operation(self, node: Node) -> Reader:
        """Return a function that calls the operation of `node` on the changed values of its one replayed operand."""
        name, operand = next((name, value) for name, value in node.arguments.items() if self.is_replayed(value))
        return self.bind_operation(node, {name: lambda batch: batch.changed[operand]})

    def is_replayed(self, operand: Any) -> bool:
        """Return whether `operand` is a node that a replay can change."""
        return isinstance(operand, Node) and operand in self.layouts

    def get_unary_operand(self, node: Node) -> tuple[Node, Layout]:
        """Return the first operand of `node`, which must be its only replayed one, and that operand's layout."""
        operand, *other_operands = node.operands
        check_supported(node, operand in self.layouts and not any(map(self.is_replayed, other_operands)))
        return operand, self.layouts[operand]


def check_supported(node: Node, precondition: bool) -> None:
    """Raise `TracingError`, naming the operation and shape of `node`, unless its rule's `precondition` holds."""
    if not precondition:
        raise TracingError(f"there is no causal rule for its `{node.name}` of shape {list(node.shape)}")


Rule = Callable[[Plan, Node], Replay | None]
"""A rule returns None for a constant: a node that depends on no step from `Plan.min_start_step` on."""
RULES = OperationRegistry[Rule]()
"""The rules by operation name. The key "pointwise" is the default for torch's deterministic pointwise operations."""


def get_rule(node: Node) -> Rule:
    """Return the rule for the operation of `node`, or raise `TracingError` if there is none."""
    tags = node.operation.tags
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    check_supported(node, node.name in RULES or is_pointwise)
    return RULES.get(node.name, RULES["pointwise"])
