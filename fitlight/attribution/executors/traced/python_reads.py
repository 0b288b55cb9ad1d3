"""Detection of what a model's Python code reads from its tensors, which the dispatcher cannot see."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

EXPORT_METHODS = {
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.untyped_storage, Tensor.storage, Tensor.apply_, Tensor.map_),
}
"""Methods that pass a tensor's values to code that the dispatcher cannot see."""
CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
"""Functions that read the values of the tensors in a list without the dispatcher."""
TRUSTED_PACKAGES = ("torch.nn.", "fitlight.")
"""Their code uses sizes only to validate and allocate tensors, so its reads are not recorded."""


class SymbolicSize(torch.SymInt):
    """The size of an axis, which appends to `reads` whatever Python code learns of its value.

    It stays symbolic under addition, subtraction and multiplication, and as an argument of a torch function. A
    comparison records its outcome, which is monotonic in the series length. Any other use records the value.
    """

    def __init__(self, value: int, reads: list[Any]) -> None:
        self.value = value
        self.reads = reads

    def __index__(self) -> int:
        self.reads.append(self.value)
        return self.value

    __int__ = __index__

    def __neg__(self) -> "SymbolicSize":
        return SymbolicSize(-self.value, self.reads)

    def __bool__(self) -> bool:
        return bool(self != 0)


def _create_method(name: str) -> Callable[..., Any]:
    """Return the method `__{name}__` of `SymbolicSize`, which applies the same operator to its value."""
    is_reflected = name.startswith("r") and hasattr(operator, f"__{name[1:]}__") and name != "rshift"
    base_name = name[1:] if is_reflected else name
    function = getattr(operator, f"__{base_name}__", None) or getattr(int, f"__{name}__")

    def apply_operator(self: SymbolicSize, *others: Any) -> Any:
        operands = [self.value, *map(_replace_symbolic_sizes, others)]
        result = function(*(operands[::-1] if is_reflected else operands))
        is_integral = all(isinstance(operand, int) for operand in operands)
        if is_integral and base_name in ("add", "sub", "mul"):
            return SymbolicSize(result, self.reads)
        if is_integral and name in ("lt", "le", "gt", "ge", "eq", "ne"):
            self.reads.append((result, name in ("eq", "ne") and operands[0] < operands[1]))
        else:
            self.reads.extend(size.value for size in (self, *others) if isinstance(size, SymbolicSize))
        return result

    return apply_operator


for _name in (
    *("lt", "le", "gt", "ge", "eq", "ne", "hash", "float", "abs", "repr", "format", "round", "floor", "ceil", "trunc"),
    *(
        prefix + name
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
        for prefix in ("", "r")
    ),
):
    setattr(SymbolicSize, f"__{_name}__", _create_method(_name))


def _contains_symbolic_size(value: Any, max_depth: int = 2) -> bool:
    if max_depth and isinstance(value, tuple | list):
        return any(_contains_symbolic_size(element, max_depth - 1) for element in value)
    return isinstance(value, SymbolicSize)


def _replace_symbolic_sizes(argument: Any) -> Any:
    """Return a torch function's `argument` with each `SymbolicSize` replaced by its value."""
    if isinstance(argument, SymbolicSize):
        return argument.value
    if type(argument) in (tuple, list, torch.Size):
        return type(argument)([_replace_symbolic_sizes(element) for element in argument])
    if isinstance(argument, slice):
        return slice(*_replace_symbolic_sizes((argument.start, argument.stop, argument.step)))
    return argument


class PythonReadDetector(TorchFunctionMode):
    """A mode that sees each torch function that Python code calls.

    An active function mode also disables the fused fast path of torch's Transformer layers.

    Args:
        depends_on_input: Returns whether its argument is a tensor whose values depend on the model's input.
        symbolic: Whether the model receives each size as a `SymbolicSize`, and `reads` is recorded.
    """

    def __init__(self, depends_on_input: Callable[[Any], bool], symbolic: bool) -> None:
        super().__init__()
        self.depends_on_input = depends_on_input
        self.symbolic = symbolic
        self.reads: list[Any] = []
        """What Python code has learned of sizes and constants, in execution order."""
        self.exports_values = False
        """Whether input-dependent values have been read without the dispatcher."""
        self.is_in_call = False
        self._callers: dict[int, Any] = {}
        """By id: the first argument, usually `self`, of each of the model's functions that has called torch."""

    def release_sizes(self) -> None:
        """Replace each `SymbolicSize` that the model has stored, as in `self.length = x.shape[1]`, by its value."""
        for caller in self._callers.values():
            for owner in caller.modules() if isinstance(caller, nn.Module) else [caller]:
                attributes = getattr(owner, "__dict__", {})
                for name, value in list(attributes.items()):
                    if _contains_symbolic_size(value):
                        attributes[name] = _replace_symbolic_sizes(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in EXPORT_METHODS:
            self.exports_values |= self.depends_on_input(args[0])
        elif func in CONSTRUCTORS:
            lists = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, list | tuple)]
            self.exports_values |= self._contains_input(lists)
        elif func in (torch.tensor_split, Tensor.tensor_split):
            self.exports_values |= self._contains_input([*args[1:], *kwargs.values()])
        if not self.symbolic:
            return func(*args, **kwargs)
        self.is_in_call = True
        try:
            keywords = {name: _replace_symbolic_sizes(value) for name, value in kwargs.items()}
            result = func(*_replace_symbolic_sizes(args), **keywords)
        finally:
            self.is_in_call = False
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__", "").startswith(TRUSTED_PACKAGES):
            return result
        if frame.f_code.co_argcount:
            caller = frame.f_locals.get(frame.f_code.co_varnames[0])
            self._callers[id(caller)] = caller
        if isinstance(result, torch.Size):
            return torch.Size([SymbolicSize(size, self.reads) for size in result])  # type: ignore[misc]
        if func is Tensor.size:
            return SymbolicSize(result, self.reads)
        if func in EXPORT_METHODS or func is Tensor.stride:
            self.reads.append(args[0].shape if args[0].is_floating_point() else args[0].tolist())
        elif isinstance(result, tuple | list):
            self.reads.append(len(result))
        elif isinstance(result, int | float):
            self.reads.append(result)
        return result

    def _contains_input(self, argument: Any) -> bool:
        if isinstance(argument, list | tuple):
            return any(map(self._contains_input, argument))
        return self.depends_on_input(argument)
