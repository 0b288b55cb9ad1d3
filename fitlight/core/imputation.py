"""Forward-fill imputation of the gaps between measurements. Tensors are [series, time, feature]."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fitlight.core.series import Series

UNLIMITED_FILL = 2**31
"""The fill limit of a feature that is forward-filled until its next measurement."""


def find_last_measured(measured: Tensor) -> Tensor:
    """Return the step of the latest measurement up to each step, or -1 before the first."""
    steps = torch.arange(measured.shape[1], device=measured.device)[:, None]
    return steps.where(measured, -1).cummax(1).values


def count_steps_since(last_measured: Tensor) -> Tensor:
    """Return the number of steps since `last_measured`, which is the result of `find_last_measured`."""
    return torch.arange(last_measured.shape[1], device=last_measured.device)[:, None] - last_measured


def forward_fill(x: Tensor, measured: Tensor) -> Tensor:
    """Return `x` with each gap replaced by the latest measurement. Values before the first one are unchanged."""
    last_measured = find_last_measured(measured)
    return x.gather(1, last_measured.clamp(min=0)).where(last_measured >= 0, x)


def get_previous_values(x: Tensor, measured: Tensor) -> Tensor:
    """Return the latest measurement strictly before each step. The first step keeps its value."""
    return torch.cat([x[:, :1], forward_fill(x, measured)[:, :-1]], 1)


def find_source_steps(x: Tensor, measured: Tensor, fill_limit: Tensor) -> Tensor:
    """Return the step at which each value was measured, or from which it was forward-filled; else -1.

    A gap beyond its [feature] `fill_limit` does not count as forward-filled, even if it equals the measurement.
    """
    last_measured = find_last_measured(measured)
    return last_measured.where((count_steps_since(last_measured) <= fill_limit) & (forward_fill(x, measured) == x), -1)


def find_fill_limits(batches: Iterable[Series]) -> list[int]:
    """Return the number of steps for which each feature is forward-filled, as in pandas' `ffill(limit=...)`.

    The limit is `UNLIMITED_FILL` unless some gap differs from the latest measurement. That gap's value is then assumed
    to be the constant fill value, and the limit is the maximum age of a forward-filled value that differs from it.
    """
    batch_limits = []
    for batch in batches:
        is_copy = (forward_fill(batch.values, batch.measured) == batch.values)[batch.valid]
        batch_limits.append(torch.full(is_copy.shape[1:], -1))
        if not is_copy.all():
            values = batch.values[batch.valid]
            fill_value = values.where(~is_copy, torch.nan).nanmedian(0).values
            last_measured = find_last_measured(batch.measured)
            ages = count_steps_since(last_measured).where(last_measured >= 0, 0)[batch.valid]
            max_ages = ages.where(is_copy & (values != fill_value), 0).amax(0)
            batch_limits[-1] = max_ages.where(~fill_value.isnan(), -1).cpu()
    return [UNLIMITED_FILL if limit < 0 else limit for limit in torch.stack(batch_limits).amax(0).tolist()]
