"""The weights of the Shapley value."""

import math

import torch
from torch import Tensor


def compute_shapley_weights(player_count: int) -> Tensor:
    """Return the weight of a player's marginal contribution to a coalition of each size, shaped [player_count]."""
    weights = [1 / (player_count * math.comb(player_count - 1, size)) for size in range(player_count)]
    return torch.tensor(weights, dtype=torch.float64)
