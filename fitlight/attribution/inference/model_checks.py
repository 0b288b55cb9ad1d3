"""Checks that apply to every model type: it is a pure function of each series, and returns the declared output type."""

import itertools
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from fitlight.attribution.inference.caller import compute_max_difference
from fitlight.attribution.inference.dispatch import DispatchMode
from fitlight.core.errors import FitlightError

ACTIVATION_BY_OPERATION = {
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "special_expit": "sigmoid",
    "softmax": "softmax",
    "_softmax": "softmax",
}
"""The torch operations that convert logits to probabilities, and their names in error messages."""
SAME_SHAPE_TOLERANCE = 1e-5
"""The tolerance between calls on inputs of one shape, which run the same kernels and so round alike."""
RANDOM_MODEL_REPEATS = 64
"""The number of repeated calls of a model that draws random numbers. Dropout at a low rate changes few of them."""
INPUT_FACTORS = (-1, 10, -10, 1000, -1000)
"""The factors by which inputs are scaled to drive a logit out of [0, 1]."""


@contextmanager
def forbid_buffer_updates() -> Iterator[None]:
    """Restore the buffers and raise `FitlightError` if a module in training mode updates them inside the block.

    `inference_context` cannot put a module in eval mode if a plain function hides it.
    """
    thread_id = threading.get_ident()
    snapshots: dict[Tensor, tuple[nn.Module, Tensor]] = {}

    def snapshot_buffers(module: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread_id and getattr(module, "training", False):
            for buffer in module.buffers(recurse=isinstance(module, torch.jit.ScriptModule)):
                snapshots.setdefault(buffer, (module, buffer.clone()))

    try:
        with register_module_forward_pre_hook(snapshot_buffers):
            yield
    finally:
        updated_modules = [
            module
            for buffer, (module, snapshot) in snapshots.items()
            if not buffer.allclose(snapshot, rtol=0, atol=0, equal_nan=True)
        ]
        if updated_modules:
            for buffer, (_, snapshot) in snapshots.items():
                buffer.copy_(snapshot)
            raise FitlightError(
                f"the model's {type(updated_modules[0]).__name__} is in training mode: call its eval(), or pass the "
                "module itself, alone or in an Adapter, so that fitlight can"
            )


def check_pure_function(predict: Callable[[Tensor], Tensor], x: Tensor, expected: Mapping[int, Tensor]) -> None:
    """Raise `FitlightError` if a series' outputs depend on random numbers, on earlier calls, or on its batch.

    Args:
        predict: Returns the model's [series, step, output] outputs for [series, time, column] inputs.
        x: The inputs of at least two series.
        expected: Earlier results of `predict` for prefixes of `x`, by length. The effect of a stale state decays, so
            they must cover the first step.
    """

    def compute_difference(rows: list[int], compared_rows: list[int], length: int) -> float:
        """Return the change of `compared_rows` in a batch of the series `rows`."""
        outputs = predict(x[rows, :length])[compared_rows]
        return compute_max_difference(outputs, expected[length][compared_rows], SAME_SHAPE_TOLERANCE)

    all_rows = list(range(len(x)))
    random_state = _get_random_state(x.device)
    # A series keeps its row and the batch its shape, while copies of it replace the other series.
    difference = max(compute_difference([row] * len(x), [row], length) for length in expected for row in (0, -1))
    is_random = _get_random_state(x.device) != random_state
    lengths = [*expected, *[min(expected)] * RANDOM_MODEL_REPEATS]
    if is_random and any(compute_difference(all_rows, all_rows, length) for length in lengths):
        raise FitlightError(
            "the model returns different outputs for the same input: is dropout on? Put it in eval mode"
        )
    for length, rows in itertools.product(expected if difference else (), (all_rows[::-1], all_rows)):
        predict(x[rows, :length])  # A model may retain only its previous call.
        if compute_difference(all_rows, all_rows, length):
            raise FitlightError(
                "the model's outputs depend on its earlier calls: it must keep no state between calls, such as a "
                "hidden state or its own random generator. Reset that state at the start of each call"
            )
    length = max(expected)
    if difference := difference or compute_max_difference(predict(x[1:, :length].clone()), expected[length][1:]):
        raise FitlightError(
            f"a series' output depends on the others in its batch, by {difference:.3g}: the model must read "
            "[series, time, feature] and compute no statistic across series, with any batch norm in eval mode"
        )


def _get_random_state(device: torch.device) -> tuple[object, ...]:
    """Return a comparable copy of the states of torch's, NumPy's and Python's global random generators."""
    states = [torch.get_rng_state()]
    if device.type == "cuda" and torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state(device))
    _, numpy_keys, *numpy_position = np.random.get_state()
    return *(state.numpy().tobytes() for state in states), bytes(numpy_keys), numpy_position, random.getstate()


class ActivationRecorder(DispatchMode):
    """A dispatch mode that records the name and the result of every sigmoid and softmax."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[str, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if activation := ACTIVATION_BY_OPERATION.get(func.overloadpacket.__name__):
            self.results.append((activation, result.clone()))
        return result


class ExportRecorder(TorchFunctionMode):
    """A function mode that records every floating-point tensor that is converted to an array or a list."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__) and args[0].is_floating_point():
            self.tensors.append(args[0])
        return func(*args, **(kwargs or {}))


def check_returns_logits(compute_outputs: Callable[[float], Tensor]) -> None:
    """Raise `FitlightError` if the model returns probabilities.

    Args:
        compute_outputs: Returns the model's [row, output] outputs for a probe whose values are scaled by a factor.
    """
    outputs = compute_outputs(1)
    # Logits may also lie in [0, 1], so the range can only rule probabilities out.
    if not (outputs.min() >= 0 and outputs.max() <= 1):
        return
    with ExportRecorder() as exports, ActivationRecorder() as recorder:
        outputs = compute_outputs(1)
    final_activations = [name for name, result in recorder.results if torch.isin(outputs, result.to(outputs)).all()]
    if outputs.shape[1] > 1 and len(outputs.unique(dim=0)) > 1 and (outputs.sum(1) - 1).abs().max() < 1e-5:
        final_activations.append("softmax")
    if final_activations and len(outputs.unique()) > 1:
        raise FitlightError(
            f'the model ends in a {final_activations[-1]}, so it does not return logits: declare output="probabilities"'
        )
    if exports.tensors and not any(torch.isin(outputs, tensor.to(outputs)).all() for tensor in exports.tensors):
        # The last operations ran outside torch, so only the outputs on extreme inputs can show a bound.
        for factor in INPUT_FACTORS:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):  # The inputs may be invalid.
                outputs = torch.cat([outputs, compute_outputs(factor)])
        low, high = outputs[~outputs.isnan()].aminmax()
        if 0 <= low < high <= 1:
            raise FitlightError(
                "the model's outputs stay between 0 and 1 even for extreme inputs, so they are not logits: "
                'declare output="probabilities"'
            )
