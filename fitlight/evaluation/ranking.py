"""Ranking measurements by importance, so that ties favour no method."""

import torch
from torch import Tensor

from fitlight.attribution.draws import hash_history
from fitlight.attribution.engine.forward_pass import ForwardPass

INELIGIBLE_KEY = torch.iinfo(torch.int64).min
TIE_BREAK_SEED = 2**32


def compute_ranking_keys(forward: ForwardPass, importance: Tensor, is_eligible: Tensor) -> Tensor:
    """Return integers that sort like [series, time, item] `importance`, and `INELIGIBLE_KEY` where not eligible.

    Ties are broken at random, identically for all methods. Broken by position, they would go to the earliest step,
    which the drop tests reward.
    """
    bits = (importance.float() + 0.0).view(torch.int32).long()  # Adding 0 turns -0.0 into 0.0.
    noise = hash_history(TIE_BREAK_SEED, forward.x, importance.shape[2])
    return (bits.where(bits >= 0, -(bits & 0x7FFFFFFF)) * 2**31 + noise).where(is_eligible, INELIGIBLE_KEY)


def select_top_k(keys: Tensor, k: int) -> Tensor:
    """Return booleans shaped like [series, time, item] `keys` that mark each series' `k` highest eligible keys."""
    flat_keys = keys.flatten(1)
    return (keys >= flat_keys.topk(min(k, flat_keys.shape[1])).values[:, -1, None, None]) & (keys > INELIGIBLE_KEY)
