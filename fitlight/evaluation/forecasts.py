"""Scoring a generator's forecast of each measurement, by that feature's marginal mixture of Gaussians."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fitlight.nn.gaussians import Gaussians

MIN_SCALE = 1e-9


class Marginals(NamedTuple):
    """A univariate mixture of Gaussians for each measurement. All fields are [measurement, component]."""

    weights: Tensor
    mean: Tensor
    scale: Tensor

    @classmethod
    def from_gaussians(cls, gaussians: Gaussians, is_selected: Tensor) -> Self:
        """Return the marginals of `gaussians` where the [row, feature] booleans `is_selected` are true."""
        weights = gaussians.log_weights.exp()[is_selected.nonzero()[:, 0]]
        return cls(
            weights, gaussians.mean.mT[is_selected], gaussians.variance().mT[is_selected].sqrt().clamp(min=MIN_SCALE)
        )

    def compute_cdf(self, x: Tensor) -> Tensor:
        """Return the cumulative probability of [measurement] `x`. It is uniform if the forecasts are calibrated."""
        return (self.weights * torch.special.ndtr((x[:, None] - self.mean) / self.scale)).sum(1)

    def compute_quantile(self, level: float) -> Tensor:
        """Return the quantile at `level`, found by bisection, shaped [measurement]."""
        low = (self.mean - 6 * self.scale).amin(1)
        high = (self.mean + 6 * self.scale).amax(1)
        for _ in range(30):
            middle = (low + high) / 2
            is_too_low = self.compute_cdf(middle) < level
            low = middle.where(is_too_low, low)
            high = high.where(is_too_low, middle)
        return middle

    def compute_crps(self, x: Tensor) -> Tensor:
        """Return the continuous ranked probability score of [measurement] `x`.

        It is E|X − x| − E|X − X′| / 2, in closed form (Grimit et al., 2006).

        Example:
            >>> standard = Marginals(torch.ones(1, 1), torch.zeros(1, 1), torch.ones(1, 1))
            >>> round(standard.compute_crps(torch.zeros(1)).item(), 4)
            0.2337
        """
        errors = self.weights * _compute_folded_mean(self.mean - x[:, None], self.scale)
        distances = _compute_folded_mean(
            self.mean[:, None] - self.mean[..., None], self.scale[:, None].hypot(self.scale[..., None])
        )
        return errors.sum(1) - (self.weights[:, None] * self.weights[..., None] * distances).sum((1, 2)) / 2


def _compute_folded_mean(mean: Tensor, scale: Tensor) -> Tensor:
    """Return E|X| for a Gaussian X."""
    z_score = mean / scale
    return scale * math.sqrt(2 / math.pi) * (-z_score.square() / 2).exp() + mean * (z_score / math.sqrt(2)).erf()
