"""The record of a model's training data. Checkpoints store it, so the field names are a file format."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fitlight.core.schema import Schema
from fitlight.core.statistics import FeatureStatistics
from fitlight.data.cohort import Cohort
from fitlight.data.membership import SplitRecord
from fitlight.data.scaling import Scaling
from fitlight.data.validation.profiles import FeatureProfile

MAX_SAMPLED_CELLS = 1 << 23
MIN_SERIES_COUNT = 10
"""The number of series needed to estimate a feature's distribution. One very sick patient is not representative."""


@dataclass(frozen=True)
class TrainingDistribution:
    """Each feature's range in the training series, in its original units, and how many of them measure it."""

    low: list[float]
    high: list[float]
    """The 1st and 99th percentiles. Both are 0 for a binary feature, or one in under `MIN_SERIES_COUNT` series."""
    share: list[float]
    """The fraction of series in which the feature is measured."""
    profiles: list[dict[str, Any]] | None = None
    """The fields of each feature's `FeatureProfile`. Older checkpoints have none."""

    @classmethod
    def from_cohort(cls, cohort: Cohort, rows: np.ndarray) -> Self:
        """Estimate the distribution from a sample of the series in `rows`."""
        step_mask, series_indices = cohort.sample_steps(rows, MAX_SAMPLED_CELLS)
        estimates = []
        for column in cohort.values[step_mask].T:
            measured = ~np.isnan(column)
            profile = FeatureProfile.from_column(column, series_indices)
            has_range = profile.series_count >= MIN_SERIES_COUNT and not np.isin(column[measured], (0, 1)).all()
            low, high = np.percentile(column[measured], [1, 99]).tolist() if has_range else (0.0, 0.0)
            estimates.append((low, high, profile.series_count / (series_indices[-1] + 1).item(), asdict(profile)))
        return cls(*map(list, zip(*estimates, strict=True)))


@dataclass(frozen=True)
class TrainingData:
    """A description of the data that a model was trained on."""

    schema: Schema
    scaling: Scaling
    fingerprint: str
    statistics: FeatureStatistics | None = None
    """Set only for a generator."""
    random_walk: float | None = None
    """The validation loss of a random walk, which a trained generator should beat."""
    typical: list[float] | None = None
    usual_rate: list[float] | None = None
    """This and `typical` are arguments of `Background`, so that the baseline is the same on any other data."""
    usual: TrainingDistribution | None = None
    members: SplitRecord | None = field(default=None, compare=False, repr=False)
    """The series of each split. It is stored in a private file, never in the checkpoint."""
    source_files: tuple[Path, ...] = field(default=(), compare=False, repr=False)
    """The files whose permissions limit those of a checkpoint. They are not stored."""

    def mark_untrained(self) -> Self:
        """Return a copy for a background or an untrained generator, which removes no series from a user's split."""
        return replace(self, members=self.members and replace(self.members, is_trained=False))

    @property
    def is_from_tensors(self) -> bool:
        """Whether the training data was plain tensors, whose preprocessing is unknown."""
        return self.scaling.is_identity and self.usual is None and not self.schema.outputs
