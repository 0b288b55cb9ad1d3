"""Selection and creation of the executor for a model."""

from typing import Any, Protocol, runtime_checkable

from torch import nn

from fitlight.attribution.executors.base import Executor, ReadsMask
from fitlight.attribution.executors.prefix import PrefixExecutor, WindowExecutor
from fitlight.attribution.executors.recurrent import RecurrentExecutor
from fitlight.attribution.executors.stateful import StatefulExecutor
from fitlight.attribution.executors.traced.executor import TracedExecutor
from fitlight.attribution.inference.inference_context import inference_context
from fitlight.attribution.inference.model_checks import forbid_buffer_updates
from fitlight.attribution.wrappers.adapter import Adapter
from fitlight.attribution.wrappers.recurrent import Recurrent
from fitlight.attribution.wrappers.stateful import Stateful
from fitlight.attribution.wrappers.window import Window
from fitlight.core.errors import FitlightError
from fitlight.core.series import Series


@runtime_checkable
class NetworkProvider(Protocol):
    """A model that supplies the network to explain in its place, as the built-in Lightning models do."""

    def get_explainable_network(self) -> tuple[nn.Module, bool]:
        """Return the network to explain, and whether it reads the observation mask."""


def unwrap_model(model: Any, reads_mask: ReadsMask) -> tuple[Any, ReadsMask]:
    """Return the model to run, and how it reads the mask. A `NetworkProvider` or `Adapter` overrides `reads_mask`."""
    # `torch.compile` forwards attributes to `_orig_mod` through `__getattr__`, which a protocol check does not call.
    if isinstance(getattr(model, "_orig_mod", model), NetworkProvider):
        return model.get_explainable_network()
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module, reads_mask)
    inner_model = model.model if isinstance(model, Window) else model
    return model, "argument" if isinstance(inner_model, Adapter) else reads_mask


def select_executor_class(model: Any, reads_mask: ReadsMask = False, disable_tracing: bool = False) -> type[Executor]:
    """Return the fastest executor class that supports `model`, other than `TracedExecutor` if `disable_tracing`."""
    executor_class: type[Executor]
    if isinstance(model, Recurrent):
        executor_class = RecurrentExecutor
    elif isinstance(model, Window):
        executor_class = WindowExecutor
    elif isinstance(model, Stateful) and callable(model.initial_state) and callable(model.step):
        executor_class = StatefulExecutor
    elif callable(model):
        executor_class = PrefixExecutor if disable_tracing else TracedExecutor
    else:
        raise FitlightError(f"the model must be callable, or have initial_state and step: got {type(model).__name__}")
    if reads_mask not in (False, True) and not (
        reads_mask == "argument" and issubclass(executor_class, PrefixExecutor)
    ):
        raise FitlightError(
            f'`reads_mask` must be False, True or, unless the model is Recurrent or Stateful, "argument": '
            f"got {reads_mask!r}"
        )
    return executor_class


def create_executor(
    model: Any, batch: Series, reads_mask: ReadsMask, by_prefix: bool, returns_logits: bool, live: bool = False
) -> Executor:
    """Return an executor of `model`, validated on `batch`.

    Args:
        model: A model that `unwrap_model` has returned.
        batch: A batch on the model's device.
        reads_mask: Whether and how the model reads the observation mask.
        by_prefix: Whether a non-causal model is explained by its last output on each prefix.
        returns_logits: Whether the model is declared to return logits. If so, that is checked.
        live: Whether the executor must be able to continue from a state, as a monitor needs.
    """
    with inference_context(model), forbid_buffer_updates():
        executor = select_executor_class(model, reads_mask, by_prefix or live)(model, batch, reads_mask, by_prefix)
        if returns_logits:
            executor.check_returns_logits()
    return executor
