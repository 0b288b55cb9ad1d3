"""Optimizers and learning-rate schedules."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from pytorch_lightning.utilities.types import LRSchedulerConfigType
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.lightning.checkpoints import MONITORED_METRIC

Optimizer = Literal["adam", "adamw", "muon"]
Schedule = Literal["plateau", "linear"]
WARMUP_FRACTION = 0.05
"""The initial fraction of a linear schedule, in which the learning rate rises from 0."""
DECAY_FRACTION = 0.7
"""The final fraction of a linear schedule, in which the learning rate falls to 0."""
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
MIN_MUON_DIMENSION = 9
"""The minimum number of rows and of columns for a matrix to get Muon's update instead of AdamW's."""


class Muon(torch.optim.AdamW):
    """AdamW, except that matrices are updated along their orthogonalized momentum (Jordan et al., 2024).

    The update is scaled as in Liu et al., 2025, so that all parameters share one learning rate. `torch.optim.Muon`
    computes in bfloat16, which many CPUs only emulate.
    """

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim == 2 and min(weight.shape) >= MIN_MUON_DIMENSION:
                    self._update_matrix(weight, group)
        super().step()
        return loss

    @torch.no_grad()
    def _update_matrix(self, weight: Any, group: dict[str, Any]) -> None:
        """Apply one Muon update to `weight`, and clear its gradient so that AdamW skips it."""
        state = self.state[weight]
        if not state:
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight))
        momentum = group["betas"][0]
        direction = orthogonalize_matrix(weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - momentum), momentum))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(direction, alpha=0.2 * group["lr"] * max(weight.shape) ** 0.5)
        weight.grad = None


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved close to 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


OPTIMIZERS: dict[str, type[torch.optim.Adam]] = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}


def create_plateau_scheduler(optimizer: torch.optim.Optimizer) -> LRSchedulerConfigType:
    """Return the config of a scheduler that lowers the learning rate when the validation loss stalls."""
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=2)
    return {"scheduler": scheduler, "monitor": MONITORED_METRIC, "strict": False}


def create_linear_scheduler(optimizer: torch.optim.Optimizer, step_count: float) -> LRSchedulerConfigType:
    """Return the config of a scheduler with linear warmup, a constant phase, and linear decay to 0 at `step_count`."""
    if step_count <= 0:
        raise FitlightError(f"the linear schedule requires a positive max_epochs or max_steps, got {step_count} steps")

    def compute_multiplier(step: int) -> float:
        return max(0, min((step + 1) / (WARMUP_FRACTION * step_count), 1, (1 - step / step_count) / DECAY_FRACTION))

    return {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, compute_multiplier), "interval": "step"}
