"""A causal Transformer (Vaswani et al., 2017) for series of any length."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HEAD_COUNT = 4
MAX_RELATIVE_STEPS = 16
"""The distance at which relative positions are clipped. Each head learns an attention bias per distance up to it."""


class TransformerBlock(nn.Module):
    """Causal self-attention and a position-wise feed-forward network, each preceded by layer normalisation."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 3 * hidden_size))
        self.merge = nn.Linear(hidden_size, hidden_size)
        self.mix = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 2 * hidden_size),
            nn.GELU(),
            nn.Linear(2 * hidden_size, hidden_size),
        )
        initial_bias = -torch.arange(MAX_RELATIVE_STEPS + 1) / 2.0 ** torch.arange(HEAD_COUNT)[:, None]
        self.distance = nn.Parameter(initial_bias / MAX_RELATIVE_STEPS)
        """[head, distance]: the relative position bias, stored scaled down so that it trains as fast as the weights."""

    def forward(self, hidden: Tensor, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs for the new steps, shaped like `hidden`, and `kv_cache` extended by those steps.

        Args:
            hidden: [series, time, hidden]: the new steps.
            kv_cache: [series, 2, head, time, head size]: the keys and values of the earlier steps.
        """
        projected = self.project(hidden).unflatten(2, (3, HEAD_COUNT, -1)).permute(0, 2, 3, 1, 4)
        keys_values = torch.cat([kv_cache, projected[:, 1:]], 3)
        steps = torch.arange(keys_values.shape[3], device=hidden.device)
        distance = steps[kv_cache.shape[3] :, None] - steps
        bias = (MAX_RELATIVE_STEPS * self.distance)[:, distance.clamp(0, MAX_RELATIVE_STEPS)]
        causal_bias = bias.where(distance >= 0, -torch.inf)[None]
        attended = F.scaled_dot_product_attention(projected[:, 0], keys_values[:, 0], keys_values[:, 1], causal_bias)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mix(hidden), keys_values


class CausalTransformer(nn.Module):
    """A stack of blocks whose state is their key-value caches. `hidden_size` must be a multiple of `HEAD_COUNT`."""

    def __init__(self, input_size: int, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        self.embed = nn.Linear(input_size, hidden_size)
        self.blocks = nn.ModuleList(TransformerBlock(hidden_size) for _ in range(layer_count))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return hidden states shaped [series, time, hidden]. They are undefined past `lengths`."""
        return self._run_blocks(x, self.initial_state(len(x)))[0]

    def initial_state(self, count: int) -> list[Tensor]:
        """Return an empty key-value cache for each block, for `count` series."""
        return [
            self.embed.bias.new_zeros(count, 2, HEAD_COUNT, 0, self.embed.out_features // HEAD_COUNT)
            for _ in self.blocks
        ]

    def step(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the [series, hidden] output and the next state, for one [series, feature] step."""
        hidden, state = self._run_blocks(x[:, None], state)
        return hidden[:, 0], state

    def _run_blocks(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the hidden states and the next state, for the [series, time, feature] steps that follow `state`."""
        hidden = self.embed(x)
        next_state = []
        for block, kv_cache in zip(self.blocks, state, strict=True):
            hidden, extended_cache = block(hidden, kv_cache)
            next_state.append(extended_cache)
        return hidden, next_state
