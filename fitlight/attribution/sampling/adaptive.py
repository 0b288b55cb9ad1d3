"""Adaptive sampling: one draw for most steps, and more until a step's estimated error is within the tolerance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost
from fitlight.attribution.likelihoods import Likelihood

ERROR_DECAY_EXPONENT = 0.75
"""The reported error falls no faster than this power of the draw count, as two rounds can agree by chance.

It lies between the rate of independent draws (0.5) and that of stratified ones across a threshold (1).
"""
ROUND_DRAW_COUNTS = (8, 8, 48, 192, 768)
"""The number of draws that each round adds. The first round is also the pilot, and is always followed by the second."""
MIN_RELATIVE_CURVATURE = 0.01
"""The minimum divergence assumed between a one-draw estimate and the true value, relative to the largest score."""
MIN_ERROR_RATIO = 0.3
"""The minimum ratio of the estimated errors after and before a round. Four times the draws should halve the error."""
LARGE_DIVERGENCE_NATS = 0.03
"""From this loss or shift on, a step's tolerance is relative to its own scores only, not to its series' peak shift."""
MIN_RELATIVE_SCALE = 0.1
"""The minimum scale of a step's scores, relative to the larger of its loss and its shift."""
RANKING_SHIFT_RANGE_NATS = (0.014, 0.02)
"""The shifts over which ranking is phased in: a piecewise-constant model is sampled until its top feature is certain.

A change of 0.1 in a probability is always a shift of at least the upper bound.
"""
PERTURBATION_SIZE = 1e-4
"""In standard deviations. A model whose output is unchanged by it is treated as piecewise constant, as trees are."""
RAMP_WIDTH = 0.25
"""The relative excess over the allowed error at which a round has full weight. It keeps the scores continuous."""


class ScoreMagnitudes(NamedTuple):
    """Summaries of each row's entries, in nats, each shaped [row]."""

    max_loss: Tensor
    max_score: Tensor
    """The largest absolute score."""
    margin: Tensor
    """The difference between the highest score and the second highest."""


@dataclass(frozen=True)
class SubsetQueries:
    """The subsets to estimate at some steps. A row is a step. Its entries are contiguous, the empty subset first."""

    likelihood: Likelihood
    entry_rows: Tensor
    """[entry]: the row of each entry."""
    first_entries: Tensor
    """[row]: the index of each row's first entry."""
    target_distributions: Tensor
    """[row, lag, term, parameter]: the distributions that are explained."""
    is_valid: Tensor
    """[row, lag], boolean: whether the lag is within the series."""
    uses_expected_reference: bool
    """Whether scores are losses relative to the empty subset's, so that an error common to both cancels."""

    def compute_divergence(self, p: Tensor, q: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return KL(p ‖ q) at `rows`, averaged over the lags so that its scale does not depend on the horizon."""
        return self.likelihood.compute_kl(p, q).sum(-1).where(self.is_valid[rows], 0).mean(-1).clamp(min=0)

    def compute_losses(self, estimates: Tensor) -> Tensor:
        """Return KL(p ‖ q_S) for `estimates` of q_S, shaped [entry]. A score is the difference of two losses."""
        return self.compute_divergence(self.target_distributions[self.entry_rows], estimates, self.entry_rows)

    def reduce_max(self, values: Tensor) -> Tensor:
        """Return the maximum of 0 and the [entry] `values` of each row, shaped [row]."""
        return values.new_zeros(len(self.first_entries)).scatter_reduce_(0, self.entry_rows, values, "amax")

    def compute_score_difference(self, first_estimates: Tensor, second_estimates: Tensor) -> Tensor:
        """Return the largest absolute difference between the scores of two estimates of q_S, shaped [row]."""
        difference = self.compute_losses(second_estimates) - self.compute_losses(first_estimates)
        if self.uses_expected_reference:
            difference = difference - difference[self.first_entries][self.entry_rows]
        return self.reduce_max(difference.abs())

    def compute_magnitudes(self, estimates: Tensor) -> ScoreMagnitudes:
        """Return the magnitudes of each row's losses and scores, for `estimates` of q_S."""
        losses = self.compute_losses(estimates)
        scores = losses[self.first_entries][self.entry_rows] - losses
        gaps = self.reduce_max(scores)[self.entry_rows] - scores
        is_tied = torch.zeros_like(self.first_entries).index_add_(0, self.entry_rows, (gaps == 0).long()) > 1
        margin = scores.new_full([len(self.first_entries)], torch.inf).scatter_reduce_(
            0, self.entry_rows, gaps.where(gaps > 0, torch.inf), "amin"
        )
        return ScoreMagnitudes(self.reduce_max(losses), self.reduce_max(scores.abs()), margin.where(~is_tied, 0))

    def estimate_tail_error(self, estimates: Tensor, draw_count: int, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the change of each loss if a probability mass too small for `draw_count` draws matched the target.

        Only the excess over the change of a squared distance counts, so the result is 0 for a smooth model. For a
        threshold that no draw has crossed, it is a large part of the score.
        """
        targets = self.target_distributions[rows]
        tail_mass = 1 / (2 * draw_count)
        mixture = self.likelihood.mix_distributions(estimates, targets, estimates.new_full([len(estimates)], tail_mass))
        smooth_loss = (1 - 2 * tail_mass) * self.compute_divergence(targets, estimates, rows)
        return (smooth_loss - self.compute_divergence(targets, mixture, rows)).clamp(min=0)

    def select_rows(self, row_mask: Tensor) -> tuple[Self, Tensor, Tensor]:
        """Return the queries of the rows in the boolean [row] `row_mask`, and the indices of their rows and entries."""
        rows = row_mask.nonzero()[:, 0]
        entries = row_mask[self.entry_rows].nonzero()[:, 0]
        selection = replace(
            self,
            entry_rows=(row_mask.cumsum(0) - 1)[self.entry_rows[entries]],
            first_entries=torch.searchsorted(entries, self.first_entries[rows]),
            target_distributions=self.target_distributions[rows],
            is_valid=self.is_valid[rows],
        )
        return selection, rows, entries


def refine_estimates(
    queries: SubsetQueries,
    initial_estimates: Tensor,
    pilot: Tensor,
    forward: ForwardPass,
    steps: Indices,
    tolerance: float,
    sample_round: Callable[[Tensor, int], Tensor],
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Add rounds of draws to each row until its estimated error is within `tolerance`.

    Each row's decisions use only its own estimates, so the result does not depend on the rest of the batch.

    Args:
        queries: The entries to estimate.
        initial_estimates: Their estimates from one draw, the conditional mean, shaped [entry, lag, term, parameter].
        pilot: The empty subset's estimate from the first round's draws, shaped [row, lag, term, parameter]. It measures
            the model's nonlinearity over the step's forecast.
        forward: The forward pass that holds the steps.
        steps: The series and step of each row.
        tolerance: The allowed error, relative to the scale of the step's scores.
        sample_round: Maps entry indices on the CPU and a zero-based round index to that round's estimates.

    Returns:
        The estimates of the entries; the estimated error of each row, in nats; and for each round that ran, the [row]
        weights with which it was blended into the previous estimate.
    """
    shift = forward.shift[steps.rows]
    peak_shift = forward.peak_shift[steps.rows]
    ranking_weights = _apply_ramp(shift, *RANKING_SHIFT_RANGE_NATS)
    if len(shifted_rows := ranking_weights.nonzero()[:, 0].cpu()):
        ranking_weights[shifted_rows] *= _is_locally_constant(forward, steps.select_entries(shifted_rows))

    def compute_activity(error: Tensor, magnitudes: ScoreMagnitudes, rows: Tensor | slice) -> Tensor:
        """Return the degree to which each of `rows` needs another round, from 0 to 1."""
        divergence = magnitudes.max_loss.maximum(shift[rows])
        series_scale = magnitudes.max_loss.maximum(peak_shift[rows]).clamp(max=1)
        series_weight = 1 - _apply_ramp(divergence, 0, LARGE_DIVERGENCE_NATS)
        scale = magnitudes.max_score + MIN_RELATIVE_SCALE * divergence + series_weight * series_scale
        exceeds_tolerance, exceeds_margin = (
            _apply_ramp(error / (max_error + queries.likelihood.negligible_divergence), 1, 1 + RAMP_WIDTH)
            for max_error in (tolerance * scale, magnitudes.margin / 2)
        )
        return exceeds_tolerance.maximum(exceeds_margin * ranking_weights[rows])

    estimates = initial_estimates.clone()
    magnitudes = queries.compute_magnitudes(estimates)
    # Near its minimum a divergence is a squared distance. `curvature` is the squared error of the one-draw estimate.
    curvature = (
        queries.compute_divergence(pilot, estimates[queries.first_entries])
        + MIN_RELATIVE_CURVATURE * magnitudes.max_score
    )
    error = (curvature * (curvature + magnitudes.max_loss + magnitudes.max_score)).sqrt()
    error = error.maximum(queries.estimate_tail_error(pilot, ROUND_DRAW_COUNTS[0]))
    error = error.maximum(
        queries.reduce_max(queries.estimate_tail_error(estimates, ROUND_DRAW_COUNTS[0], queries.entry_rows))
    )
    min_error = error.clone()
    activity = compute_activity(error, magnitudes, slice(None))
    round_weights = []
    for round_index, draw_count in enumerate(ROUND_DRAW_COUNTS):
        if not activity.any():
            break
        previous_count = sum(ROUND_DRAW_COUNTS[:round_index])
        total_count = previous_count + draw_count
        active, rows, entries = queries.select_rows(activity > 0)
        sampled = sample_round(entries.cpu(), round_index)
        round_weights.append(activity * draw_count / total_count)
        min_error *= 1 - activity * (1 - (max(previous_count, 1) / total_count) ** ERROR_DECAY_EXPONENT)
        previous = estimates[entries]
        blended = active.likelihood.mix_distributions(previous, sampled, round_weights[-1][rows][active.entry_rows])
        estimates[entries] = blended
        if previous_count:
            # The two estimates are independent, so their difference estimates the error of their blend.
            new_error = (
                active.compute_score_difference(previous, sampled) * (previous_count * draw_count) ** 0.5 / total_count
            )
            new_error = new_error.maximum(
                active.reduce_max(active.estimate_tail_error(blended, total_count, active.entry_rows))
            )
            new_error = new_error.maximum(MIN_ERROR_RATIO * error[rows]) if round_index > 1 else new_error
            error[rows] = error[rows].lerp(new_error, activity[rows])
            activity[rows] *= compute_activity(new_error, active.compute_magnitudes(blended), rows)
    error = error.maximum(min_error)
    # Divergences were averaged over the lags, but a score is their sum over the horizon.
    return estimates, error * max(estimates.shape[1] - 1, 1), round_weights


def _is_locally_constant(forward: ForwardPass, steps: Indices) -> Tensor:
    """Return whether a small perturbation of each of `steps` leaves the output unchanged, shaped [row].

    Few draws suffice to rank the features of a smooth model, but not those of a piecewise-constant one.
    """
    statistics = forward.statistics
    perturbation = torch.tensor(
        [
            0 if statistics.levels[column] else PERTURBATION_SIZE * statistics.scale[column]
            for column in statistics.dynamic
        ]
    ).to(forward.x, non_blocking=True)

    def is_unchanged(entries: Indices) -> Tensor:
        x = forward.x[entries.rows]
        values = torch.stack([x, x + perturbation * forward.perturbable[entries.rows]], 1)
        original, perturbed = forward.cached_pass.evaluate_step(entries.series, entries.steps, values).unbind(1)
        return (original == perturbed).all(-1)

    return forward.map_entries(is_unchanged, steps, EntryCost(2))


def _apply_ramp(values: Tensor, low: float, high: float) -> Tensor:
    """Map `values` linearly from [`low`, `high`] to [0, 1], and clamp the result."""
    return ((values - low) / (high - low)).clamp(0, 1)
