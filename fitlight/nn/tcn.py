"""A causal temporal convolutional network."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class TCN(nn.Module):
    """A stack of residual causal convolutions with kernel size 2, in which layer i has dilation 2^i."""

    def __init__(self, input_size: int, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        self.embed = nn.Linear(input_size, hidden_size)
        self.mixers = nn.ModuleList(nn.Linear(2 * hidden_size, hidden_size) for _ in range(layer_count))

    def _apply_layer(self, layer: int, current: Tensor, lagged: Tensor) -> Tensor:
        return current + F.silu(self.mixers[layer](torch.cat([current, lagged], -1)))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return hidden states shaped [series, time, hidden]. Steps past `lengths` are skipped and set to 0."""
        steps = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
        valid = steps < (x.shape[1] if lengths is None else lengths[:, None])
        # The valid steps of all series are concatenated, so a lag that crosses into the previous series is masked.
        hidden = self.embed(x[valid])
        step_index = steps[valid][:, None]
        for layer in range(len(self.mixers)):
            hidden = self._apply_layer(layer, hidden, hidden.roll(2**layer, 0) * (step_index >= 2**layer))
        return hidden.new_zeros(*valid.shape, hidden.shape[1]).index_put((valid,), hidden)

    def initial_state(self, count: int) -> list[list[Tensor]]:
        """Return a zeroed state for `count` series: each layer's last 2^i inputs, oldest first."""
        zeros = self.embed.bias.new_zeros(count, self.embed.out_features)
        return [[zeros] * 2**layer for layer in range(len(self.mixers))]

    def step(self, x: Tensor, state: list[list[Tensor]]) -> tuple[Tensor, list[list[Tensor]]]:
        """Return the [series, hidden] output and the next state, for one [series, feature] step."""
        hidden = self.embed(x)
        next_state = []
        for layer, past_inputs in enumerate(state):
            next_state.append([*past_inputs[1:], hidden])
            hidden = self._apply_layer(layer, hidden, past_inputs[0])
        return hidden, next_state
