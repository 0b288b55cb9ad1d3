"""Coalitions of a step's perturbable features, and Shapley values computed from their values."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fitlight.attribution.draws import draw_uniform
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.shapley_weights import compute_shapley_weights


def decode_subsets(perturbable: Tensor, bitmasks: Tensor) -> Tensor:
    """Return boolean [..., feature] subsets from [...] `bitmasks`, whose bit i selects the i-th perturbable feature."""
    bit_indices = (perturbable.cumsum(-1) - 1).clamp(0, 62)
    return perturbable & (bitmasks.to(bit_indices.device)[..., None] >> bit_indices & 1).bool()


def compute_exact_shapley_values(coalition_values: Tensor, perturbable: Tensor) -> Tensor:
    """Return Shapley values shaped [..., feature, value], from `coalition_values` shaped [..., bitmask, value].

    The bitmasks are those of `decode_subsets`. The result is undefined where perturbable features outnumber their bits.
    """
    bit_count = coalition_values.shape[-2].bit_length() - 1
    weights = coalition_values.new_zeros(bit_count + 1, bit_count, 2**bit_count)
    for player_count in range(1, bit_count + 1):
        is_member = (torch.arange(2**player_count) >> torch.arange(player_count)[:, None] & 1).bool()
        unsigned = compute_shapley_weights(player_count).to(weights)[is_member.sum(0) - is_member.long()]
        weights[player_count, :player_count, : 2**player_count] = unsigned * (2 * is_member - 1).to(weights)
    values = weights[perturbable.sum(-1).clamp(max=bit_count)] @ coalition_values
    player_indices = (perturbable.cumsum(-1) - 1).clamp(0, bit_count - 1)
    return values.take_along_dim(player_indices[..., None], -2) * perturbable[..., None]


class Permutations:
    """Antithetic pairs of random permutations of each step's perturbable features. They depend on the step only."""

    def __init__(self, forward: ForwardPass, count: int, seed: int) -> None:
        steps, step_indices = forward.elapsed_steps.unique(return_inverse=True)
        keys = draw_uniform(seed + 1, steps.tolist(), (count + 1) // 2, forward.x.shape[2])
        order = torch.stack([keys, -keys], 2).flatten(1, 2)[:, :count].argsort(-1).to(forward.x.device)[step_indices]
        self.perturbable = forward.perturbable
        prefix_sizes = forward.perturbable[:, :, None].take_along_dim(order, -1).cumsum(-1)
        self.positions = torch.empty_like(prefix_sizes).scatter_(-1, order, prefix_sizes).mT
        """[series, time, feature, permutation]: the one-based position of each perturbable feature."""

    def get_coalitions(self, rows: tuple[Tensor, Tensor], features: Tensor) -> Tensor:
        """Return the mask of each entry's feature and its predecessors, shaped [entry, permutation, feature]."""
        return (self.positions[rows].mT <= self.positions[*rows, features][..., None]) & self.perturbable[rows][:, None]

    def compute_shapley_values(self, coalition_values: Tensor, empty_values: Tensor) -> Tensor:
        """Return each feature's mean marginal contribution, shaped [series, time, feature, value].

        Args:
            coalition_values: The values of `get_coalitions`, shaped [series, time, feature, permutation, value].
            empty_values: The values of the empty coalition, shaped [series, time, value].
        """
        positions = (self.positions * self.perturbable[..., None])[..., None].expand_as(coalition_values)
        values_by_position = F.pad(torch.zeros_like(coalition_values), (0, 0, 0, 0, 0, 1)).scatter_(
            2, positions, coalition_values
        )
        values_by_position[:, :, 0] = empty_values[:, :, None]
        contributions = coalition_values - values_by_position.gather(2, (positions - 1).clamp(min=0))
        return contributions.mean(3) * self.perturbable[..., None]
