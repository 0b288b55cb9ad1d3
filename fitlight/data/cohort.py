"""A whole data set before imputation and scaling, and the binning of readings into its steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.data import disk
from fitlight.data.scaling import Scaling

MAX_SERIES_STEPS = 100_000
MAX_FEATURES = 5000
MAX_COHORT_CELLS = 2_000_000_000


@dataclass
class Cohort:
    """Series concatenated along time, so that ragged lengths need no padding. `steps` is the sum of `lengths`."""

    schema: Schema
    ids: np.ndarray
    """[series], strings."""
    lengths: np.ndarray
    values: np.ndarray
    """[steps, feature], in the original units; NaN where not measured. A static feature is repeated at every step."""
    labels: np.ndarray | None = None
    """[steps, output]; NaN where unknown. A label per series is repeated, and classes are one-hot."""
    inputs: np.ndarray | None = None
    """[steps, feature]: the model's input, if the source has already imputed and scaled it."""
    groups: np.ndarray | None = None
    """[series]: the patient id. All series of one group are in one split."""
    splits: np.ndarray | None = None
    """[series]: "train", "val", "test", or "other" for none of them, if the source specifies the split."""
    start_times: np.ndarray | None = None
    """[series], strings: an ISO 8601 time, or a number if the source's times are numeric."""
    truth: np.ndarray | None = None
    truth_active: np.ndarray | None = None
    notes: np.ndarray | None = None
    """The lines of a summary of the source, for the user."""

    @cached_property
    def starts(self) -> np.ndarray:
        """[series]: the index of each series' first step."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def patients(self) -> np.ndarray:
        """[series]: the index of each series' group. Without `groups`, each series is a group."""
        return np.arange(len(self.ids)) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    def find_rows(self, ids: str | int | Sequence[str | int]) -> np.ndarray:
        """Return the row index of each of `ids`."""
        row_by_id = {series_id: row for row, series_id in enumerate(self.ids.tolist())}
        try:
            return np.array([row_by_id[str(series_id)] for series_id in np.atleast_1d(np.array(ids, object))])
        except KeyError as error:
            raise FitlightError(
                f"the data has no series {error.args[0]}; its ids begin {self.ids[:3].tolist()}"
            ) from None

    def get_step_mask(self, rows: np.ndarray) -> np.ndarray:
        """Return a boolean [steps] mask of the steps that belong to the series in `rows`."""
        return np.repeat(np.isin(np.arange(len(self.ids)), rows), self.lengths)

    def sample_steps(self, rows: np.ndarray, max_cells: int) -> tuple[np.ndarray, np.ndarray]:
        """Select evenly spaced series among the sorted `rows`, with about `max_cells` values at most.

        Returns:
            A boolean [steps] mask of their steps, and each selected step's series index within the sample.
        """
        rows = rows[:: -(-int(self.lengths[rows].sum()) * self.values.shape[1] // max_cells)]
        return self.get_step_mask(rows), np.repeat(np.arange(len(rows)), self.lengths[rows])

    def get_batch(self, rows: np.ndarray, scaling: Scaling) -> Series:
        """Return the series in `rows`, padded, imputed and scaled."""
        lengths = self.lengths[rows]
        steps = np.arange(lengths.max())
        valid = steps < lengths[:, None]
        indices = np.where(valid, self.starts[rows, None] + steps, 0)

        def gather_padded(array: np.ndarray) -> torch.Tensor:
            block = np.asarray(array[indices], np.float32)
            disk.release_pages(array)
            block[~valid] = np.nan
            return torch.from_numpy(block)

        raw = gather_padded(self.values)
        values = scaling.prepare_inputs(raw) if self.inputs is None else gather_padded(self.inputs)
        return Series(
            values=values.where(torch.from_numpy(valid)[..., None], 0),
            measured=~raw.isnan(),
            lengths=torch.from_numpy(lengths),
            ids=self.ids[rows].tolist(),
            rows=torch.from_numpy(rows),
            raw=raw,
            labels=None if self.labels is None else gather_padded(self.labels),
            truth=None if self.truth is None else gather_padded(self.truth),
            truth_active=None if self.truth_active is None else gather_padded(self.truth_active),
            start_times=None if self.start_times is None else self.start_times[rows].tolist(),
            patients=None if self.groups is None else torch.from_numpy(self.patients[rows]),
        )

    def select_features(self, names: list[str]) -> Self:
        """Return the same series with only the features in `names`, in that order."""
        if names == self.schema.names:
            return self
        column_by_name = {name: column for column, name in enumerate(self.schema.names)}
        columns = [column_by_name[name] for name in names]
        arrays = {key: getattr(self, key) for key in ("values", "inputs", "truth", "truth_active")}
        return replace(
            self,
            schema=replace(self.schema, features=tuple(self.schema.features[column] for column in columns)),
            **{key: array[:, columns] for key, array in arrays.items() if array is not None},
        )

    @classmethod
    def from_series(cls, series: Series, schema: Schema) -> Self:
        """Create a cohort from a batch that is already imputed and scaled."""
        series = series.to("cpu")
        inputs = series.values[series.valid].float().numpy()
        values = np.where(series.measured[series.valid].numpy(), inputs, np.nan)
        return cls(schema, np.arange(len(series.lengths)).astype(str), series.lengths.numpy(), values, inputs=inputs)


def check_feature_count(feature_count: int) -> None:
    """Raise if `feature_count` exceeds `MAX_FEATURES`."""
    if feature_count > MAX_FEATURES:
        raise FitlightError(
            f"the data has {feature_count:,} features, and the limit is {MAX_FEATURES:,}: "
            f"select some with {format_option('features')}"
        )


def check_cohort_size(lengths: np.ndarray, feature_count: int) -> None:
    """Raise if a cohort with these [series] `lengths` would exceed the size limits. Call it before allocating one."""
    if lengths.max() > MAX_SERIES_STEPS or float(lengths.sum()) * feature_count > MAX_COHORT_CELLS:
        raise FitlightError(
            f"the data has {lengths.sum():,.0f} steps of {feature_count:,} features, up to {lengths.max():,.0f} per "
            f"series; the limits are {MAX_COHORT_CELLS:,} cells in total and {MAX_SERIES_STEPS:,} steps per series: "
            "use a longer step"
        )


def bin_readings(
    lengths: np.ndarray, width: int, series: np.ndarray, step: np.ndarray, feature: np.ndarray, value: np.ndarray
) -> np.ndarray:
    """Return the mean of the readings in each cell, shaped [steps, width], with NaN in cells without a reading.

    Readings that are NaN or outside their series are dropped.

    Args:
        lengths: [series]: the number of steps.
        width: The number of features.
        series: [reading]: the series index.
        step: [reading]: the step index within the series.
        feature: [reading]: the feature index.
        value: [reading].
    """
    check_cohort_size(lengths, width)
    is_valid = (step >= 0) & (step < lengths[series]) & ~np.isnan(value)
    cells = ((np.cumsum(lengths) - lengths)[series[is_valid]] + step[is_valid]) * width + feature[is_valid]
    cell_count = int(lengths.sum()) * width
    sums = np.bincount(cells, value[is_valid], cell_count).astype(np.float64, copy=False)
    with np.errstate(invalid="ignore"):
        sums /= np.bincount(cells, minlength=cell_count)
    return sums.astype(np.float32).reshape(-1, width)
