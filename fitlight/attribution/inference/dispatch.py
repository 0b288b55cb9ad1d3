"""Interception of the torch operations that a model runs."""

from collections.abc import Iterator
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

RNN_OPERATION_NAMES = ("gru", "lstm", "rnn_tanh", "rnn_relu")
"""The names of torch's fused recurrent operations."""


def flatten_arguments(arguments: Any) -> Iterator[Any]:
    """Yield an operation's `arguments`, with lists and tuples flattened by one level."""
    for argument in arguments:
        yield from argument if isinstance(argument, list | tuple) else [argument]


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` that does not import torch's compiler, which takes over a second.

    This is safe because no model is compiled while the mode is active.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
