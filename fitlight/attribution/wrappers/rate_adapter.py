"""An `Adapter` that accepts measurement rates in place of the boolean mask, if it only passes them on as columns.

`Why` can then differentiate with respect to the mask, which costs far less than Shapley values.
"""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fitlight.attribution.inference.dispatch import flatten_arguments
from fitlight.attribution.wrappers.adapter import Adapter
from fitlight.core.errors import FitlightError

NEGATION_FUNCTIONS = {"__invert__", "logical_not", "bitwise_not"}
"""The boolean negations, which become `1 - mask`."""
PROPAGATING_FUNCTIONS = {
    *("__getitem__", "__get__", "size", "dim", "__len__", "transpose", "permute", "contiguous", "clone", "__rsub__"),
    *("float", "double", "to", "type", "type_as"),
}
"""The functions that return a mask again, or its metadata."""
CONSUMING_FUNCTIONS = {"cat", "concat", "concatenate", "stack", "linear"}
"""The functions that read a mask as numeric columns. Their results are not tracked."""


class FloatMaskMode(TorchFunctionMode):
    """A mode that tracks a float mask through code written for booleans, and rejects any use that needs booleans."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.masks = {id(mask): mask}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in CONSUMING_FUNCTIONS or not any(
            id(argument) in self.masks for argument in flatten_arguments([*args, *kwargs.values()])
        ):
            return func(*args, **kwargs)
        if name not in NEGATION_FUNCTIONS | PROPAGATING_FUNCTIONS or id(args[0]) not in self.masks:
            raise FitlightError(f"`{name}` does not support a float mask")
        result = 1 - args[0] if name in NEGATION_FUNCTIONS else func(*args, **kwargs)
        if isinstance(result, Tensor):
            if not result.is_floating_point():
                raise FitlightError(f"`{name}` rounds the float mask to {result.dtype}")
            self.masks[id(result)] = result
        return result


class RateAdapter(Adapter):
    """An `Adapter` that passes a float mask to `call`, and raises `FitlightError` if `call` needs booleans."""

    def forward(self, x: Any, measured: Any) -> Any:
        with FloatMaskMode(measured):
            return self.call(self.net, x, measured)
