"""The graph of ATen operations that represents a model's forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from fitlight.attribution.inference.dispatch import flatten_arguments


class TracingError(Exception):
    """The reason why a model cannot be replayed, and must be rerun on whole prefixes.

    The message is a clause about the model. It follows "because" in `explainer.path`, so its text is public.
    """


@dataclass(eq=False)
class Node:
    """A tensor of the forward pass, and the operation that produced it."""

    value: Tensor
    depends_on_input: bool = False
    """Whether it depends on the values of the model's input, rather than only on its shape."""
    operation: Any = None
    """The `OpOverload`, or None for the model's input and for constants."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The operation's arguments by their names in its schema, with tensors replaced by their nodes."""
    result_index: int | None = None
    """The index of `value` among the operation's results, if it returns several."""

    @property
    def name(self) -> str:
        """The operation's name without its overload, or "" if there is no operation."""
        return "" if self.operation is None else self.operation.overloadpacket.__name__

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @cached_property
    def operands(self) -> list["Node"]:
        """The nodes among `arguments`, in the schema's order."""
        return [leaf for leaf in flatten_arguments(self.arguments.values()) if isinstance(leaf, Node)]


class OperationRegistry[Handler](dict[str, Handler]):
    """A mapping from the name of an ATen operation to the function that handles it."""

    def register_for(self, *names: str) -> Callable[[Handler], Handler]:
        """Return a decorator that registers a function for the operations with these `names`."""

        def register_handler(handler: Handler) -> Handler:
            self.update(dict.fromkeys(names, handler))
            return handler

        return register_handler


def map_instances[T](argument: Any, cls: type[T], convert: Callable[[T], Any]) -> Any:
    """Return an operation's `argument` with `convert` applied to each instance of `cls`. Tuples become lists."""
    if isinstance(argument, list | tuple):
        return [map_instances(element, cls, convert) for element in argument]
    return convert(argument) if isinstance(argument, cls) else argument


def remove_dead_nodes(nodes: list[Node], output: Node) -> list[Node]:
    """Return `output` and its ancestors among `nodes`, which must be in execution order."""
    live_nodes = {output}
    for node in reversed(nodes):
        if node in live_nodes:
            live_nodes.update(node.operands)
    return [node for node in nodes if node in live_nodes]
