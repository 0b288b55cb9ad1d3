"""The check that a trace recorded at one series length also describes the model's runs on shorter prefixes.

A replay takes the scalars, constants and branches of its trace for those of every prefix. So the model is traced at
other lengths, and each of those graphs must be the same graph, cut to that length. The length can change a graph only
through Python code that reads a size, or through a constant. If neither differs between the shortest and the longest
prefix, a few lengths stand for all. Otherwise every length is compared.
"""

from collections.abc import Callable, Hashable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fitlight.attribution.executors.traced.graph import Node, TracingError
from fitlight.attribution.executors.traced.layout import Axis, get_roles
from fitlight.attribution.executors.traced.program import Program
from fitlight.attribution.executors.traced.tracer import Constant, Trace
from fitlight.attribution.inference.dispatch import flatten_arguments

MAX_SPECIAL_STEPS = 16
"""The longest prefix that may have a different graph. Prefixes up to the last such one are rerun whole."""
RESHAPE_OPERATIONS = {"alias", "detach", "clone", "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
"""They keep the order of the elements, and torch omits or adds them depending on strides."""
SIZE_ARGUMENTS = {"expand": {"size"}, "slice": {"start", "end"}, "select": {"index"}}
"""The arguments that may change with the length. The result's shape and first index are compared instead."""


class VerifiedRange(NamedTuple):
    """The prefixes of over `min_start_step` and at most `step_count` steps, which all have the same graph."""

    min_start_step: int
    step_count: int


class LengthCheck:
    """The lengths at which a model's programs are valid. Each length is verified once, not for each chunk."""

    def __init__(self) -> None:
        self._ranges: dict[Hashable, VerifiedRange] = {}
        self._failures: dict[tuple[Hashable, int], str] = {}

    def get_verified_range(self, program: Program) -> VerifiedRange:
        """Return the lengths that have been verified for programs with the operations and layouts of `program`."""
        return self._ranges.get(_compute_signature(program), VerifiedRange(program.plan.min_start_step, 0))

    def find_min_start_step(self, program: Program, trace: Callable[[Tensor, bool], Trace]) -> int:
        """Return the first step from which `program` equals the model on every prefix, or raise `TracingError`.

        Args:
            program: A program whose `plan.min_start_step` is as its rules have set it.
            trace: Returns the trace of some inputs, with symbolic sizes if its second argument is true.
        """
        signature = _compute_signature(program)
        step_count = program.plan.step_count
        verified = self.get_verified_range(program)
        if (signature, step_count) in self._failures:
            raise TracingError(self._failures[signature, step_count])
        if step_count > verified.step_count:
            try:
                self._ranges[signature] = verified = _extend_range(program, trace, verified)
            except TracingError as error:
                self._failures[signature, step_count] = str(error)
                raise
        if verified.min_start_step >= step_count:
            raise TracingError("the series are very short")
        return verified.min_start_step


def _compute_signature(program: Program) -> Hashable:
    """Return what the rules have inferred about `program`, apart from the sizes of its axes."""
    layouts = program.plan.layouts.items()
    nodes = tuple(
        (node.name, layout.offset, *map(get_roles, layout.axes))
        for node, layout in layouts
        if node.name not in RESHAPE_OPERATIONS
    )
    return program.plan.min_start_step, nodes


def _extend_range(program: Program, trace: Callable[[Tensor, bool], Trace], verified: VerifiedRange) -> VerifiedRange:
    """Return `verified` extended to the length of `program`, or raise `TracingError` if a prefix has another graph."""
    x = program.input.value[:2]
    step_count = x.shape[1]
    signature = _compute_signature(program)
    try:
        full_trace = trace(x, True)
    except TracingError:  # The model needs sizes of type `int`.
        full_trace = trace(x, False)
    reference = Program(full_trace.nodes, program.plan.scheduler, program.plan.backend)
    if _compute_signature(reference) != signature:
        raise TracingError("what it runs depends on the number of series, or on the types of their sizes")
    needs_every_length = False

    def matches_reference(length: int) -> bool:
        nonlocal needs_every_length
        try:
            prefix_trace = trace(x[:, :length], full_trace.reads is not None)
        except TracingError:
            return False
        is_match = _is_prefix_graph(prefix_trace.nodes, full_trace.nodes, reference)
        needs_every_length = needs_every_length or (is_match and _exposes_length(prefix_trace, full_trace))
        return is_match

    def check_length(length: int) -> None:
        if not matches_reference(length):
            raise TracingError(f"what it runs depends on the series length: {length} and {step_count} steps differ")

    check_length(step_count - 1)
    shortest = verified.min_start_step + 1
    while shortest < min(MAX_SPECIAL_STEPS, step_count // 2):
        if matches_reference(shortest):
            break
        shortest += 1
    else:
        check_length(shortest)
    if needs_every_length:
        for length in range(max(shortest + 1, verified.step_count), step_count - 1):
            if length > min(MAX_SPECIAL_STEPS, step_count // 2):
                check_length(length)
            elif not matches_reference(length):
                shortest = length + 1
    return VerifiedRange(shortest - 1, step_count)


def _exposes_length(prefix: Trace, full: Trace) -> bool:
    """Return whether the model's Python code or constants may tell the lengths of two traces apart."""
    removed_count = full.nodes[0].shape[1] - prefix.nodes[0].shape[1]

    def is_uniform(short: Constant, long: Constant) -> bool:
        if _is_prefix_tensor(short.value, long.value):
            return True
        return long.may_hold_length and long.value.dtype == torch.long and long.value.equal(short.value + removed_count)

    return (
        prefix.reads is None
        or prefix.reads != full.reads
        or len(prefix.constants) != len(full.constants)
        or not all(map(is_uniform, prefix.constants, full.constants, strict=True))
    )


def _is_prefix_tensor(prefix: Tensor, full: Tensor) -> bool:
    """Return whether `prefix` equals the leading elements of `full` along each axis, up to rounding."""
    if prefix is full:
        return True
    if (prefix.ndim, prefix.dtype) != (full.ndim, full.dtype):
        return False
    full = full[tuple(map(slice, prefix.shape))]
    if prefix.shape != full.shape:
        return False
    if prefix.equal(full) or not prefix.is_floating_point():
        return prefix.equal(full)
    # A layer that is applied to constants, such as positions, rounds differently for another number of rows.
    rounding = 8 * torch.finfo(prefix.dtype).eps
    scale = float(full.nan_to_num(0, 0, 0).abs().nanmedian())
    return prefix.allclose(full, rtol=rounding, atol=rounding * min(scale, 1), equal_nan=True)


def _skip_reshapes(node: Node) -> Node:
    while node.name in RESHAPE_OPERATIONS:
        node = node.operands[0]
    return node


def _get_first_index(node: Node, from_end: bool) -> int:
    """Return the first index that a `slice` or `select` reads, counted from the axis' end if `from_end`."""
    size = node.operands[0].shape[node.arguments["dim"]]
    start = slice(node.arguments.get("index", node.arguments.get("start")), None).indices(size)[0]
    return start - size if from_end else start


def _is_prefix_graph(prefix_nodes: list[Node], full_nodes: list[Node], program: Program) -> bool:
    """Return whether `prefix_nodes` are `full_nodes`, the graph of `program`, with shorter time axes."""
    layouts = program.plan.layouts
    removed_count = program.plan.step_count - prefix_nodes[0].shape[1]
    counterparts: dict[Node, Node] = {}

    def get_prefix_sizes(axis: Axis) -> list[int]:
        return [size - removed_count * (role in ("time", "keys")) for role, size in axis]

    def has_expected_shape(prefix: Node, full: Node) -> bool:
        if full not in layouts:
            return prefix.shape == full.shape
        return prefix.shape == tuple(prod(get_prefix_sizes(axis)) for axis in layouts[full].axes)

    def is_same_constant(prefix: Tensor, full: Tensor, consumer: Node) -> bool:
        axes = layouts[consumer].axes if consumer in layouts else ()
        for dim in range(-min(len(axes), prefix.ndim, full.ndim), 0):
            sizes = get_prefix_sizes(axes[dim])
            if len(sizes) > 1 and prefix.shape[dim] == prod(sizes) < full.shape[dim]:  # Time is flattened into it.
                prefix = prefix.unflatten(dim, sizes)
                full = full.unflatten(dim, [size for _, size in axes[dim]])
        return _is_prefix_tensor(prefix, full)

    def is_same_argument(prefix: Any, full: Any, consumer: Node) -> bool:
        if not (isinstance(prefix, Node) and isinstance(full, Node)):
            return repr(prefix) == repr(full)  # NaN equals NaN.
        if not full.depends_on_input:
            return not prefix.depends_on_input and is_same_constant(prefix.value, full.value, consumer)
        return counterparts.get(_skip_reshapes(prefix)) is _skip_reshapes(full) and has_expected_shape(prefix, full)

    def is_same_node(prefix: Node, full: Node) -> bool:
        counterparts[prefix] = full
        if (prefix.operation, prefix.result_index) != (full.operation, full.result_index):
            return False
        if full.name in ("slice", "select"):
            from_end = full in layouts and layouts[full.operands[0]].has_role("time") > layouts[full].has_role("time")
            if _get_first_index(prefix, from_end) != _get_first_index(full, from_end):
                return False
        names = full.arguments.keys() - SIZE_ARGUMENTS.get(full.name, set())
        arguments = [list(flatten_arguments(node.arguments[name] for name in names)) for node in (prefix, full)]
        return (
            has_expected_shape(prefix, full)
            and len(arguments[0]) == len(arguments[1])
            and all(is_same_argument(short, long, full) for short, long in zip(*arguments, strict=True))
        )

    graphs = [[node for node in nodes if node.name not in RESHAPE_OPERATIONS] for nodes in (prefix_nodes, full_nodes)]
    return len(graphs[0]) == len(graphs[1]) and all(map(is_same_node, *graphs, strict=True))
