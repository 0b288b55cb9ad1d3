"""Tracing of a forward pass at torch's dispatcher, which also sees the operations of scripted and exported modules."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from fitlight.attribution.executors.traced.graph import Node, TracingError, map_instances, remove_dead_nodes
from fitlight.attribution.executors.traced.python_reads import PythonReadDetector
from fitlight.attribution.executors.traced.rewrites import REWRITES
from fitlight.attribution.inference.dispatch import RNN_OPERATION_NAMES, DispatchMode, flatten_arguments

UNDECOMPOSED_OPERATIONS = {
    *("linear", "matmul", "scaled_dot_product_attention", *RNN_OPERATION_NAMES),
    *("layer_norm", "rms_norm", "batch_norm", "avg_pool1d", "max_pool1d", "log_sigmoid"),
    *(f"{name}_cell" for name in RNN_OPERATION_NAMES),
}
"""Composite operations that are recorded as single nodes, because their rules and errors are clearer that way."""
SHAPE_ONLY_OPERATIONS = {
    *("zeros_like", "ones_like", "empty_like", "full_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}
"""Operations whose results do not depend on the values of their tensor argument."""
MONOTONIC_OPERATIONS = {
    *(
        "full",
        "to",
        "_to_copy",
        "clone",
        "alias",
        "detach",
        "view",
        "reshape",
        "unsqueeze",
        "expand",
        "select",
        "slice",
    ),
    *("index", "sort", "max", "min", "add", "sub", "lt", "le", "gt", "ge"),
}
"""Operations whose result is monotonic in the series length, if an operand is a tensor of lengths."""
DEPENDS_ON_VALUES_MESSAGE = "what it runs depends on the values of its input"


class Constant(NamedTuple):
    """An operand or a result of an operation that does not depend on the values of the input."""

    value: Tensor
    may_hold_length: bool
    """Whether the operation is monotonic in it."""


class Trace(NamedTuple):
    """The record of one forward pass."""

    nodes: list[Node]
    """The graph in execution order, from the input to the output, without in-place operations."""
    reads: list[Any] | None
    """What the model's code has learned of sizes and constants, or None if that is unknown."""
    constants: list[Constant]
    """In execution order. It is empty unless the sizes were symbolic."""


def trace_model(model: Callable[[Tensor], Tensor], x: Tensor, symbolic: bool = False) -> Trace:
    """Return the trace of `model(x)`. If `symbolic`, the model receives each size as a `SymbolicSize`.

    Raises:
        TracingError: If the graph does not capture the whole computation.
    """
    x = x.clone(memory_format=torch.contiguous_format)
    tracer = Tracer(x)
    detector = PythonReadDetector(tracer.depends_on_input, symbolic)
    tracer.is_in_python_call = (lambda: detector.is_in_call) if symbolic else None
    try:
        # Below autograd, a composite operation such as a GRU is dispatched before it is decomposed.
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), detector, tracer:
            output = model(x)
    finally:
        tracer.is_in_python_call = None  # A reference cycle would delay freeing the recorded tensors.
        detector.release_sizes()
    output_node = tracer.get_node(output)
    failure_reason = "it computes outside torch" if detector.exports_values else tracer.failure_reason
    if failure_reason or not output_node.depends_on_input:
        raise TracingError(failure_reason or "its output is not computed from its input in torch")
    reads = detector.reads if symbolic and not tracer.runs_opaque_code else None
    return Trace(remove_dead_nodes(tracer.nodes, output_node), reads, tracer.constants)


class SliceView(NamedTuple):
    """A result of `slice` or `select`, which shares its storage with `base`."""

    view: Tensor
    """Held only to keep its id from being reused."""
    base: Tensor
    operation: OpOverload
    arguments: dict[str, Any]


class Tracer(DispatchMode):
    """A mode that records a node for each result that depends on `x`.

    It keeps every tensor alive, so that ids and storage addresses are not reused.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        """The input-dependent nodes, in execution order."""
        self.failure_reason = ""
        """Why the graph does not capture the whole computation, or "" if it does."""
        self.is_in_python_call: Callable[[], bool] | None = None
        """Returns whether Python code has called the current operation. If None, `constants` are not recorded."""
        self.runs_opaque_code = False
        """Whether other code, such as TorchScript, has called an operation. It may have read any size."""
        self.constants: list[Constant] = []
        self._triangle_indices: dict[int, Tensor] = {}
        self._nodes_by_id: dict[int, Node] = {}
        self._nodes_by_address: dict[int, list[Node]] = {}
        self._dependent_addresses: set[int] = set()
        """The addresses of the storages that hold input-dependent values."""
        self._views_by_id: dict[int, SliceView] = {}
        self._add_node(Node(x, depends_on_input=True))

    def depends_on_input(self, tensor: Any) -> bool:
        """Return whether `tensor` is a tensor whose values depend on those of the model's input."""
        if not isinstance(tensor, Tensor):
            return False
        node = self._nodes_by_id.get(id(tensor))
        return node.depends_on_input if node else _get_storage_address(tensor) in self._dependent_addresses

    def get_node(self, tensor: Tensor) -> Node:
        """Return the node of the current values of `tensor`, creating it for a constant or a mutated slice."""
        if id(tensor) in self._nodes_by_id:
            return self._nodes_by_id[id(tensor)]
        if self.depends_on_input(tensor):
            if view := self._views_by_id.get(id(tensor)):
                arguments = view.arguments | {"self": self.get_node(view.base)}
                return self._add_node(Node(tensor, True, view.operation, arguments))
            self.failure_reason = "it reads a tensor after changing it in place through another view"
        return self._add_node(Node(tensor))

    def _add_node(self, node: Node) -> Node:
        self._nodes_by_id[id(node.value)] = node
        self._nodes_by_address.setdefault(_get_storage_address(node.value), []).append(node)
        if node.depends_on_input:
            self.nodes.append(node)
            self._dependent_addresses.add(_get_storage_address(node.value))
        return node

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_in_python_call = self.is_in_python_call
        if is_in_python_call is None:
            return self._run_operation(func, args, kwargs)
        self.runs_opaque_code |= not is_in_python_call()
        self.is_in_python_call = None  # The constants of rewrites and decompositions are not the model's.
        try:
            result = self._run_operation(func, args, kwargs)
        finally:
            self.is_in_python_call = is_in_python_call
        self._record_constants(func.overloadpacket.__name__, [*args, *kwargs.values()], result)
        return result

    def _record_constants(self, name: str, arguments: list[Any], result: Any) -> None:
        """Append the operands and results of operation `name` to `constants`, unless one depends on the input."""
        operands = [] if name in SHAPE_ONLY_OPERATIONS else flatten_arguments(arguments)
        tensors = [value for value in (*operands, *flatten_arguments([result])) if isinstance(value, Tensor)]
        if "empty" in name or any(map(self.depends_on_input, tensors)):
            return
        # The indices of a triangle change their order with its size, but the mask that they write does not.
        if name in ("triu_indices", "tril_indices") or (
            name in ("detach", "unbind") and id(tensors[0]) in self._triangle_indices
        ):
            self._triangle_indices |= {id(tensor): tensor for tensor in tensors}
            return
        for position, tensor in enumerate(tensors):
            if not (name == "index_put_" and id(tensor) in self._triangle_indices):
                is_index = name == "index" and 0 < position < len(tensors) - 1
                self.constants.append(Constant(tensor, name in MONOTONIC_OPERATIONS and not is_index))

    def _run_operation(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `func`, record the nodes of its input-dependent results, and return its result."""
        name = func.overloadpacket.__name__
        is_dependent = name not in SHAPE_ONLY_OPERATIONS and any(
            map(self.depends_on_input, flatten_arguments([*args, *kwargs.values()]))
        )
        if not is_dependent and not func._schema.is_mutable and name not in ("slice", "select"):
            return func(*args, **kwargs)
        arguments = _bind_arguments(func, args, kwargs)
        if is_dependent and (result := self._run_decomposed(func, arguments, args, kwargs)) is not NotImplemented:
            return result
        if is_dependent and self._has_data_dependent_shape(func, arguments):
            self.failure_reason = DEPENDS_ON_VALUES_MESSAGE
        node_arguments = (
            {key: map_instances(value, Tensor, self.get_node) for key, value in arguments.items()}
            if is_dependent
            else {}
        )
        if func._schema.is_mutable:
            return self._run_in_place(func, arguments, node_arguments)
        result = func(*args, **kwargs)
        if name in ("slice", "select"):
            self._views_by_id[id(result)] = SliceView(result, args[0], func, arguments)
        if is_dependent:
            indexed_results = enumerate(result) if isinstance(result, tuple | list) else [(None, result)]
            for result_index, value in indexed_results:
                if isinstance(value, Tensor):
                    self._add_node(Node(value, True, func, node_arguments, result_index))
                elif value is not None:
                    self.failure_reason = DEPENDS_ON_VALUES_MESSAGE
        return result

    def _has_data_dependent_shape(self, operation: OpOverload, arguments: dict[str, Any]) -> bool:
        """Return whether the input's values set the shape of the result, which Python can read even if it is unused."""
        if operation.overloadpacket is torch.ops.aten.index:
            return any(self.depends_on_input(index) and index.itemsize == 1 for index in arguments["indices"])
        return torch.Tag.dynamic_output_shape in operation.tags or self.depends_on_input(arguments.get("lengths"))

    def _run_decomposed(self, operation: OpOverload, arguments: dict[str, Any], args: Any, kwargs: Any) -> Any:
        """Trace the rewrite or torch's decomposition of `operation`. Return its result, or `NotImplemented`."""
        name = operation.overloadpacket.__name__
        rewrite = REWRITES.get(f"{name}.{operation._overloadname}") or REWRITES.get(name)
        if not rewrite and (name in UNDECOMPOSED_OPERATIONS or not _is_composite(operation)):
            return NotImplemented
        with self:
            return rewrite(self, operation, *arguments.values()) if rewrite else operation.decompose(*args, **kwargs)

    def _run_in_place(self, operation: OpOverload, arguments: dict[str, Any], node_arguments: dict[str, Any]) -> Any:
        """Run an in-place `operation`, record its out-of-place variant, and return its result.

        Args:
            operation: It mutates its argument `self`.
            arguments: Its arguments by name.
            node_arguments: The same with nodes for tensors, or empty if none of them depends on the input.
        """
        target = arguments.get("self")
        overloads = getattr(torch.ops.aten, operation.overloadpacket.__name__.removesuffix("_"), None)
        out_of_place = getattr(overloads, operation._overloadname, None)
        if not isinstance(target, Tensor) or "out" in arguments or out_of_place is None or out_of_place is operation:
            if node_arguments:
                self.failure_reason = f"it writes in place with {operation}"
            return operation(**arguments)
        # Each tensor of the chain is a slice of the next, with step 1. The write changes them all.
        chain = [target]
        while node_arguments and (view := self._views_by_id.get(id(chain[-1]))) and view.arguments.get("step", 1) == 1:
            chain.append(view.base)
        old_bases = [self.get_node(base) for base in chain[1:]]
        # The nodes that share the target's storage keep copies of their values from before the write.
        for node in self._nodes_by_address.pop(_get_storage_address(target), []):
            self._nodes_by_id.pop(id(node.value), None)
            node.value = node.value.clone()
            self._nodes_by_id[id(node.value)] = node
        result = operation(**arguments)
        if node_arguments:
            self._add_node(Node(target, True, out_of_place, node_arguments))
        for part, base, old_base in zip(chain, chain[1:], old_bases, strict=False):
            self._record_slice_update(part, base, old_base)
        return result

    def _record_slice_update(self, part: Tensor, base: Tensor, old_base: Node) -> None:
        """Record `base` as the concatenation of its mutated slice `part` and the rest of `old_base`."""
        arguments = self._views_by_id[id(part)].arguments
        dim = arguments["dim"]
        size = base.shape[dim]
        with self:
            if "index" in arguments:
                start = arguments["index"] % size
                part = part.unsqueeze(dim)
            else:
                start = slice(arguments["start"], arguments["end"]).indices(size)[0]
            end = start + part.shape[dim]
            pieces = [old_base.value.narrow(dim, 0, start), part, old_base.value.narrow(dim, end, size - end)]
            concatenated = self.get_node(torch.cat(pieces, dim))
        self._add_node(Node(base, True, torch.ops.aten.alias.default, {"self": concatenated}))


def _get_storage_address(tensor: Tensor) -> int:
    """Return the address of the storage of `tensor`, or its id if it is empty, as all empty ones have address 0."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage().data_ptr() or id(tensor)


@cache
def _is_composite(operation: OpOverload) -> bool:
    return operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _bind_arguments(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of `operation` by name, defaults included, in the schema's order."""
    return {
        parameter.name: args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(operation._schema.arguments)
    }
