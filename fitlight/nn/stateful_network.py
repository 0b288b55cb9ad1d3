"""A stateful network body combined with an output head."""

from typing import Any

from torch import Tensor, nn

from fitlight.nn.tcn import TCN
from fitlight.nn.transformer import CausalTransformer


class StatefulNetwork(nn.Module):
    """A `body` followed by a `head`. It implements the `Stateful` protocol."""

    def __init__(self, body: TCN | CausalTransformer, head: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        """Return the last step's outputs for a [series, time, feature] prefix, shaped [series, output]."""
        return self.head(self.body(x)[:, -1])

    def initial_state(self, count: int) -> Any:
        """Return the body's state before the first step, for `count` series."""
        return self.body.initial_state(count)

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Return the [series, output] outputs and the next state, for one [series, feature] step."""
        hidden, state = self.body.step(x, state)
        return self.head(hidden), state
