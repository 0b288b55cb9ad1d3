"""The device, precision and modes in which a user's model runs."""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fitlight.core.errors import FitlightError
from fitlight.core.series import Series


def get_module(model: object) -> nn.Module | None:
    """Return `model` if it is a module, its module if it is a bound method of one, and otherwise None."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else None


def get_first_weight(model: object) -> Tensor | None:
    """Return the first floating-point parameter, which shows the model's device and precision.

    A function or a plain object has none, and cannot be moved to another device.
    """
    module = get_module(model)
    return None if module is None else next((p for p in module.parameters() if p.is_floating_point()), None)


def check_device(device: torch.device) -> None:
    """Raise `FitlightError` if `device` does not support double precision."""
    if device.type == "mps":
        raise FitlightError(
            'Apple\'s GPU lacks the double precision that explaining needs: use model.cpu(), or accelerator="cpu"'
        )


def move_to_model_device(batch: Series, model: object) -> Series:
    """Return `batch` on the device and in the dtype of the model's weights, or unchanged if it has none."""
    weight = get_first_weight(model)
    check_device((batch.values if weight is None else weight).device)
    if weight is None:
        return batch
    if weight.element_size() < 4:
        raise FitlightError(
            f"the model is in {weight.dtype}, whose rounding error would dominate the scores: use model.float()"
        )
    return replace(batch, values=batch.values.to(weight.dtype)).to(weight.device)


@contextmanager
def inference_context(model: object) -> Iterator[None]:
    """Run the block in eval mode, without gradients or reduced precision, and then restore each submodule's mode."""
    module = get_module(model)
    was_training = (
        {}
        if module is None
        else {submodule: submodule.training for submodule in module.modules() if hasattr(submodule, "training")}
    )
    # A compiled module would be recompiled for each shape. None exists unless the compiler has been imported.
    force_eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    try:
        if module is not None and any(was_training.values()):
            _set_eval_mode(module)
        with (
            force_eager,
            disable_tf32(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        for submodule, training in was_training.items():
            if submodule.training != training:
                submodule.training = training


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32, which cuDNN uses by default. Its 10-bit mantissa fails model validation and masks small scores.

    Torch has a legacy API and a per-operation API for this, and refuses to read the legacy flags unless the two agree.
    Both are therefore set.
    """
    backends: Any = torch.backends
    restore_flags = _save_precision_flags()
    matmul_precision, allow_tf32 = "highest", True
    cudnn_operations = (backends.cudnn.conv, backends.cudnn.rnn)
    mkldnn_operations = (backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul)
    try:
        for operation in (*cudnn_operations, *mkldnn_operations, backends.cuda.matmul):
            operation.fp32_precision = "ieee"
        # The legacy flags may have been unreadable. Now only `allow_tf32` can be, and only if it is true.
        matmul_precision = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            allow_tf32 = backends.cudnn.allow_tf32
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        for operation in cudnn_operations:  # The legacy setter has reset them.
            operation.fp32_precision = "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        backends.cudnn.allow_tf32 = allow_tf32
        restore_flags()


def _save_precision_flags() -> Callable[[], None]:
    """Return a function that restores the `fp32_precision` flags as they are stored.

    Reading a flag resolves its inheritance, so writing the result back would stop it from following its parent.
    """
    backends: Any = torch.backends
    if hasattr(backends, "_get_fp32_precision_state"):
        return partial(backends._set_fp32_precision_state, backends._get_fp32_precision_state())
    # An older torch shows a flag's stored value only while its parents are unset.
    precisions = {}
    for key in [("generic", "all"), *itertools.product(("cuda", "mkldnn"), ("all", "conv", "rnn", "matmul"))]:
        precisions[key] = torch._C._get_fp32_precision_getter(*key)
        torch._C._set_fp32_precision_setter(*key, "none")

    def restore_flags() -> None:
        for (backend, operation), precision in precisions.items():
            torch._C._set_fp32_precision_setter(backend, operation, precision)

    restore_flags()
    return restore_flags


def _set_eval_mode(module: nn.Module) -> None:
    """Put `module` in eval mode, except for exported submodules, whose mode is fixed and whose `eval()` raises."""
    try:
        module.eval()
    except NotImplementedError:
        for child in module.children():
            _set_eval_mode(child)


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Disable cuDNN, which does not support an RNN's backward pass in eval mode."""
    was_enabled = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = False
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextmanager
def gradient_context(method_name: str, seed: int = 0) -> Iterator[None]:
    """Enable gradients and seed NumPy's global generator for Captum, and then restore the global random states.

    A `RuntimeError` in the block becomes a `FitlightError` that names `method_name`.
    """
    numpy_state = np.random.get_state()
    try:
        np.random.seed(np.random.SeedSequence(seed).generate_state(1))
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            disable_cudnn(),
            torch.random.fork_rng([]),
            torch.enable_grad(),
        ):
            yield
    except RuntimeError as error:
        raise FitlightError(f"{method_name} could not differentiate the model: {error}") from error
    finally:
        np.random.set_state(numpy_state)
