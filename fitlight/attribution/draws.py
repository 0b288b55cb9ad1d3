"""Deterministic, variance-reduced random numbers for Monte Carlo estimates."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_NOISE_BLOCK_STEPS = 32
MAX_NOISE_BLOCK_ELEMENTS = 1 << 16
"""The limits of a block of steps whose noise is generated and cached together, for neighbouring tiles to share."""
STREAM_PERIOD_STEPS = 16
"""The period of every stream but 0. Their noise repeats so that it is usually cached."""


class Draws(NamedTuple):
    """The specification of a set of draws. Their noise depends only on these fields and on the step.

    The draws of stream 0, which `n_samples` uses, have equal weights. The other streams are independent of it and of
    each other. They give every mixture component the same number of draws, weighted by the component's probability, so
    an improbable component is never missed.
    """

    count: int  # type: ignore[assignment]
    seed: int
    stream: int = 0

    def generate_noise(self, steps: Tensor, component_count: int, feature_count: int) -> tuple[Tensor, Tensor]:
        """Return standard normal noise for `steps`, on the CPU.

        Returns:
            The unique noise, shaped [unique step, draw, feature], and each step's index into it, shaped [step].
        """
        if self.count == 1:
            return torch.zeros(1, 1, feature_count, dtype=torch.float64), torch.zeros_like(steps)
        step_keys = steps % STREAM_PERIOD_STEPS + (self.stream << 32) if self.stream else steps
        keys, noise_index = step_keys.unique(return_inverse=True)
        group_count = component_count if self.stream else 1
        max_steps = STREAM_PERIOD_STEPS if self.stream else MAX_NOISE_BLOCK_STEPS
        block_steps = max(1, min(max_steps, MAX_NOISE_BLOCK_ELEMENTS // (self.count * feature_count)))
        get_block = _get_small_block if self.count * feature_count <= MAX_NOISE_BLOCK_ELEMENTS else _get_large_block
        noise = [
            get_block(self.seed, key // block_steps, block_steps, group_count, self.count, feature_count)[
                key % block_steps
            ]
            for key in keys.tolist()
        ]
        return torch.stack(noise), noise_index

    def get_pair_quantiles(self) -> Tensor:
        """Return the cumulative weight that selects each antithetic pair's component, shaped [pair].

        It is the midpoint of the pair's probability interval, less a small irrational offset that prevents ties with
        equal component weights. The result is empty unless `stream` is 0.
        """
        starts = torch.arange(0, 0 if self.stream else self.count, 2, dtype=torch.float64)
        return ((starts + (starts + 2).clamp(max=self.count)) / 2 - 1e-6 * torch.pi) / self.count

    def get_draw_weights(self, component_weights: Tensor) -> Tensor | None:
        """Convert [entry, component] weights to [entry, draw] weights, or return None if the draws weigh the same."""
        repeats = self.count // component_weights.shape[1]
        return (component_weights / repeats).repeat_interleave(repeats, 1) if self.stream else None


def _generate_noise_block(
    seed: int, block_index: int, step_count: int, group_count: int, draw_count: int, feature_count: int
) -> Tensor:
    """Return the noise of one block of `step_count` steps, shaped [step, draw, feature].

    The draws form `group_count` equal groups. In each group and feature they are quantiles of the standard normal,
    shuffled, whitened and arranged in antithetic pairs. A group with at least `feature_count` pairs has the exact mean
    and covariance. With fewer pairs, its mean and variances are exact, and the groups are whitened jointly, so that the
    errors of similar components cancel.
    """
    pair_count = (draw_count // group_count + 1) // 2
    steps = range(block_index * step_count, (block_index + 1) * step_count)
    sort_keys, sign_keys = draw_uniform(seed, steps, 2, group_count, pair_count, feature_count).unbind(1)
    magnitudes = torch.special.ndtri(0.5 + (sort_keys.argsort(2).double() + 0.5) / (2 * pair_count))
    noise = magnitudes.copysign(sign_keys - 0.5)
    if group_count > 1 and pair_count < feature_count:
        # Without jitter, equal magnitudes can cancel to zeros, which cannot be scaled to unit variance.
        noise = (noise * (0.9 + 0.2 * sort_keys)).flatten(1, 2)
    left_vectors, _, right_vectors = torch.linalg.svd(noise, full_matrices=False)
    whitened = (left_vectors @ right_vectors).view_as(magnitudes)
    whitened /= whitened.square().mean(2, keepdim=True).sqrt()
    return torch.stack([whitened, -whitened], 3).flatten(1, 3)[:, :draw_count]


_get_small_block = lru_cache(maxsize=32)(_generate_noise_block)
_get_large_block = lru_cache(maxsize=2)(_generate_noise_block)


def draw_uniform(seed: int, steps: Iterable[int], *shape: int) -> Tensor:
    """Return uniform numbers in [0, 1) that depend only on `seed` and the step, shaped [step, *shape]."""
    return torch.from_numpy(np.stack([np.random.default_rng([seed, step]).random(shape) for step in steps]))


def draw_stratified(seed: int, steps: Iterable[int], draw_count: int, column_count: int) -> Tensor:
    """Return a Latin hypercube sample for each step, shaped [step, draw, column].

    Each column has one uniform number in each of `draw_count` equal intervals of [0, 1).
    """
    sort_keys, offsets = draw_uniform(seed, steps, 2, draw_count, column_count).unbind(1)
    return (sort_keys.argsort(1) + offsets) / draw_count


def hash_history(seed: int, x: Tensor, hash_count: int) -> Tensor:
    """Return pseudo-random integers below 2³¹, shaped [series, time, hash].

    Those of a step depend only on `seed` and on `x` up to that step.
    """
    bits = x.float().cpu().numpy().view(np.uint32).astype(np.uint64)
    salts = np.random.SeedSequence(seed).generate_state(max(x.shape[2], hash_count), np.uint64)
    prefix_hashes = _mix_bits(bits + salts[: x.shape[2]]).sum(2, keepdims=True).cumsum(1)
    return torch.from_numpy((_mix_bits(prefix_hashes + salts[:hash_count]) >> 33).astype(np.int64)).to(x.device)


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """Apply the finaliser of SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
