"""Shapley values for inputs without gradients: over features, and then over each feature's steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fitlight.attribution.shapley_weights import compute_shapley_weights
from fitlight.attribution.why.intervals import Intervals
from fitlight.attribution.why.solvers.integrated_gradients import enforce_completeness
from fitlight.attribution.why.solvers.protocol import AttributionSolver, PermutationSampling, SolverContext


@dataclass(frozen=True)
class ShapleySolver(AttributionSolver):
    """The solver that needs no gradient, and so applies to every model."""

    name = "shapley"
    players: Tensor

    @classmethod
    def from_context(cls, context: SolverContext) -> Self:
        return cls(context.players)

    def attribute_change(
        self,
        intervals: Intervals,
        baseline: Tensor,
        observed: Tensor,
        source_lags: Tensor | None,
        sampling: PermutationSampling,
    ) -> Tensor:
        parts = baseline.new_zeros(*baseline.shape, intervals.outputs.shape[1], dtype=torch.float64)
        if len(rows := (baseline != observed).flatten(1).any(1).nonzero()[:, 0].cpu()):
            changed = intervals.select_rows(rows)
            endpoints = torch.stack([changed.predict_all(x[rows]) for x in (baseline, observed)], 1)
            row_lags = None if source_lags is None else source_lags[rows]
            parts[rows] = compute_shapley_parts(
                changed, baseline[rows], observed[rows], endpoints, self.players, row_lags, sampling
            )
        return parts


def compute_shapley_values(
    evaluate_coalitions: Callable[[Tensor, Tensor], Tensor],
    is_active: Tensor,
    endpoints: Tensor,
    sampling: PermutationSampling,
    relative_tolerance: float,
) -> Tensor:
    """Return the Shapley values of one cooperative game for each row, shaped [row, player, target].

    They are exact where that takes no more evaluations than sampling. Sampled values satisfy completeness too.

    Args:
        evaluate_coalitions: Maps [n] rows and [n, player] boolean coalitions to their [n, target] values.
        is_active: [row, player], boolean: the players of each game.
        endpoints: [row, 2, target]: the values of the empty coalition and of the full one.
        sampling: The permutations to sample.
        relative_tolerance: A player that never changes a value by more than this fraction of it gets exactly 0.
    """
    player_counts = is_active.sum(1)
    groups = [((player_counts == count).nonzero()[:, 0], count) for count in player_counts.unique().tolist()]
    query_rows = []
    query_coalitions = []
    for rows, player_count in groups:
        coalitions = _build_coalitions(player_count, *sampling)[0][1:-1]
        active_indices = (is_active[rows].cumsum(1) - 1).clamp(min=0)
        query_coalitions.append((coalitions[:, active_indices] & is_active[rows]).flatten(0, 1))
        query_rows.append(rows.repeat(len(coalitions)))
    has_queries = player_counts.max() > 1
    values = (
        evaluate_coalitions(torch.cat(query_rows), torch.cat(query_coalitions)) if has_queries else endpoints[:0, 0]
    )

    shapley_values = values.new_zeros(*is_active.shape, values.shape[1])
    values_by_group = values.cpu().split([len(rows) for rows in query_rows])
    for (rows, player_count), group_values in zip(groups, values_by_group, strict=True):
        _, with_player, without_player, weights = _build_coalitions(player_count, *sampling)
        empty, full = endpoints[rows].cpu().unbind(1)
        payoffs = torch.cat([empty[None], group_values.view(len(group_values) // len(rows), *empty.shape), full[None]])
        contributions = payoffs[with_player] - payoffs[without_player]  # [player, comparison, row, target]
        contributions = contributions.where(contributions.abs() > relative_tolerance * payoffs.abs().amax(0), 0)
        estimates = enforce_completeness(torch.einsum("pcrt,pc->rpt", contributions, weights), full - empty)
        row_indices, player_indices = is_active[rows].nonzero().T
        shapley_values[rows[row_indices], player_indices] = estimates.flatten(0, 1).to(shapley_values)
    return shapley_values


@lru_cache(maxsize=256)
def _build_coalitions(player_count: int, permutations: int, seed: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the coalitions to evaluate, and the pairs of them that give each player's marginal contributions.

    Returns:
        [coalition, player] booleans, from the empty coalition to the full one. Then three [player, comparison] tensors:
        the index of a coalition with the player, the index of the same without it, and the weight of their difference.
    """
    if 2**player_count <= max(permutations * player_count, 4):
        bitmasks = torch.arange(2**player_count)
        coalitions = (bitmasks[:, None] >> torch.arange(player_count) & 1).bool()
        with_player = bitmasks.expand(player_count, -1)[coalitions.T].view(player_count, -1)
        weights = compute_shapley_weights(player_count)[coalitions.sum(1)[with_player] - 1]
        return coalitions, with_player, with_player - 2 ** torch.arange(player_count)[:, None], weights
    uniforms = np.random.default_rng([seed, player_count]).random(((permutations + 1) // 2, player_count))
    positions = torch.from_numpy(uniforms.argsort(1))
    positions = torch.cat([positions, player_count - 1 - positions])  # [permutation, player], in antithetic pairs
    prefixes = (positions[:, None] < torch.arange(player_count + 1)[:, None]).flatten(0, 1)
    coalitions, coalition_by_prefix = prefixes.unique(dim=0, return_inverse=True)
    prefix_before = (positions + (player_count + 1) * torch.arange(len(positions))[:, None]).T
    weights = torch.full(prefix_before.shape, 1 / len(positions), dtype=torch.float64)
    return coalitions, coalition_by_prefix[prefix_before + 1], coalition_by_prefix[prefix_before], weights


def compute_shapley_parts(
    intervals: Intervals,
    baseline: Tensor,
    observed: Tensor,
    endpoints: Tensor,
    players: Tensor,
    source_lags: Tensor | None,
    sampling: PermutationSampling,
) -> Tensor:
    """Return the attributions of the change between two inputs, shaped [interval, lag, column, target].

    Args:
        intervals: The intervals. In each, at least one input differs.
        baseline: [interval, lag, column]: the inputs before the change.
        observed: The inputs after the change.
        endpoints: [interval, 2, target]: the predictions for `baseline` and `observed`.
        players: [column]: columns with the same number change together.
        source_lags: Shaped like the inputs: the lag of the measurement that each input is a copy of. With None, a
            feature's whole attribution is assigned to the last lag that changed.
        sampling: The permutations of the features to sample.
    """
    device = baseline.device
    players = players.to(device)
    is_changed = baseline != observed
    is_member = players == torch.arange(int(players.max()) + 1, device=device)[:, None]  # [player, column]
    tolerance = 16 * torch.finfo(baseline.dtype).eps

    def evaluate_features(rows: Tensor, coalitions: Tensor) -> Tensor:
        is_observed = coalitions.to(device)[:, None, players]
        return intervals.predict_rows(
            rows, lambda block: observed[rows[block]].where(is_observed[block], baseline[rows[block]])
        )

    is_active = (is_changed.any(1).float() @ is_member.T.float() > 0).cpu()
    totals = compute_shapley_values(evaluate_features, is_active, endpoints, sampling, tolerance)
    row_intervals, row_players = (totals != 0).any(2).nonzero().cpu().T
    attributions = totals.new_zeros(*baseline.shape, totals.shape[2])
    if not len(row_intervals):
        return attributions

    # From here on, a row is one player of one interval. A one-hot group's attribution goes to the column that is set.
    columns = is_member.byte().topk(int(is_member.sum(1).max())).indices[row_players]  # [row, member], padded
    lags = torch.arange(baseline.shape[1])
    index = row_intervals[:, None, None], lags[:, None], columns[:, None]
    is_member_changed = is_changed[index] & (players[columns] == row_players[:, None].to(players))[:, None]
    increases = (observed[index] - baseline[index]).where(is_member_changed, -torch.inf)
    credited_columns = columns.gather(1, increases.argmax(2))
    is_lag_changed = is_member_changed.any(2).cpu()
    if source_lags is None:
        sources = lags.where(is_lag_changed, 0).amax(1, keepdim=True).expand_as(is_lag_changed)
    else:
        sources = source_lags[row_intervals[:, None], lags, credited_columns].cpu()
    is_source = torch.zeros_like(sources).scatter_add_(1, sources, is_lag_changed.long()) > 0
    lag_values = is_source[..., None].to(totals).repeat(1, 1, totals.shape[2])
    if len(multi_source_rows := (is_source.sum(1) > 1).nonzero()[:, 0]):

        def evaluate_lags(games: Tensor, coalitions: Tensor) -> Tensor:
            """Return the mean of the coalitions' values with the other features at `baseline` and at `observed`."""
            rows = multi_source_rows[games].repeat(2)
            is_lag_observed = coalitions.repeat(2, 1).gather(1, sources[rows]).to(device)[..., None]
            is_other_observed = (torch.arange(len(rows), device=device) >= len(games))[:, None, None]

            def build_inputs(block: slice) -> Tensor:
                is_observed = is_lag_observed[block].where(
                    is_member[row_players[rows[block]], None], is_other_observed[block]
                )
                return observed[row_intervals[rows[block]]].where(is_observed, baseline[row_intervals[rows[block]]])

            return intervals.predict_rows(row_intervals[rows], build_inputs).unflatten(0, (2, -1)).mean(0)

        full = is_source[multi_source_rows]
        lag_endpoints = torch.stack(
            [evaluate_lags(torch.arange(len(full)), coalitions) for coalitions in (torch.zeros_like(full), full)], 1
        )
        values = compute_shapley_values(
            evaluate_lags, full, lag_endpoints, sampling._replace(permutations=2), tolerance
        )
        # A feature may have an effect only together with some of the others. Its lags then get equal values.
        lag_values[multi_source_rows] = values.where(values.any(1, keepdim=True), lag_values[multi_source_rows])
    attributions[row_intervals[:, None], lags, credited_columns] = enforce_completeness(
        lag_values, totals[row_intervals, row_players]
    )
    return attributions
