"""Adaptive integrated gradients (Sundararajan et al., 2017) that satisfy completeness exactly, on steep models too.

Each segment of the straight path has three nodes. The gradient of the logit is interpolated between them and weighted
by the slope of the sigmoid, and the residual of the segment's exact change is distributed over its attributions. A
segment whose gradients do not reproduce that change is bisected. Here a logit is a prediction on the scale of the
likelihood's `apply_link`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fitlight.attribution.why.intervals import Intervals

MAX_BISECTION_DEPTH = 14
MAX_PENDING_SEGMENTS = 16
"""A path that needs a greater depth, or more segments at once, has jumps or noise that gradients cannot resolve.

A small tolerance allows more segments: up to 2 / √tolerance.
"""
_GRID = torch.linspace(0, 1, 17, dtype=torch.float64)
_NODE_INDICES = [0, 8, 16]
"""The indices of a segment's three nodes in `_GRID`."""
_QUADRATIC_BASIS_INTEGRALS = torch.stack(
    [
        _GRID - 3 / 2 * _GRID**2 + 2 / 3 * _GRID**3,
        2 * _GRID**2 - 4 / 3 * _GRID**3,
        2 / 3 * _GRID**3 - 1 / 2 * _GRID**2,
    ]
)
"""[node, grid point]: the integrals, from 0, of the Lagrange polynomials of the nodes."""
_LINEAR_BASIS = torch.stack([(1 - 2 * _GRID).relu(), 1 - (2 * _GRID - 1).abs(), (2 * _GRID - 1).relu()])
"""[node, grid point]: the weights of linear interpolation."""


def integrate_path(
    intervals: Intervals, baseline: Tensor, observed: Tensor, target: int, tolerance: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Integrate the gradient of one target along the straight path between two inputs.

    Args:
        intervals: The intervals, whose predictions at their ends are explained.
        baseline: [interval, lag, column]: the inputs at the start of the path.
        observed: The inputs at its end.
        target: The index of the target in `intervals.outputs`.
        tolerance: The largest error of a segment, as a fraction of the sum of the absolute attributions.

    Returns:
        The attributions, [interval, lag, column]; the predictions at both ends of the path, [interval, 2]; and whether
        the integral converged, [interval].
    """
    inverse_link = intervals.forward.likelihood.apply_inverse_link
    change = observed - baseline
    max_segments = max(MAX_PENDING_SEGMENTS, 2 / tolerance**0.5)
    attributions = torch.zeros_like(change.flatten(1), dtype=torch.float64)
    is_resolved = torch.ones(len(change), dtype=torch.bool)

    def evaluate_nodes(rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits at [segment, node] `positions`, and each input's term of their path derivative."""
        node_rows = rows.repeat_interleave(positions.shape[1])
        weights = positions.flatten().to(change)[:, None, None]
        logits, gradients = intervals.compute_gradients(
            node_rows, lambda block: baseline[node_rows[block]].lerp(observed[node_rows[block]], weights[block]), target
        )
        return logits.view(positions.shape), gradients.unflatten(0, positions.shape).mul_(change[rows, None]).flatten(2)

    rows = torch.arange(len(change))
    segment_starts = torch.zeros(len(rows), dtype=torch.float64)
    logits, derivatives = evaluate_nodes(rows, segment_starts[:, None] + torch.tensor([0, 0.5, 1]))
    endpoints = inverse_link(logits[:, ::2])
    for depth in range(MAX_BISECTION_DEPTH + 1):
        width = 0.5**depth
        integrals, errors = _integrate_segments(logits, derivatives, width, inverse_link)
        norms = attributions.index_add(0, rows.to(change.device), integrals.nan_to_num(0, 0, 0)).abs().sum(1)[rows]
        rounding_errors = 1e-6 * inverse_link(logits).abs().amax(1)
        is_converged = (errors <= tolerance * norms + rounding_errors).cpu()
        attributions.index_add_(0, rows[is_converged].to(change.device), integrals[is_converged])
        pending_counts = rows[~is_converged].bincount(minlength=len(change))
        is_resolved &= pending_counts <= (max_segments // 2 if depth < MAX_BISECTION_DEPTH else 0)
        is_bisected = ~is_converged & is_resolved[rows]
        if not is_bisected.any():
            break
        new_logits, new_derivatives = evaluate_nodes(
            rows[is_bisected], segment_starts[is_bisected, None] + width * torch.tensor([0.25, 0.75])
        )
        logits = _bisect_segments(logits[is_bisected], new_logits)
        derivatives = _bisect_segments(derivatives[is_bisected], new_derivatives)
        rows = rows[is_bisected].repeat(2)
        segment_starts = torch.cat([segment_starts[is_bisected], segment_starts[is_bisected] + width / 2])
    return attributions.view(change.shape), endpoints, is_resolved


def _bisect_segments(nodes: Tensor, midpoints: Tensor) -> Tensor:
    """Return the nodes of all first halves, then of all second halves, from 3 `nodes` and 2 `midpoints` a segment."""
    return torch.cat([torch.stack([nodes[:, half], midpoints[:, half], nodes[:, half + 1]], 1) for half in (0, 1)])


def _integrate_segments(
    logits: Tensor, derivatives: Tensor, width: float, inverse_link: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the attributions of each segment's change, [segment, input], and their estimated error, [segment]."""
    basis_integrals = width * _QUADRATIC_BASIS_INTEGRALS.to(logits)
    integrated_logits = derivatives.sum(2).double() @ basis_integrals
    residuals = logits - integrated_logits[:, _NODE_INDICES]
    grid_logits = integrated_logits + residuals @ _LINEAR_BASIS.to(logits)
    increments = grid_logits.diff()
    increments = increments.where(increments.abs() > 1e-6, 1e-6)
    slopes = (inverse_link(grid_logits[:, :-1] + increments) - inverse_link(grid_logits[:, :-1])) / increments
    attributions = ((slopes @ basis_integrals.diff().T).to(derivatives)[:, None] @ derivatives)[:, 0].double()
    errors = (residuals.diff().abs() * slopes.unflatten(1, (2, -1)).amax(2)).sum(1)
    return enforce_completeness(attributions, inverse_link(logits[:, 2]) - inverse_link(logits[:, 0])), errors


def enforce_completeness(attributions: Tensor, total: Tensor) -> Tensor:
    """Return [row, input, ...] `attributions` corrected to sum to the [row, ...] `total`.

    Each correction is proportional to the attribution's absolute value, so a 0 stays 0.
    """
    magnitudes = attributions.abs()
    return attributions + magnitudes * ((total - attributions.sum(1)) / magnitudes.sum(1).clamp(min=1e-300))[:, None]
