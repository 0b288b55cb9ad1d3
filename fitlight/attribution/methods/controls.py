"""Control methods, which explain nothing or only part. A benchmark that one of them wins measures something else."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fitlight.attribution.draws import hash_history
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.methods.bases import BackgroundMethod, build_output_agnostic_arrays
from fitlight.attribution.settings import Seed
from fitlight.core.background import select_spaced_rows
from fitlight.core.imputation import forward_fill

MAX_SENSITIVITY_SERIES = 128
"""The number of background series on which `BlindMethod` measures the model's sensitivity."""


class ControlMethod(BackgroundMethod):
    """A control, whose scores are the same for every output."""

    compared_by_default = True
    by_output = False


@dataclass(eq=False, kw_only=True)
class RandomMethod(ControlMethod):
    """A control that scores each measurement with uniform noise.

    Args:
        seed: The random seed of the noise.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.METHODS["random"](model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "random"

    seed: Seed = 0

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        return build_output_agnostic_arrays(
            forward, (hash_history(self.seed, forward.x, forward.x.shape[2]) + 1) / 2**31
        )


class ChangeMethod(ControlMethod):
    """A control that scores the absolute change in x, in standard deviations. Its scores do not depend on the model.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.METHODS["change"](model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "change"

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        scale = forward.x.new_tensor(self.statistics.scale)[self.statistics.dynamic]
        return build_output_agnostic_arrays(forward, (forward.x - forward.previous_values).abs() / scale)


class ShiftMethod(ControlMethod):
    """A control that gives every measurement of a step the score KL(p_t ‖ p_t−1). It ranks steps, but not features.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.METHODS["shift"](model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "shift"

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        return build_output_agnostic_arrays(forward, forward.shift[..., None])


class BlindMethod(ControlMethod):
    """A control that is the same for every series. It ranks features by the model's sensitivity, earlier steps first.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.METHODS["blind"](model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "blind"

    @cached_property
    def sensitivity(self) -> Tensor:
        """[feature]: the mean absolute change of a background series' last prediction when a feature is held constant.

        The feature keeps the value that it has after the first fifth of the series.
        """
        series = self.background.series
        rows = torch.tensor(select_spaced_rows(len(series.lengths), MAX_SENSITIVITY_SERIES))
        changes = []
        for _, forward in self.iterate_forward_passes(series.select_rows(rows)):
            x = forward.x
            is_last = forward.batch.last_step_mask
            held_steps = torch.arange(x.shape[1], device=x.device).minimum(forward.batch.lengths[:, None] // 5)
            held = (
                forward_fill(x, forward.measured)
                .take_along_dim(held_steps[..., None], 1)
                .where(forward.source_steps >= 0, x)
            )
            masks = self.statistics.expand_to_groups(torch.eye(x.shape[2], dtype=torch.bool, device=x.device))
            predictions = [forward.predict_series(held.where(mask, x), is_last)[is_last] for mask in masks]
            changes.append((torch.stack(predictions, 1) - forward.prediction[is_last][:, None]).abs().sum(-1))
        return torch.cat(changes).mean(0).cpu()

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        tie_breaker = 1 + 1e-5 * torch.arange(forward.x.shape[1]).to(forward.x)[:, None]
        return build_output_agnostic_arrays(forward, self.sensitivity.to(forward.x) / tie_breaker)
