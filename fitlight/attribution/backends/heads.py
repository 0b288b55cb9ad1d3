"""The head that maps a recurrent network's hidden state to the model's output, and its constant folding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn
from torch.nn import functional as F

from fitlight.attribution.inference.caller import get_last_output

Head = Callable[[Tensor], Tensor]
MIN_BATCH_NORM_SCALE = 1e-20
"""The scale below which a batch norm unit is treated as constant, because dividing by the scale could overflow."""


def apply_head(head: Head, hidden: Tensor) -> Tensor:
    """Apply `head` to `hidden`, shaped [a, b, hidden], and return the outputs, shaped [a, b, output]."""
    rows = hidden.flatten(0, 1)
    return get_last_output(head(rows), len(rows)).unflatten(0, hidden.shape[:2])


@dataclass(frozen=True)
class FoldedHead:
    """A head that clamps each hidden unit to [`low`, `high`], and then applies a linear layer."""

    weight: Tensor
    bias: Tensor
    low: Tensor
    high: Tensor

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.clamp_min(self.low).clamp_max_(self.high), self.weight, self.bias)


def fold_head(head: Head) -> Head:
    """Return a `FoldedHead` that equals `head` in eval mode, or `head` itself if it cannot be folded.

    A linear layer can be folded, and so can the paper's head: batch norm, ReLU and a linear layer. For a batch norm
    with scale a and offset b, relu(a h + b) is `a max(h, −b/a) + b` if a > 0, and the same with min if a < 0.
    """
    if not isinstance(head, nn.Module) or any(
        module._forward_hooks or module._forward_pre_hooks for module in head.modules()
    ):
        return head
    modules = head if type(head) is nn.Sequential else [head]
    layers = [layer for layer in modules if type(layer) not in (nn.Dropout, nn.Identity)]
    if len(layers) == 1 and type(linear := layers[0]) is nn.Linear:
        zeros = linear.weight.new_zeros(linear.in_features)
        return FoldedHead(linear.weight.detach(), linear(zeros), zeros - math.inf, zeros + math.inf)
    if [type(layer) for layer in layers] != [nn.BatchNorm1d, nn.ReLU, nn.Linear]:
        return head
    norm, _, linear = cast(tuple[nn.BatchNorm1d, nn.ReLU, nn.Linear], layers)
    if norm.running_mean is None or norm.running_var is None or norm.bias is None:
        return head
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    offset = norm.bias - scale * norm.running_mean
    scale = scale.where(scale.abs() > MIN_BATCH_NORM_SCALE, 0)
    return FoldedHead(
        weight=linear.weight * scale,
        bias=linear(offset.where(scale != 0, offset.relu())),
        low=(-offset / scale).where(scale > 0, -math.inf),
        high=(-offset / scale).where(scale < 0, math.inf),
    )
