"""The wrapper of a model that reads a fixed number of steps."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fitlight.attribution.inference.caller import ModelCaller, get_last_output
from fitlight.attribution.inference.inference_context import get_module
from fitlight.core.errors import FitlightError


class Window(nn.Module):
    """A model that reads only the last `size` steps, so that explaining it takes time linear in the length.

    Args:
        model: Any callable from [series, size, feature] to [series, outputs], or an `Adapter`. Further axes, such as a
            forecast's horizons and channels, are flattened into the outputs.
        size: The window's length, in steps.
        pad: The padding before a series' first step: `"first"` for copies of that step, or a number in the model's
            units. With None, the first windows are shorter.
        flatten: Whether the model receives [series, size × feature], oldest step first, as scikit-learn expects.
        numpy: Whether the model receives NumPy arrays instead of tensors.

    Example:
        >>> import torch, fitlight
        >>> window = fitlight.Window(torch.nn.Linear(4 * 3, 1), size=4, flatten=True)
        >>> window(torch.randn(8, 2, 3)).shape  # [series, steps so far, feature] to [series, outputs]
        torch.Size([8, 1])
    """

    def __init__(
        self,
        model: Callable[..., Any],
        size: int,
        pad: Literal["first"] | float | None = "first",
        flatten: bool = False,
        numpy: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(size, int) or size < 1 or (isinstance(pad, str) and pad != "first"):
            raise FitlightError(
                f'Window needs an integer `size` of at least 1, and "first", a number or None as `pad`: '
                f"got {size=}, {pad=}"
            )
        self.model = model
        # If `model` is a bound method, this registers its module as a submodule.
        self.owner = get_module(model)
        self.size = size
        self.pad = pad
        self.flatten = flatten
        self.numpy = numpy
        self._caller = ModelCaller(model)
        self._has_time_axis: bool | None = False if flatten else None

    def forward(self, *prefixes: Tensor) -> Tensor:
        """Return the outputs for the last window, shaped [series, outputs].

        Args:
            *prefixes: The [series, time, feature] values, and then the mask if the model takes it as a second argument.
        """
        pads = (self.pad, 0 if isinstance(self.pad, int | float) else self.pad)  # Constant padding is unmeasured.
        windows = list(map(self._extract_window, prefixes, pads, strict=False))
        if self._has_time_axis is None:
            self._has_time_axis = self._detect_time_axis(windows)
        return get_last_output(self._caller(*windows), len(windows[0]), self._has_time_axis and windows[0].shape[1] > 1)

    def _detect_time_axis(self, windows: list[Any]) -> bool:
        """Return whether the model has an output for each step.

        Two input lengths are tried, because a forecast may have as many horizons as the window has steps.
        """

        def preserves_length(length: int) -> bool:
            resized = [window[[0, 0]][:, [-1] * length] for window in windows]
            return self._caller.accepts_inputs(resized) and self._caller(*resized).shape[1:2] == (length,)

        return (
            self.size > 1
            and preserves_length(self.size)
            and (preserves_length(self.size + 1) or (self.size > 2 and preserves_length(self.size - 1)))
        )

    def _extract_window(self, prefix: Tensor, pad: str | float | None) -> Any:
        """Return the last `size` steps of `prefix`, padded with `pad`, in the layout and type that the model takes."""
        window = prefix[:, -self.size :]
        if pad is not None and (missing_steps := self.size - window.shape[1]):
            padding = window[:, :1].expand(-1, missing_steps, -1)
            window = torch.cat([padding if isinstance(pad, str) else torch.full_like(padding, pad), window], 1)
        window = window.flatten(1) if self.flatten else window
        return window.cpu().numpy() if self.numpy else window
