"""The `--own.*` options, which build a user-defined model and load its weights."""

import inspect
import pkgutil
import re
import sys
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from fitlight.attribution.executors.selection import unwrap_model
from fitlight.attribution.inference.caller import get_signature_parameters
from fitlight.attribution.likelihoods import Output
from fitlight.attribution.wrappers.adapter import Adapter
from fitlight.attribution.wrappers.recurrent import Recurrent
from fitlight.attribution.wrappers.window import Window
from fitlight.core.errors import FitlightError
from fitlight.core.schema import Task
from fitlight.io.tensor_files import load_tensors


@dataclass(frozen=True)
class UserModel:
    """Your own black box. `--blackbox` names its weights, and `--data.preparation` specifies its preprocessing.

    Args:
        class_path: Its class, as module.Class, or a function of the input. The module may be in the working directory.
        arguments: The constructor's arguments. A Lightning checkpoint's hyperparameters supply those that are omitted.
        task: The prediction task. Required.
        output: The type of its output. Required.
        variance: For regression, the variance of the target, or `predicted`.
        reads_mask: Whether it reads the observation mask: concatenated to the values, or as a second `argument`.
        by_prefix: Explain a non-causal model by its last output on each prefix.
        adapter: A function of (net, x, measured) that calls it, as module.function. See `fitlight.Adapter`.
        rnn: The attribute that holds its nn.GRU, nn.LSTM or nn.RNN, if the recurrent path is not detected.
        head: The attribute, or the attributes in order, that map the RNN's output to the model's.
        encoder: Likewise for the layers before the RNN.
        window: The number of steps that it reads, if that is fixed.
        pad: The padding of a window before the first step: `first`, a number, or null for none.
        flatten: Pass each window as one row.
        numpy: Pass each window, or with an adapter each prefix, as NumPy arrays.
        predictions: A table or .npy file of its saved predictions, which fitlight must reproduce.
    """

    class_path: str | None = None
    arguments: dict[str, Any] | None = None
    task: Task | None = None
    output: Output | None = None
    variance: float | Literal["predicted"] = 1.0
    reads_mask: bool | Literal["argument"] = False
    by_prefix: bool = False
    adapter: str | None = None
    rnn: str | None = None
    head: str | list[str] | None = None
    encoder: str | list[str] | None = None
    window: int | None = None
    pad: Literal["first"] | float | None = "first"
    flatten: bool = False
    numpy: bool = False
    predictions: str | None = None

    @property
    def is_specified(self) -> bool:
        """Whether any option differs from its default."""
        return self != UserModel()

    def build_model_arguments(self, weights_path: str | None) -> dict[str, Any]:
        """Return an explainer's keyword arguments: the wrapped `model`, and how to call and interpret it."""
        if missing := [name for name in ("class_path", "task", "output") if getattr(self, name) is None]:
            raise FitlightError(f"your own model requires {' and '.join(f'--own.{name}' for name in missing)}")
        if self.window is None and (self.flatten or (self.numpy and not self.adapter)):
            raise FitlightError(f"--own.{'flatten' if self.flatten else 'numpy'} requires --own.window")
        if self.adapter and (self.rnn or self.flatten or self.reads_mask):
            raise FitlightError(
                "--own.adapter builds the model's input, so it excludes --own.rnn, --own.flatten and --own.reads_mask"
            )
        if bool(self.rnn) != bool(self.head) or (self.encoder and not self.rnn) or (self.rnn and self.window):
            raise FitlightError(
                "the recurrent path requires both --own.rnn and --own.head, and no --own.window, "
                f"got {self.rnn}, {self.head} and {self.window}"
            )
        model = net = self._instantiate_model(weights_path)
        if self.adapter:
            model = Adapter(net, import_object(self.adapter), self.numpy)
        if self.rnn:
            encoder = _get_layers(net, self.encoder) if self.encoder else None
            # The RNN reads the values and the mask concatenated, even if the model's `forward` takes them separately.
            reference = (lambda x: net(*x.chunk(2, -1))) if self.reads_mask == "argument" else net
            model = Recurrent(
                _get_layers(net, self.rnn), _get_layers(net, self.head or []), encoder, check_against=reference
            )
        elif self.window is not None:
            model = Window(model, self.window, self.pad, self.flatten, self.numpy)
        model, reads_mask = unwrap_model(model, bool(self.reads_mask) if self.rnn else self.reads_mask)
        return {
            "model": model,
            "reads_mask": reads_mask,
            "task": self.task,
            "output": self.output,
            "variance": self.variance,
            "by_prefix": self.by_prefix,
        }

    def _instantiate_model(self, weights_path: str | None) -> Any:
        """Return an instance of `class_path`, or the object itself if it is not a class, with any weights loaded."""
        model = target = import_object(self.class_path or "")
        checkpoint = load_tensors(Path(weights_path).expanduser(), "blackbox") if weights_path else {}
        if not isinstance(checkpoint, dict):
            raise FitlightError(f"{weights_path} is neither a state dict nor a checkpoint")
        if inspect.isclass(target):
            parameters = get_signature_parameters(target)
            accepts_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            hyperparameters = {
                name: value
                for name, value in checkpoint.get("hyper_parameters", {}).items()
                if name in parameters or (accepts_kwargs and not name.startswith("_"))
            }
            try:
                model = target(**{**hyperparameters, **(self.arguments or {})})
            except TypeError as error:
                raise FitlightError(f"could not build {self.class_path} from --own.arguments: {error}") from error
        if not weights_path:
            if inspect.isclass(target) and isinstance(model, nn.Module) and model.state_dict():
                raise FitlightError(f"{self.class_path} would have random weights: pass trained ones as --blackbox")
            return model
        if not isinstance(model, nn.Module):
            raise FitlightError(f"{self.class_path} is not an nn.Module, so it cannot load {weights_path}")
        model_keys = {_strip_wrapper_prefixes(key): key for key in model.state_dict()}
        state_dict = {
            model_keys.get(_strip_wrapper_prefixes(key), key): tensor
            for key, tensor in _find_state_dict(checkpoint, weights_path).items()
        }
        try:
            model.load_state_dict(state_dict)
        except RuntimeError as error:
            raise FitlightError(f"{weights_path} does not match {self.class_path}: {error!s:.400}") from error
        return model.eval()


def import_object(qualified_name: str) -> Any:
    """Return the class or function `module.name`. The working directory is appended to `sys.path` first."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(qualified_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FitlightError(f"could not import {qualified_name} from {Path.cwd()}: {error}") from error


def _strip_wrapper_prefixes(key: str) -> str:
    """Return a state dict key without the prefixes that `DataParallel` and `torch.compile` add."""
    return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))


def _is_state_dict(entry: object) -> bool:
    """Return whether `entry` is a non-empty dict of tensors with string keys."""
    return (
        isinstance(entry, dict)
        and bool(entry)
        and all(isinstance(key, str) and isinstance(value, Tensor) for key, value in entry.items())
    )


def _find_state_dict(checkpoint: dict[Any, Any], path: str) -> dict[str, Tensor]:
    """Return `checkpoint` if it is a state dict, or else its only such entry. The conventional keys take precedence."""
    if _is_state_dict(checkpoint) or not checkpoint:
        return checkpoint
    keys = [key for key, entry in checkpoint.items() if _is_state_dict(entry)]
    keys = [key for key in ("state_dict", "model_state_dict") if key in keys][:1] or keys
    if len(keys) != 1:
        ambiguity = f"several state dicts ({', '.join(map(str, keys))}): save only the one to explain"
        raise FitlightError(f"{path} holds {ambiguity if keys else 'no state dict, at the top level or under a key'}")
    return checkpoint[keys[0]]


def _get_layers(model: object, names: str | list[str]) -> Any:
    """Return the attribute of `model` with this dotted name, or for a list of names an `nn.Sequential` of them."""
    try:
        if isinstance(names, str):
            return attrgetter(names)(model)
        return nn.Sequential(*(attrgetter(name)(model) for name in names))
    except (AttributeError, TypeError) as error:
        raise FitlightError(f"{names} must name layers of {type(model).__name__}: {error}") from error
