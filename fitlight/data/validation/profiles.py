"""Aggregate statistics of one training feature, and the tests of new data against them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtrc

QUANTILE_LEVELS = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99])
MIN_CELL_SIZE = 5
"""The fewest series that have a stored code, or lie between or beyond stored quantiles, so that none is singled out."""
MAX_CODE_COUNT = 10
MAX_CODE = 99
"""Larger integers, such as years, are quantities."""
MIN_UNSEEN_CODE_SHARE = 0.1
MIN_UNIT_FACTOR = 1.3
MAX_ENRICHMENT = 10
"""The factor by which a range of values is at most more frequent in a subgroup that is a tenth of the training data."""
MAX_RESCALED_TAIL_SHARE = 0.12
"""The fraction of rescaled series that may be over 10% beyond either outer 2.5% quantile of the training data."""
MAX_CODE_P_VALUE = 0.01
MAX_RANGE_P_VALUE = 0.001
"""It is lower because many ranges are tested."""


def compute_series_medians(column: np.ndarray, series_indices: np.ndarray) -> np.ndarray:
    """Return the lower median of a [step] `column` in each series that measures it, shaped [series]."""
    measured = ~np.isnan(column)
    sorted_values = column[measured][np.lexsort((column[measured], series_indices[measured]))]
    _, starts, counts = np.unique(series_indices[measured], return_index=True, return_counts=True)
    return sorted_values[starts + (counts - 1) // 2].astype(float)


def round_significant(values: np.ndarray) -> np.ndarray:
    """Return `values` rounded to three significant digits."""
    return np.array([float(f"{value:.3g}") for value in values.tolist()])


def _select_levels(series_count: int) -> np.ndarray:
    """Return the symmetric quantile levels, with the median, that are `MIN_CELL_SIZE` series apart, shaped [level]."""
    spacing = MIN_CELL_SIZE / max(series_count, 1) - 1e-9
    levels = [0.5] if spacing <= 0.5 else []
    for level in QUANTILE_LEVELS[QUANTILE_LEVELS > 0.5]:
        if levels and min(level - levels[-1], 1 - level) >= spacing:
            levels.append(level)
    return np.array([*(1 - level for level in levels[:0:-1]), *levels])


@dataclass(frozen=True)
class FeatureProfile:
    """The distribution of a feature over the training series. Checkpoints store it, so the fields are a file format."""

    series_count: int
    """The number of series that measure the feature."""
    levels: list[float]
    quantiles: list[float]
    """Those of the series' medians at `levels`, to three significant digits."""
    mean: float | None
    """Likewise their mean, or None without `levels`."""
    codes: list[int]
    """All values of a feature that has only a few small integers, or else none."""

    @classmethod
    def from_column(cls, column: np.ndarray, series_indices: np.ndarray) -> Self:
        """Estimate the profile of a [step] `column`, in which NaN is not measured."""
        medians = compute_series_medians(column, series_indices)
        levels = _select_levels(len(medians))
        quantiles = round_significant(np.quantile(medians, levels)).tolist() if len(levels) else []
        values = np.unique(column[~np.isnan(column)])
        has_codes = (
            len(levels)
            and 1 < len(values) <= MAX_CODE_COUNT
            and np.isin(values, np.arange(-MAX_CODE, MAX_CODE + 1)).all()
            and all(len(np.unique(series_indices[column == value])) >= MIN_CELL_SIZE for value in values)
        )
        mean = float(f"{medians.mean():.3g}") if len(levels) else None
        codes = values.astype(int).tolist() if has_codes else []
        return cls(len(medians), levels.round(3).tolist(), quantiles, mean, codes)

    @property
    def median(self) -> float | None:
        return self.quantiles[len(self.quantiles) // 2] if self.quantiles else None

    def find_unseen_code(self, column: np.ndarray, series_indices: np.ndarray) -> float | None:
        """Return the commonest integer of a [step] `column` outside `codes`, if many series have one, or None."""
        if not self.codes:
            return None
        is_unseen = (column == column.round()) & ~np.isin(column, self.codes)
        unseen_count, total = (len(np.unique(series_indices[mask])) for mask in (is_unseen, ~np.isnan(column)))
        if unseen_count < MIN_UNSEEN_CODE_SHARE * total or not unseen_count:
            return None
        if bdtrc(unseen_count - 1, total, 1 / (self.series_count + 1)) > MAX_CODE_P_VALUE:
            return None  # The training data may lack a rare code by chance.
        values, counts = np.unique(column[is_unseen], return_counts=True)
        # A count or a score may exceed its training maximum, but it keeps its minimum and skips no value.
        is_extension = (values == self.codes[-1] + 1 + np.arange(len(values))).all() and self.codes[0] in column
        return None if is_extension and len(self.codes) > 2 else float(values[counts.argmax()])

    def is_rescaled(self, medians: np.ndarray) -> bool:
        """Return whether the new [series] `medians` are better explained by a factor than by a subgroup of patients.

        They must be concentrated in a range that was rare in the training data, and fit that data after rescaling.
        """
        if self.codes or not self.median or (factor := np.median(medians) / self.median) <= 0:
            return False
        if 1 / MIN_UNIT_FACTOR < factor < MIN_UNIT_FACTOR:
            return False
        # Open intervals leave out ties, which may hold more of the training data than the levels show.
        edges = np.array([-np.inf, *self.quantiles, np.inf])
        shares = np.array([0, *self.levels, 1])
        rounded = np.sort(round_significant(medians))
        counts = np.searchsorted(rounded, edges, "left") - np.searchsorted(rounded, edges, "right")[:, None]
        limits = (MAX_ENRICHMENT * (shares - shares[:, None])).clip(0, 1)
        is_candidate = (counts >= 3) & (limits > 0)
        if not (bdtrc(counts[is_candidate] - 1, len(medians), limits[is_candidate]) < MAX_RANGE_P_VALUE).any():
            return False
        lower, upper = np.interp([0.025, 0.975], self.levels, self.quantiles)
        rescaled = medians / factor
        tail_share = max((rescaled < lower / 1.1).mean(), (rescaled > upper * 1.1).mean())
        return bool(tail_share <= MAX_RESCALED_TAIL_SHARE)
