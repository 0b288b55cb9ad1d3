"""Likelihoods: predictive distributions from model outputs, their mixtures, and the divergences between them."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Task

Output = Literal["logits", "probabilities", "values"]
Variance = float | Literal["predicted"]
MIN_PROBABILITY = 1e-7
"""The distance from 0 and 1 to which a model's probabilities are clamped."""
MAX_PROBABILITY_SUM_ERROR = 1e-3
"""The tolerance within which class probabilities must sum to 1."""


@dataclass(frozen=True)
class Likelihood:
    """A family of predictive distributions.

    A distribution is a tensor shaped [..., term, parameter], whose terms are independent. The default methods are for
    discrete families, whose parameters are log probabilities.
    """

    task: Task
    output: Output
    negligible_divergence = 1e-5
    """The divergence, in nats, below which adaptive sampling adds no draws."""

    def check_outputs(self, outputs: Tensor) -> None:
        """Raise `FitlightError` if [row, output] model `outputs` contradict `task` and `output`."""
        if not outputs.isfinite().all():
            raise FitlightError("the model's output holds NaN or infinity")
        if self.output == "probabilities" and not self.is_in_range(outputs):
            raise FitlightError(
                f"the model's outputs range from {outputs.min():.3g} to {outputs.max():.3g}, so they are not "
                'probabilities: are they output="logits"?'
            )

    def is_in_range(self, outputs: Tensor) -> Tensor:
        """Return whether all [..., output] model `outputs` are valid, as a boolean scalar on their device."""
        low, high = _reverse_axes(outputs).aminmax()
        if self.output == "probabilities":
            return (low >= -MIN_PROBABILITY) & (high <= 1 + 10 * MIN_PROBABILITY)
        return (low > -math.inf) & (high < math.inf)

    def to_distribution(self, outputs: Tensor) -> Tensor:
        """Convert [..., output] model `outputs` to distribution parameters, shaped [..., term, parameter]."""
        raise NotImplementedError

    def average_draws(self, distributions: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the mixture of `distributions` over the draws, shaped [entry, ..., term, parameter].

        Args:
            distributions: Shaped [entry, draw, ..., term, parameter]. Probabilities are averaged, not their logs.
            weights: Shaped [entry, draw], and summing to 1 over the draws. By default they are uniform.
        """
        # This is `logsumexp` written with `exp2`, as `exp` is slow on some processors.
        log_probabilities = _reverse_axes(distributions)
        if weights is not None:
            log_probabilities = log_probabilities + (weights.T * weights.shape[1]).log().to(log_probabilities)
        maximum = log_probabilities.amax(-2, keepdim=True)
        return _reverse_axes(
            (log_probabilities - maximum).mul_(math.log2(math.e)).exp2_().mean(-2).log_().add_(maximum[..., 0, :])
        )

    def normalise_distribution(self, distribution: Tensor) -> Tensor:
        """Rescale the probabilities to sum to 1. A rounding error in the sum would offset a divergence by as much."""
        log_probabilities = _reverse_axes(distribution)
        return _reverse_axes(log_probabilities - log_probabilities.exp().sum(0).log())

    def mix_distributions(self, first: Tensor, second: Tensor, share: Tensor) -> Tensor:
        """Return the mixture of two [entry, lag, term, parameter] distributions, with [entry] `share` of `second`."""
        share = share[:, None, None, None]
        return torch.logaddexp(first + (-share).log1p(), second + share.log())

    def compute_kl(self, p: Tensor, q: Tensor) -> Tensor:
        """Return KL(p ‖ q) in nats, shaped [..., term]."""
        terms = p.exp() * (p - q)
        # A reduction over an axis of length 2 is slower than one addition.
        return terms[..., 0] + terms[..., 1] if terms.shape[-1] == 2 else terms.sum(-1)

    def compute_mean(self, distribution: Tensor) -> Tensor:
        """Return the probabilities or the predicted values, shaped [..., output]."""
        raise NotImplementedError

    def apply_link(self, distribution: Tensor) -> Tensor:
        """Return the mean on a scale that does not saturate, shaped [..., output]. For a probability, the log odds."""
        raise NotImplementedError

    def apply_inverse_link(self, linked: Tensor) -> Tensor:
        """Convert a result of `apply_link` back to the mean."""
        return linked.sigmoid()


class Bernoulli(Likelihood):
    """One term per label, holding log P(1) and log P(0). A binary model may return an output for each class."""

    def check_outputs(self, outputs: Tensor) -> None:
        has_both_classes = outputs.shape[-1] == 2 and (self.output == "logits" or _sums_to_one(outputs))
        if self.task == "binary" and outputs.shape[-1] != 1 and not has_both_classes:
            raise FitlightError(
                f'task="binary" needs one output, but the model gives {outputs.shape[-1]}: '
                'use "multiclass" for a softmax over more than two classes, or "multilabel"'
            )
        super().check_outputs(outputs)

    def to_distribution(self, outputs: Tensor) -> Tensor:
        if self.output == "probabilities":
            outputs = (outputs[..., -1:] if self.task == "binary" else outputs).double().logit(MIN_PROBABILITY)
        elif self.task == "binary" and outputs.shape[-1] == 2:
            outputs = outputs[..., 1:] - outputs[..., :1]
        return _reverse_axes(F.logsigmoid(torch.stack([_reverse_axes(outputs), -_reverse_axes(outputs)])))

    def compute_mean(self, distribution: Tensor) -> Tensor:
        return distribution[..., 0].exp()

    def apply_link(self, distribution: Tensor) -> Tensor:
        return distribution[..., 0] - distribution[..., 1]


class Categorical(Likelihood):
    """One term, holding the log probability of each class."""

    def check_outputs(self, outputs: Tensor) -> None:
        super().check_outputs(outputs)
        if outputs.shape[-1] < 2:
            raise FitlightError('task="multiclass" needs an output per class, but the model gives one: use "binary"')
        if self.output == "probabilities" and not _sums_to_one(outputs):
            raise FitlightError('the model\'s class probabilities do not add up to 1: is it task="multilabel"?')

    def to_distribution(self, outputs: Tensor) -> Tensor:
        if self.output == "probabilities":
            outputs = outputs.double().clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY).log()
        # Over a short last axis, torch's `log_softmax` is not vectorised across rows.
        return _reverse_axes(_reverse_axes(outputs).contiguous().log_softmax(0))[..., None, :]

    def compute_mean(self, distribution: Tensor) -> Tensor:
        return distribution[..., 0, :].exp()

    def apply_link(self, distribution: Tensor) -> Tensor:
        is_same_class = torch.eye(distribution.shape[-1], dtype=torch.bool, device=distribution.device)
        return distribution[..., 0, :] - distribution.masked_fill(is_same_class, -math.inf).logsumexp(-1)


@dataclass(frozen=True)
class Normal(Likelihood):
    """One term per target, holding its mean and variance."""

    variance: Variance
    negligible_divergence = 1e-12  # The divergences of a regression scale with the units of the output.

    def check_outputs(self, outputs: Tensor) -> None:
        super().check_outputs(outputs)
        if self.variance == "predicted" and (outputs.shape[-1] % 2 or not self.is_in_range(outputs)):
            raise FitlightError(
                'variance="predicted" needs the model to return its means, then as many positive variances, '
                f"got {outputs.shape[-1]} outputs and a minimum variance of {outputs.chunk(2, -1)[-1].min():.3g}"
            )

    def is_in_range(self, outputs: Tensor) -> Tensor:
        return super().is_in_range(outputs) & (self.variance != "predicted" or outputs.chunk(2, -1)[1].amin() > 0)

    def to_distribution(self, outputs: Tensor) -> Tensor:
        outputs = outputs.double()
        if isinstance(self.variance, str):
            return torch.stack(outputs.chunk(2, -1), -1)
        return torch.stack([outputs, torch.full_like(outputs, self.variance)], -1)

    def average_draws(self, distributions: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the Gaussian that has the mixture's mean and variance."""
        means, variances = _reverse_axes(distributions)
        draw_weights = 1 / means.shape[-2] if weights is None else weights.T
        mean = (draw_weights * means).sum(-2, keepdim=True)
        return _reverse_axes(
            torch.stack([mean[..., 0, :], (draw_weights * (variances + (means - mean).square())).sum(-2)])
        )

    def normalise_distribution(self, distribution: Tensor) -> Tensor:
        return distribution

    def mix_distributions(self, first: Tensor, second: Tensor, share: Tensor) -> Tensor:
        share = share[:, None, None]
        mean, variance = first.lerp(second, share[..., None]).unbind(-1)
        return torch.stack([mean, variance + share * (1 - share) * (first - second)[..., 0].square()], -1)

    def compute_kl(self, p: Tensor, q: Tensor) -> Tensor:
        ratio = p[..., 1] / q[..., 1]
        return 0.5 * (ratio - 1 - ratio.log() + (p[..., 0] - q[..., 0]).square() / q[..., 1])

    def compute_mean(self, distribution: Tensor) -> Tensor:
        return distribution[..., 0]

    def apply_link(self, distribution: Tensor) -> Tensor:
        return distribution[..., 0]

    def apply_inverse_link(self, linked: Tensor) -> Tensor:
        return linked


def _sums_to_one(probabilities: Tensor) -> bool:
    return bool((probabilities.sum(-1) - 1).abs().max() <= MAX_PROBABILITY_SUM_ERROR)


def _reverse_axes(tensor: Tensor) -> Tensor:
    """Return a view with the axes in reverse order, which puts the short axes first and the long ones last."""
    return tensor.permute(*range(tensor.ndim - 1, -1, -1))


def create_likelihood(task: Task, output: Output, variance: Variance = 1.0) -> Likelihood:
    """Return the likelihood for `task` and `output`, after validating them. `variance` applies to regression only."""
    if task not in get_args(Task):
        raise FitlightError(f"task must be one of {', '.join(get_args(Task))}, got {task!r}")
    allowed_outputs = ("values",) if task == "regression" else ("logits", "probabilities")
    if output not in allowed_outputs:
        raise FitlightError(f"for task={task!r}, output must be {' or '.join(allowed_outputs)}, got {output!r}")
    if task != "regression":
        return Categorical(task, output) if task == "multiclass" else Bernoulli(task, output)
    if variance != "predicted" and (isinstance(variance, str) or not 0 < variance < math.inf):
        raise FitlightError(f'variance must be a number above 0, or "predicted", got {variance!r}')
    return Normal(task, output, variance)
