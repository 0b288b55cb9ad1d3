"""The `Forecaster` protocol, and the forecasters that need no training."""

import torch
from torch import Tensor, nn

from fitlight.core.errors import FitlightError
from fitlight.core.imputation import find_last_measured, forward_fill, get_previous_values
from fitlight.core.statistics import FeatureStatistics
from fitlight.nn.gaussians import Gaussians


class Forecaster(nn.Module):
    """A model of each step's distribution given the earlier steps. Subclass it to give FIT a custom generator.

    `encode` reads whole series once, and `forward` converts any rows of the result to distributions. Only the methods
    that run one step at a time need `advance`: `FITForecast`, `WinIT` and the `Monitor`. The explainer runs a copy of
    the module, in eval mode and double precision, on the model's device, and from several threads concurrently.

    Args:
        statistics: The features' names and properties: `Background(x_train, measured=...).statistics`.
        components: The number of Gaussians that `forward` returns for each row.
        rank: The number of rows of their `factor`.

    Example:
        >>> import torch, fitlight
        >>> class Drift(fitlight.Forecaster):
        ...     def encode(self, x, measured):
        ...         return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)
        ...     def advance(self, hidden, x, measured, context):
        ...         return x
        ...     def forward(self, hidden):
        ...         return fitlight.Gaussians.independent(0.9 * hidden, torch.ones_like(hidden))
        >>> x = torch.randn(8, 6, 3)
        >>> generator = Drift(fitlight.Background(x, measured="all").statistics)
        >>> explainer = fitlight.FIT(lambda x: x[:, -1, 0], generator, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    is_point = False
    """Whether forecasts have zero variance, so that one sample suffices and conditioning has no effect."""
    hidden_size = 64
    """The approximate width of the hidden state, for memory planning."""

    def __init__(self, statistics: FeatureStatistics, components: int = 1, rank: int = 0) -> None:
        super().__init__()
        self.statistics = statistics
        self.components = components
        self.rank = rank

    def encode(self, x: Tensor, measured: Tensor) -> Tensor:
        """Return the hidden states, shaped [series, time, width].

        The state at step t depends only on the steps before t and on the context features at t.

        Args:
            x: [series, time, feature], with both dynamic and context features.
            measured: The observation mask, shaped like `x`.
        """
        raise NotImplementedError

    def advance(self, hidden: Tensor, x: Tensor, measured: Tensor, context: Tensor) -> Tensor:
        """Return the hidden state that `encode` would give for the next step, shaped [row, width].

        Args:
            hidden: The current step's hidden state.
            x: The current step's values of the dynamic features.
            measured: The observation mask of `x`.
            context: The next step's values of the context features.
        """
        raise FitlightError(f"this method forecasts one step at a time, so {type(self).__name__} needs an `advance`")

    def forward(self, hidden: Tensor) -> Gaussians:
        """Convert [row, width] hidden states to distributions over the dynamic (non-context) features."""
        raise NotImplementedError

    def predict_mean(self, hidden: Tensor) -> Tensor:
        """Return the means of the distributions that `forward` returns, shaped [row, feature]."""
        gaussians = self(hidden)
        return (gaussians.log_weights.exp()[:, None] @ gaussians.mean)[:, 0]


class CarryForward(Forecaster):
    """A point forecast of each feature's previous value. At the first step, the forecast is the observed value."""

    is_point = True

    def encode(self, x: Tensor, measured: Tensor) -> Tensor:
        previous = get_previous_values(x, measured)[..., self.statistics.dynamic]
        return torch.cat([previous, lag_one_step(find_last_measured(measured) >= 0)[..., self.statistics.dynamic]], -1)

    def advance(self, hidden: Tensor, x: Tensor, measured: Tensor, context: Tensor) -> Tensor:
        previous, was_measured = hidden.chunk(2, -1)
        return torch.cat([x.where(measured | (was_measured == 0), previous), measured | (was_measured > 0)], -1)

    def forward(self, hidden: Tensor) -> Gaussians:
        previous, _ = hidden.chunk(2, -1)
        return Gaussians.independent(previous, torch.zeros_like(previous))


class Mean(Forecaster):
    """A point forecast of each feature's training mean."""

    is_point = True

    def encode(self, x: Tensor, measured: Tensor) -> Tensor:
        return x.new_tensor(self.statistics.mean)[self.statistics.dynamic].expand(*x.shape[:2], -1)

    def advance(self, hidden: Tensor, x: Tensor, measured: Tensor, context: Tensor) -> Tensor:
        return hidden

    def forward(self, hidden: Tensor) -> Gaussians:
        return Gaussians.independent(hidden, torch.zeros_like(hidden))


class RandomWalk(Forecaster):
    """The reference forecast: independent Gaussian steps from the last measurement, or the marginal before any."""

    def encode(self, x: Tensor, measured: Tensor) -> Tensor:
        was_measured = lag_one_step(find_last_measured(measured) >= 0)
        mean = lag_one_step(forward_fill(x, measured)).where(was_measured, x.new_tensor(self.statistics.mean))
        scale = x.new_tensor(self.statistics.step_size).where(was_measured, x.new_tensor(self.statistics.scale))
        return torch.cat([mean[..., self.statistics.dynamic], scale[..., self.statistics.dynamic]], -1)

    def forward(self, hidden: Tensor) -> Gaussians:
        return Gaussians.independent(*hidden.chunk(2, -1))


def lag_one_step(x: Tensor) -> Tensor:
    """Shift [series, time, feature] `x` one step later, and fill the first step with zeros."""
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)
