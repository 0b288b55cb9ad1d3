"""Indices of the entries of a [series, time, item] table."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


def compute_row_keys(series: Tensor, steps: Tensor) -> Tensor:
    """Return a unique integer key for each (series, step) pair."""
    return steps << 32 | series


@dataclass(frozen=True)
class Indices:
    """Entries of a [series, time, item] table, sorted by step. An item is a feature, or a subset of features.

    The fields are on the CPU, for control flow. The properties are on `device`, for indexing: a CPU index would
    synchronise a GPU.
    """

    series: Tensor
    steps: Tensor
    items: Tensor
    device: torch.device

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Indices":
        """Return the true entries of a boolean [series, time, item] `mask`."""
        steps, series, items = mask.transpose(0, 1).nonzero().cpu().T.contiguous()
        return cls(series, steps, items, mask.device)

    def select_entries(self, entries: Tensor) -> "Indices":
        """Return the subset at `entries`, which must be strictly increasing."""
        if len(entries) == len(self.steps):
            return self
        return Indices(self.series[entries], self.steps[entries], self.items[entries], self.device)

    @property
    def cells(self) -> tuple[Tensor, Tensor, Tensor]:
        """The index into a [series, time, item] tensor."""
        return *self.rows, self.device_items

    @cached_property
    def rows(self) -> tuple[Tensor, Tensor]:
        """The index into a [series, time] tensor."""
        return self._to_device(self.series), self._to_device(self.steps)

    @cached_property
    def device_items(self) -> Tensor:
        """The `items`, on the device."""
        return self._to_device(self.items)

    def _to_device(self, index: Tensor) -> Tensor:
        return index.to(self.device, non_blocking=True)

    def find_unique_rows(self) -> tuple["Indices", Tensor]:
        """Return the first entry of each (series, step) pair, and each entry's index into those, on the device."""
        _, inverse, counts = compute_row_keys(self.series, self.steps).unique_consecutive(
            return_inverse=True, return_counts=True
        )
        first = counts.cumsum(0) - counts
        return Indices(self.series[first], self.steps[first], self.items[first], self.device), self._to_device(inverse)
