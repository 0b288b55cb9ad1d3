"""The protocol of a model that runs one step at a time."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class Stateful(Protocol):
    """A model that takes one step at a time, so that explaining it takes time linear in the length.

    A state is a tensor whose first axis is the series, or tuples, lists or dicts of such tensors and plain values. It
    may grow, and `step` may modify it in place. The model must keep no state elsewhere.

    Example:
        >>> import torch, fitlight
        >>> class Smoother:
        ...     def initial_state(self, count):
        ...         return torch.zeros(count, 3)
        ...     def step(self, x, state):
        ...         state = 0.8 * state + 0.2 * x
        ...         return state.sum(1), state
        >>> isinstance(Smoother(), fitlight.Stateful)
        True
    """

    def initial_state(self, count: int) -> Any:
        """Return the state of `count` series before their first step."""

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Return the [series, outputs] outputs and the next state, for one step's [series, feature] input `x`."""
