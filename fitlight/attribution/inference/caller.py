"""Calling a user's model according to its signature, and reading and comparing its outputs."""

import inspect
import math
import re
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.core.series import as_tensor

ModelFunction = Callable[[Tensor], Any]
LENGTH_ARGUMENT_NAMES = {
    "lengths",
    "length",
    "lens",
    "seq_len",
    "seq_lens",
    "seq_lengths",
    "x_len",
    "x_lens",
    "x_lengths",
}
"""A required argument with one of these names receives each prefix's number of steps."""
PREDICTION_KEYS = {
    "logits",
    "logit",
    "prediction",
    "predictions",
    "prediction_logits",
    "prediction_outputs",
    "regression_outputs",
    "probabilities",
    "probs",
}
"""Of several outputs, the one with such a key or field name is the prediction."""
INTERNAL_KEY_PATTERN = re.compile("hidden|embed|latent|attention|pooler", re.IGNORECASE)
"""An output whose key or field name matches is a network's internal representation, and never its prediction."""
FLOAT64_DTYPES = (torch.float64, np.float64)
MAX_DIAGNOSIS_STEPS = 200
"""The longest input that is tried when searching for a length that a failing model accepts."""


class PrecisionFallback:
    """A callable that passes float64 inputs unchanged to a function that accepts them, and otherwise as float32.

    Only a call can show the precision of a function, such as one that wraps a float32 module.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.accepts_float64: bool | None = None

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        if self.accepts_float64 or inputs[0].dtype not in FLOAT64_DTYPES:
            return self.function(*inputs, **keywords)
        # The copies come first, because a call that fails may already have modified its inputs.
        rounded = [array.float() if isinstance(array, Tensor) else array.astype(np.float32) for array in inputs]
        if self.accepts_float64 is None:
            with suppress(Exception):
                result = self.function(*inputs, **keywords)
                self.accepts_float64 = True
                return result
        result = self.function(*rounded, **keywords)
        self.accepts_float64 = False
        return result


class ModelCaller:
    """A callable that passes inputs to a model, and returns its prediction as one tensor.

    The inputs are tensors or arrays with the series on their first axis. A model's exception becomes a `FitlightError`.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model = PrecisionFallback(model)
        self.length_argument = next(iter(LENGTH_ARGUMENT_NAMES.intersection(_get_required_arguments(model)[1:])), None)
        self._prediction_key: int | str | None = None
        self._accepted_shapes: set[tuple[int, ...]] = set()

    def __call__(self, *inputs: Any) -> Tensor:
        shape = tuple(inputs[0].shape)
        try:
            result = self._call_model(*inputs)
            if isinstance(result, Mapping | tuple | list):
                if self._prediction_key is None:
                    self._prediction_key = self._find_prediction_key(inputs)
                result = result[self._prediction_key]  # type: ignore[index]
        except FitlightError:
            raise
        except Exception as error:
            advice = "" if shape[1:] in self._accepted_shapes else self._diagnose_shape(inputs)
            raise create_model_error(error, f"an input of shape {list(shape)}", advice) from error
        self._accepted_shapes.add(shape[1:])
        return _convert_output(result, inputs[0].dtype in FLOAT64_DTYPES)

    def _call_model(self, *inputs: Any) -> Any:
        """Return the model's result for `inputs`, passing their lengths if it requires them."""
        keywords = (
            {self.length_argument: torch.full([len(inputs[0])], inputs[0].shape[1])} if self.length_argument else {}
        )
        return self.model(*inputs, **keywords)

    def _find_prediction_key(self, inputs: tuple[Any, ...]) -> int | str:
        """Return the key or index of the prediction in the mapping or sequence that the model returns.

        A candidate has one row for each series. Two batch sizes rule out an axis that has that size by coincidence.
        """
        results = [self._call_model(*(array[[0] * batch_size] for array in inputs)) for batch_size in (2, 3)]
        smaller, items = (dict(result if isinstance(result, Mapping) else enumerate(result)) for result in results)
        names = {key: key for key in items} | dict(enumerate(getattr(results[0], "_fields", ())))
        widths = {}
        for key, value in items.items():
            shapes = zip(_get_nested_shapes(smaller.get(key)), _get_nested_shapes(value), strict=False)
            if series_shapes := [shape for other, shape in shapes if (*other[:1], *shape[:1]) == (2, 3)]:
                widths[key] = min(shape[-1] if len(shape) > 1 else 1 for shape in series_shapes)
        named_keys = [key for key, value in items.items() if names[key] in PREDICTION_KEYS and value is not None]
        keys = [key for key in named_keys or widths if key in widths and hasattr(items[key], "shape")]
        # An unnamed tensor is a hidden state if a narrower output is nested beside it, as in ((mean, scale), hidden).
        if len(keys) != 1 or not (
            named_keys
            or (widths[keys[0]] == min(widths.values()) and not INTERNAL_KEY_PATTERN.search(str(names[keys[0]])))
        ):
            listing = ", ".join(
                f"{names[key]!r}: {list(value.shape) if hasattr(value, 'shape') else type(value).__name__}"
                for key, value in items.items()
            )
            raise FitlightError(
                f"the model returns a {type(results[0]).__name__} without one evident prediction ({listing}): "
                "select it with fitlight.Adapter(net, lambda net, x, measured: net(x)[...])"
            )
        return keys[0]

    def _diagnose_shape(self, inputs: tuple[Any, ...]) -> str:
        """Return advice if the model accepts `inputs` transposed or at another length, or else an empty string."""
        if inputs[0].ndim != 3:
            return ""
        _, step_count, column_count = inputs[0].shape
        if step_count != column_count and self.accepts_inputs([array[:2].swapaxes(1, 2) for array in inputs]):
            return "It accepts [series, feature, time]: if that is its layout, transpose x in an Adapter"
        for length in range(1, MAX_DIAGNOSIS_STEPS + 1):
            resized = [array[:2][:, [step % step_count for step in range(length)]] for array in inputs]
            if length != step_count and self.accepts_inputs(resized):
                return f"It accepts {length} steps, so wrap it in a Window of the size that it needs"
        return ""

    def accepts_inputs(self, inputs: list[Any]) -> bool:
        """Return whether the model runs on `inputs` without raising an exception."""
        with suppress(Exception):
            self._call_model(*inputs)
            return True
        return False


def _get_nested_shapes(value: Any) -> list[tuple[int, ...]]:
    """Return the shapes of the tensors, arrays and distributions in `value`, which may be a nested container."""
    if isinstance(value, Mapping | tuple | list):
        children = value.values() if isinstance(value, Mapping) else value
        return [shape for child in children for shape in _get_nested_shapes(child)]
    return [tuple(getattr(value, "shape", getattr(value, "batch_shape", ())))]


def get_signature_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a function or class, whose annotations may use names that only type checkers import."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def _get_required_arguments(model: Any) -> list[str]:
    """Return the names of the arguments of `model` that have no default, or no names if it has no signature."""
    function = getattr(getattr(model, "_orig_mod", model), "forward", model)
    if schema := getattr(function, "schema", None):  # A TorchScript method has a schema instead of a signature.
        return [
            argument.name
            for argument in schema.arguments
            if argument.name != "self" and not argument.has_default_value()
        ]
    with suppress(TypeError, ValueError):
        return [
            name
            for name, parameter in get_signature_parameters(function).items()
            if parameter.default is parameter.empty
        ]
    return []


def create_model_error(error: Exception, input_description: str, advice: str = "") -> FitlightError:
    """Return a one-line error for a model that raised `error` on the input that `input_description` names."""
    if isinstance(error, IndexError) and not advice:
        advice = "If it uses a feature as an embedding index, declare that feature `categorical`"
    message_lines = str(error).strip().splitlines() or [""]
    return FitlightError(
        f"the model failed on {input_description}: {type(error).__name__}: "
        f"{message_lines[-1].rstrip('.')}. {advice}".strip()
    )


def _convert_output(raw_output: Any, keep_float64: bool = False) -> Tensor:
    """Return a tensor or array `raw_output` as a tensor. A float64 array becomes float32 unless `keep_float64`."""
    if not hasattr(raw_output, "shape"):
        raise FitlightError(f"the model must return one tensor or array, but returned a {type(raw_output).__name__}")
    if isinstance(raw_output, Tensor):
        return raw_output
    output = as_tensor(raw_output)
    return output.float() if output.is_floating_point() and not keep_float64 else output


def get_last_output(raw_output: Any, series_count: int, has_time_axis: bool = False) -> Tensor:
    """Return a copy of a model's outputs at the last step, shaped [series, output], in at least single precision.

    Args:
        raw_output: What the model returned: [series, ...], or [series, time, ...] if `has_time_axis`. Further axes,
            such as a forecast's horizons and channels, are flattened into the output axis.
        series_count: The number of prefixes that the model received.
        has_time_axis: Whether the model returns an output for each step.
    """
    output = _convert_output(raw_output)
    if series_count == 1 and output.shape[:1] != (1,):  # The model has squeezed away a series axis of size 1.
        output = output[None]
    if output.shape[:1] != (series_count,):
        raise FitlightError(
            f"for {series_count} series, the model must return [{series_count}, outputs], "
            f"but returned shape {list(raw_output.shape)}"
        )
    output = output[:, -1] if has_time_axis else output
    return output.reshape(series_count, -1).to(torch.promote_types(output.dtype, torch.float32), copy=True)


def compute_max_difference(outputs: Tensor, expected: Tensor, tolerance: float = 5e-4) -> float:
    """Return the largest absolute difference that exceeds `tolerance` times its output's scale, or 0 if none does.

    The tensors are shaped [..., output]. An output's scale is its largest magnitude in `expected`, plus a margin of at
    most 1 for cancellation. The difference is infinite if the shapes differ, or if only one of two values is finite.
    """
    if outputs.shape != expected.shape:
        return math.inf
    if (outputs := outputs.to(expected)).equal(expected):
        return 0.0
    outputs, expected = (torch.atleast_2d(tensor.detach()).flatten(0, -2) for tensor in (outputs, expected))
    differences = (outputs - expected).abs().nan_to_num(math.inf, math.inf)
    differences.masked_fill_(outputs.isclose(expected, rtol=0, atol=0, equal_nan=True), 0)
    magnitudes = expected.nan_to_num(0, 0, 0).abs().amax(0)
    # With fewer rows, it is likelier that an output is near 0 in all of them by chance.
    margins = (magnitudes * max(10, 1000 ** (1 / len(expected)))).clamp(max=1)
    return float(differences.where(differences > tolerance * (magnitudes + margins), 0).max())
