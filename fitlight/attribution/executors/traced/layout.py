"""The roles of a traced tensor's axes, and the batch of counterfactuals that a replay computes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fitlight.attribution.executors.traced.graph import Node, TracingError

Role = Literal["feature", "series", "time", "keys", "last_step"]
"""What a factor of an axis indexes.

- `feature`: neither series nor steps, such as columns, channels and attention heads.
- `series`, `time`: the first two axes of the model's input.
- `keys`: the steps that attention attends to.
- `last_step`: the series, after the model has selected their last step or pooled over time. In a replay every changed
  step is the last of its prefix, so this factor indexes (row, lag) pairs.
"""


class Factor(NamedTuple):
    """One of the logical dimensions that are flattened into an axis."""

    role: Role
    size: int


Axis = tuple[Factor, ...]
"""The factors of one axis, outermost first. An axis of size 1 has none."""


def make_feature_axis(size: int) -> Axis:
    return () if size == 1 else (Factor("feature", size),)


def is_feature_axis(axis: Axis) -> bool:
    """Return whether `axis` indexes neither series nor steps. That includes every axis of size 1."""
    return all(factor.role == "feature" for factor in axis)


def get_roles(axis: Axis) -> tuple[Role, ...]:
    return tuple(factor.role for factor in axis)


def merge_feature_factors(factors: Iterable[Factor]) -> Axis:
    """Return `factors` with adjacent feature factors merged, since a reshape may split their product in any way."""
    merged: list[Factor] = []
    for factor in factors:
        if merged and factor.role == merged[-1].role == "feature":
            factor = Factor("feature", merged.pop().size * factor.size)
        merged.append(factor)
    return tuple(merged)


@dataclass(frozen=True)
class Layout:
    """The axes of a tensor, and the alignment of its time axis with the model's input."""

    axes: tuple[Axis, ...]
    offset: int = 0
    """Index i of the time axis belongs to step i + offset: it depends on the input up to that step."""

    def has_role(self, role: Role) -> bool:
        return any(role in get_roles(axis) for axis in self.axes)

    def is_time_dim(self, dim: int) -> bool:
        """Return whether time is the only factor of axis `dim`."""
        return get_roles(self.axes[dim]) == ("time",)

    def find_dim(self, role: Role) -> int:
        """Return the index of the axis whose only factor has `role`, or raise `TracingError` if there is none."""
        for dim, axis in enumerate(self.axes):
            if get_roles(axis) == (role,):
                return dim
        raise TracingError(f"it mixes steps in a tensor that has no {role} axis of its own")

    def replace_axis(self, dim: int, *axes: Axis, offset: int | None = None) -> "Layout":
        """Return a copy with axis `dim` replaced by zero or more `axes`, and with `offset` if it is not None."""
        return Layout((*self.axes[:dim], *axes, *self.axes[dim + 1 :]), self.offset if offset is None else offset)


@dataclass
class ReplayBatch:
    """Counterfactuals that each change `lag_count` steps of a recorded series, from `start_step` on."""

    series: Tensor
    """[group], on the device: the index of the recorded series that each group of rows changes."""
    copy_count: int
    """The number of consecutive rows in each group."""
    start_step: int
    lag_count: int
    changed: dict[Node, Tensor] = field(default_factory=dict)
    """The counterfactual values of each node. They have its recorded layout, but only the changed steps."""
    group_steps: Tensor | None = None
    """[group], on the device: overrides `start_step`. It requires one lag, and `Plan.needs_common_start` false."""

    def get_shape(self, layout: Layout) -> list[int]:
        """Return the shape of the changed values of a node with `layout`."""
        row_count = len(self.series) * self.copy_count
        sizes = {
            "series": row_count,
            "last_step": row_count * self.lag_count,
            "time": self.lag_count,
            "keys": self.start_step - layout.offset + self.lag_count,
        }
        return [prod([sizes.get(role, size) for role, size in axis]) for axis in layout.axes]

    def select_recorded(
        self, tensor: Tensor, layout: Layout, first_lag: int = 0, count: int | None = None, per_copy: bool = True
    ) -> Tensor:
        """Return this batch's series and steps of a recorded tensor, broadcastable to changed values with `layout`.

        Args:
            tensor: The recorded values.
            layout: The layout of `tensor`, or of a tensor that it is broadcast against.
            first_lag: The first step to select, relative to `start_step`.
            count: The number of steps to select. By default `lag_count`.
            per_copy: Whether each series is repeated `copy_count` times.
        """
        if self.group_steps is not None and layout.has_role("time"):
            return self._gather_by_group(tensor, layout, self.group_steps + (first_lag - layout.offset), per_copy)
        start = self.start_step - layout.offset
        step_ranges = {
            "time": (start + first_lag, self.lag_count if count is None else count),
            "keys": (0, start + self.lag_count),
        }
        dims = [
            dim for dim in range(-tensor.ndim, 0) if tensor.shape[dim] > 1 and not is_feature_axis(layout.axes[dim])
        ]
        # Steps are sliced before series are gathered, so that less is copied.
        for dim in sorted(dims, key=lambda dim: step_ranges.keys().isdisjoint(get_roles(layout.axes[dim]))):
            axis = layout.axes[dim]
            tensor = tensor.unflatten(dim, [size for _, size in axis])
            for factor_dim, (role, _) in enumerate(axis, dim - len(axis) + 1):
                if role in step_ranges:
                    tensor = narrow_clamped(tensor, factor_dim, *step_ranges[role])
                elif role != "feature":
                    repeats = (self.copy_count if per_copy else 1) * (self.lag_count if role == "last_step" else 1)
                    rows = self.series if repeats == 1 else self.series[:, None].expand(-1, repeats).flatten()
                    tensor = tensor.index_select(factor_dim, rows)
            tensor = tensor.flatten(dim - len(axis) + 1, dim)
        return tensor

    def _gather_by_group(self, tensor: Tensor, layout: Layout, time_indices: Tensor, per_copy: bool) -> Tensor:
        """Return `select_recorded` of one step, whose index on the time axis is given by [group] `time_indices`."""
        dims = layout.find_dim("series"), layout.find_dim("time")
        sizes = [layout.axes[dim][0].size for dim in dims]
        tensor = tensor[(None,) * (len(layout.axes) - tensor.ndim)].movedim(dims, (0, 1))
        rows = tensor.expand(*sizes, *tensor.shape[2:])[self.series, time_indices.clamp(max=sizes[1] - 1)]
        rows = rows[:, None].expand(-1, self.copy_count if per_copy else 1, *rows.shape[1:]).flatten(0, 1)
        return rows[:, None].movedim((0, 1), dims)

    def select_window(self, node: Node, layout: Layout, first_lag: int, count: int) -> Tensor:
        """Return `count` steps of `node` from `first_lag` on: recorded values at negative lags, then changed ones."""
        changed = self.changed[node]
        if (first_lag, count) == (0, self.lag_count):
            return changed
        dim = layout.find_dim("time")
        past_count = min(count, max(-first_lag, 0))
        pieces = [self.select_recorded(node.value, layout, first_lag, past_count)] if past_count else []
        if count > past_count:
            pieces.append(changed.narrow(dim, max(first_lag, 0), count - past_count))
        return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]


def narrow_clamped(tensor: Tensor, dim: int, start: int, count: int) -> Tensor:
    """Return `tensor.narrow(dim, start, count)`, repeating the last element for indices past the end.

    In a replay those indices are steps that the model sliced off, so their values reach no output.
    """
    if start + count <= tensor.shape[dim]:
        return tensor.narrow(dim, start, count)
    indices = torch.arange(start, start + count, device=tensor.device)
    return tensor.index_select(dim, indices.clamp(max=tensor.shape[dim] - 1))
