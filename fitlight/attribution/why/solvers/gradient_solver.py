"""The solver of differentiable models: integrated gradients, and Shapley values for the columns without a gradient."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fitlight.attribution.why.intervals import Intervals
from fitlight.attribution.why.solvers.integrated_gradients import integrate_path
from fitlight.attribution.why.solvers.protocol import AttributionSolver, PermutationSampling, SolverContext
from fitlight.attribution.why.solvers.sampled_shapley import compute_shapley_parts


@dataclass(frozen=True)
class GradientSolver(AttributionSolver):
    """Where columns with and without a gradient both change, it averages over changing either kind first."""

    name = "gradients"
    context: SolverContext

    @classmethod
    def from_context(cls, context: SolverContext) -> Self | None:
        return cls(context) if context.is_differentiable.any() else None

    def attribute_change(
        self,
        intervals: Intervals,
        baseline: Tensor,
        observed: Tensor,
        source_lags: Tensor | None,
        sampling: PermutationSampling,
    ) -> Tensor:
        is_smooth = self.context.is_differentiable.to(baseline.device)
        is_changed = (baseline != observed).any(1)
        has_smooth = (is_changed & is_smooth).any(1).cpu()
        has_discrete = (is_changed & ~is_smooth).any(1).cpu()
        mixed_rows = (has_smooth & has_discrete).nonzero()[:, 0]
        mixed_count = len(mixed_rows)
        target_count = intervals.outputs.shape[1]
        parts = baseline.new_zeros(*baseline.shape, target_count, dtype=torch.float64)

        def build_changes(is_unmixed: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """Return rows, and their inputs before and after `columns` change: first, last, or with no others."""
            rows = torch.cat([mixed_rows, mixed_rows, is_unmixed.nonzero()[:, 0]])
            before = baseline[rows]
            before[mixed_count : 2 * mixed_count] = baseline[mixed_rows].where(columns, observed[mixed_rows])
            return rows, before, observed[rows].where(columns, before)

        def apply_shapley(rows: Tensor, before: Tensor, after: Tensor, endpoints: Tensor) -> Tensor:
            row_lags = None if source_lags is None else source_lags[rows]
            return compute_shapley_parts(
                intervals.select_rows(rows), before, after, endpoints, self.context.players, row_lags, sampling
            )

        discrete_endpoints = parts.new_zeros(0, 2, target_count)
        if has_smooth.any():
            rows, before, after = build_changes(has_smooth & ~has_discrete, is_smooth)
            integrals = [
                integrate_path(intervals.select_rows(rows), before, after, target, self.context.tolerance)
                for target in range(target_count)
            ]
            path_parts, endpoints, is_resolved = (torch.stack(field, -1) for field in zip(*integrals, strict=True))
            if len(failed := (~is_resolved.all(1)).nonzero()[:, 0]):
                path_parts[failed] = apply_shapley(rows[failed], before[failed], after[failed], endpoints[failed])
            parts.index_add_(0, rows.to(parts.device), path_parts)
            # The starts of a mixed row's two paths are the endpoints of changing the other columns first, and their
            # ends are the endpoints of changing them last.
            mixed_endpoints = endpoints[: 2 * mixed_count].unflatten(0, (2, mixed_count))
            discrete_endpoints = mixed_endpoints.transpose(0, 2).flatten(0, 1)
        if has_discrete.any():
            rows, before, after = build_changes(has_discrete & ~has_smooth, ~is_smooth)
            unmixed = slice(2 * mixed_count, None)
            if len(rows[unmixed]):
                predictions = [intervals.select_rows(rows[unmixed]).predict_all(x[unmixed]) for x in (before, after)]
                discrete_endpoints = torch.cat([discrete_endpoints, torch.stack(predictions, 1)])
            parts.index_add_(0, rows.to(parts.device), apply_shapley(rows, before, after, discrete_endpoints))
        parts[mixed_rows] /= 2
        return parts
