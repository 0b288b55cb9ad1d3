"""Dynamask (Crabbé and van der Schaar, ICML 2021)."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.scheduler import MethodCost
from fitlight.attribution.inference.inference_context import gradient_context
from fitlight.attribution.methods.bases import BackgroundMethod, build_output_agnostic_arrays
from fitlight.attribution.settings import Proportion, Range
from fitlight.core.imputation import find_last_measured

Perturbation = Literal["blur", "average", "previous"]
BLUR_RADIUS_STEPS = 3
"""The radius of the blur kernel, whose standard deviation is at most one step."""
AREA_WEIGHT_RANGE = (0.1, 10.0)
"""The initial and final weight of the area penalty, as in the paper's State experiment."""
LEARNING_RATE = 0.05


def perturb_values(forward: ForwardPass, mask: Tensor, perturbation: Perturbation) -> Tensor:
    """Return x with each measurement and its forward-filled copies perturbed: fully where `mask` is 0, not where 1."""
    x = forward.x
    valid = forward.batch.valid[..., None].to(x)
    if perturbation == "blur":
        padding = (0, 0, BLUR_RADIUS_STEPS, BLUR_RADIUS_STEPS)
        windows = F.pad(x, padding).unfold(1, 2 * BLUR_RADIUS_STEPS + 1, 1)
        window_valid = F.pad(valid, padding).unfold(1, 2 * BLUR_RADIUS_STEPS + 1, 1)
        distance = torch.arange(-BLUR_RADIUS_STEPS, BLUR_RADIUS_STEPS + 1).to(x) / (1.001 - mask)[..., None]
        weights = (-0.5 * distance.square()).clamp(min=-30).exp() * window_valid
        delta = (weights * (windows - x[..., None])).sum(-1) / weights.sum(-1).clamp(min=1e-6)
    elif perturbation == "average":
        delta = (1 - mask) * ((x * valid).sum(1, keepdim=True) / valid.sum(1, keepdim=True) - x)
    else:  # The previous value is the perturbed one, so consecutive masked values repeat the last unmasked value.
        perturbed = [x[:, 0]]
        for value, weight in zip(x.unbind(1), (mask * forward.perturbable).unbind(1), strict=True):
            perturbed.append(perturbed[-1].lerp(value, weight))
        delta = torch.stack(perturbed[1:], 1) - x
    return x + (delta * forward.perturbable).gather(1, forward.source_steps.clamp(min=0)) * (forward.source_steps >= 0)


def compute_error_scale(forward: ForwardPass) -> Tensor:
    """Return the divisor of the KL error, shaped [series, time, term].

    It is 1, except for regression, where it makes the error relative to the variance of the series' predictions.
    Otherwise the trade-off between error and area would depend on the units of the output.
    """
    if forward.likelihood.task != "regression":
        return torch.ones_like(forward.shift)[..., None]
    prediction = forward.prediction.where(forward.batch.valid[..., None], torch.nan)
    variance = (prediction - prediction.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True)
    return (variance / forward.distribution[..., 1]).where(variance > 0, 1)


def compute_area_penalty(mask: Tensor, perturbable: Tensor, area: float) -> Tensor:
    """Return the elementwise squared distance from `mask` to the nearest mask that covers exactly `area`."""
    keep_count = (area * perturbable.sum((1, 2), keepdim=True).clamp(min=1)).ceil()
    sorted_mask = mask.detach().where(perturbable, -1).flatten(1).sort(descending=True).values
    threshold = sorted_mask.gather(1, keep_count[:, 0].long() - 1)[..., None]
    # Values that tie at the threshold split the remaining area equally.
    is_above = (mask > threshold) & perturbable
    is_tied = (mask == threshold) & perturbable
    remainder = keep_count - is_above.sum((1, 2), keepdim=True)
    return (mask - is_above.float() - is_tied * remainder / is_tied.sum((1, 2), keepdim=True).clamp(min=1)).square()


@dataclass(eq=False, kw_only=True)
class DynamaskMethod(BackgroundMethod):
    """For each series, a mask in [0, 1] of a given area, fitted so that the values it keeps preserve all predictions.

    The loss is the mean KL divergence of the predictions, plus the distance of the sorted mask from one of exactly that
    area. Crabbé and van der Schaar, ICML 2021.

    Args:
        area: The fraction of the measurements that the mask should cover.
        epochs: The number of optimiser steps.
        perturbation: The replacement of a masked value: a `blur` of its neighbours, the series' `average`, or the
            `previous` value.
        deletion: Whether to find the values whose removal changes the predictions, not those that preserve them.
        smoothness: The weight of the penalty on changes of the mask over time.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.Dynamask(model, background, task="binary", output="logits", epochs=5)
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "dynamask"
    causal = by_output = False
    needs_gradients = True
    cost = MethodCost(backpropagates=True)

    area: Proportion = 0.03
    epochs: Annotated[int, Range(1, 100_000)] = 50
    perturbation: Perturbation = "previous"
    deletion: bool = False
    smoothness: Annotated[float, Range(0)] = 0.1

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        cached = forward.cached_pass
        valid = forward.batch.valid
        mask = torch.full_like(forward.x, 0.5, requires_grad=True)
        optimiser = torch.optim.Adam([mask], LEARNING_RATE, eps=1e-4)
        step_masks = [valid]
        if cached.is_stateless:  # A stateless model is differentiated a few steps at a time, to bound the memory.
            steps = torch.arange(valid.shape[1], device=valid.device)
            step_masks = [
                valid & (steps >= run.start) & (steps < run.stop) for run in cached.scheduler.split_steps(*valid.shape)
            ]
        error_scale = compute_error_scale(forward)
        with gradient_context(self.name):
            for area_weight in np.geomspace(*AREA_WEIGHT_RANGE, self.epochs).tolist():
                optimiser.zero_grad()
                self._compute_penalty(forward, mask, area_weight).backward()
                values = perturb_values(forward, 1 - mask if self.deletion else mask, self.perturbation)
                inputs = cached.inputs.index_copy(2, cached.columns, values.detach()).requires_grad_()
                for step_mask in step_masks:
                    distribution = self.likelihood.to_distribution(cached.run_series(inputs, step_mask)[step_mask])
                    divergences = self.likelihood.compute_kl(forward.distribution[step_mask], distribution)
                    error = (divergences / error_scale[step_mask]).sum()
                    (-error if self.deletion else error).backward(inputs=[inputs])
                assert inputs.grad is not None
                values.backward(inputs.grad.index_select(2, cached.columns), inputs=[mask])
                optimiser.step()
                mask.data.clamp_(0, 1)
        return build_output_agnostic_arrays(forward, mask.detach())

    def _compute_penalty(self, forward: ForwardPass, mask: Tensor, area_weight: float) -> Tensor:
        """Return the sum of the area and smoothness penalties.

        Each series contributes its mean over its measurements times its length, because the error is summed over steps.
        """
        filled_mask = mask.gather(1, find_last_measured(forward.measured).clamp(min=0))
        variation = filled_mask.diff(dim=1, prepend=filled_mask[:, :1]).abs()
        penalty = area_weight * compute_area_penalty(mask, forward.perturbable, self.area) + self.smoothness * variation
        penalty = penalty * forward.perturbable / forward.perturbable.sum((1, 2), keepdim=True).clamp(min=1)
        return (penalty.sum((1, 2)) * forward.batch.lengths).sum()
