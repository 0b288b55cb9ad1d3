"""A `Dataset` over a cohort, and a sampler that keeps metrics exact under DDP."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset, DistributedSampler

from fitlight.core.series import Series
from fitlight.data.cohort import Cohort
from fitlight.data.scaling import Scaling

PLACEHOLDER_INDEX = -1


@dataclass
class CohortSubset(Dataset[Series]):
    """The series of a cohort at `rows`. It returns whole batches, which need no collation."""

    cohort: Cohort
    scaling: Scaling
    rows: np.ndarray
    source_files: Sequence[Path] = ()
    warnings: Sequence[str] = ()
    """The warnings about the selection of `rows`, which a scores file stores."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> Series:
        if indices != [PLACEHOLDER_INDEX]:
            return self.cohort.get_batch(self.rows[indices], self.scaling)
        batch = self.cohort.get_batch(np.array([0]), self.scaling)
        batch.lengths.zero_()
        batch.measured.zero_()
        return batch


class UnpaddedDistributedSampler(DistributedSampler[int]):
    """One rank's shard of the series, without the duplicates that would bias metrics.

    Lightning needs a batch on every rank, so a rank without series gets a placeholder of length 0.
    """

    def __init__(self, dataset: CohortSubset, world_size: int, rank: int) -> None:
        super().__init__(dataset, world_size, rank, shuffle=False)
        self.indices = range(rank, len(dataset), world_size) or [PLACEHOLDER_INDEX]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)
