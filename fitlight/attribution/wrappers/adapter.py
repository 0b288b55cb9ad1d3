"""The wrapper that calls a model through a user-defined function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fitlight.attribution.inference.inference_context import get_module
from fitlight.core.errors import FitlightError


class Adapter(nn.Module):
    """A model with a function that builds its inputs, so that attributions go to measurements, not derived columns.

    A module `net` becomes a submodule, so fitlight manages its eval mode, device and precision.

    Args:
        net: The model: a module, or any other object.
        call: `call(net, x, measured)` returns the prediction. `x` is a [series, time, feature] prefix of the imputed
            measurements, and `measured` is its boolean observation mask. The function may derive columns, restore NaN,
            split off static features, transpose, and select an output. It returns [series, outputs] for the prefix's
            last step, or [series, time, outputs].
        numpy: Whether `call` receives NumPy arrays instead of tensors.

    Example:
        >>> import torch, fitlight
        >>> net = torch.nn.Linear(1, 1)  # It reads a shock index.
        >>> model = fitlight.Adapter(net, lambda net, x, measured: net(x[..., :1] / x[..., 1:]))
        >>> x = 80 + 20 * torch.rand(8, 6, 2)  # [series, time, feature]: heart rate and pressure
        >>> background = fitlight.Background(x, measured="all")
        >>> fitlight.Occlusion(model, background, task="binary", output="logits").attribute(x, measured="all").shape
        torch.Size([8, 6, 2])
    """

    def __init__(self, net: Any, call: Callable[[Any, Any, Any], Any], numpy: bool = False) -> None:
        super().__init__()
        if not callable(call):
            raise FitlightError(f"`call` must be a function of (net, x, measured), got {type(call).__name__}")
        self.net = net
        # If `net` is a bound method, this registers its module as a submodule.
        self.owner = get_module(net) if get_module(net) is not net else None
        self.call = call
        self.numpy = numpy

    def forward(self, x: Any, measured: Any) -> Any:
        """Return the result of `call`, with the 0 or 1 mask `measured` converted to booleans."""
        measured = measured > 0.5
        if self.numpy and isinstance(x, Tensor):
            return self.call(self.net, x.cpu().numpy(), measured.cpu().numpy())
        return self.call(self.net, x, measured)
