"""The DataModule, which takes a source through caching, splitting and scaling to batches."""

import copy
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numpy as np
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, default_convert

from fitlight.core.background import BackgroundSample, select_baseline_rows, select_spaced_rows
from fitlight.core.baseline import Baseline
from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.data.cache import CACHE_VERSION, hash_json, load_or_create_cache
from fitlight.data.cohort import Cohort
from fitlight.data.loading import CohortSubset, UnpaddedDistributedSampler
from fitlight.data.membership import RestoredSplits, SplitRecord, restore_splits
from fitlight.data.scaling import Preparation, Scaling
from fitlight.data.splits import Split, assign_splits
from fitlight.data.training_data import TrainingData, TrainingDistribution
from fitlight.data.validation.compatibility import (
    check_distribution_shift,
    check_features_present,
    check_input_format,
    compare_with_training_data,
    format_comparison,
)
from fitlight.io.files import hash_files

log = logging.getLogger("fitlight")


class SeriesDataModule(LightningDataModule):
    """A data set. A subclass implements `read`, and lists the `files` and `settings` that determine its result."""

    name: str = "data"
    """The `<set>` in the names of its configs."""
    built_in = True
    """Whether `predict` may train models for it without `--train`."""
    training_schema: Schema | None = None
    """In a copy from `prepare_for` that reads the source again: the schema of the models' training data."""
    trained_on: TrainingData | None = None
    """In a copy from `prepare_for` for models that were trained on other data: the record of that data."""
    shift: dict[str, dict[str, float | None]] | None = None
    """In such a copy: the statistics of each feature, beside those of the training data."""
    has_real_ids: ClassVar[bool] = True
    """Whether an id identifies the same series in another data set of this class."""
    cause_window: ClassVar[int | None] = None
    """If the ground truth marks the causes of onsets: the number of steps up to an onset in which its cause lies."""
    _logged_warnings: set[str]
    """In a copy from `prepare_for`: the split warnings that it or its copies have logged."""
    tensors_requested = False
    """Whether the user has called `tensors`, and so knows the format of the model's input."""
    revision: ClassVar[int] = 1
    """Increment it when the result of `read` changes, so that older caches and runs stop matching."""

    def __init__(
        self,
        batch_size: int = 100,
        split: Split | None = None,
        val_share: float = 0.15,
        test_share: float = 0.2,
        split_seed: int = 0,
        compress_tails: bool = True,
        preparation: Preparation | None = None,
        cache: str | None = "data/cache",
        checked: list[str] | None = None,
    ) -> None:
        """Store the settings. The source is read on first use.

        Args:
            batch_size: Series per batch, on each rank.
            split: The series to explain. By default `test` on the data that the models were trained on, else `all`.
            val_share: The fraction of patients held out for validation.
            test_share: The fraction of patients held out for testing.
            split_seed: The seed of the random assignment of patients to splits.
            compress_tails: Whether long-tailed features, such as most labs, are put on a logarithm-like scale.
            preparation: Your own model's feature order, scaling and fill rule, to use instead of fitted ones.
            cache: The directory for binned copies of source files, or null for none.
            checked: Features, or `length`, that are exempt from the checks for label leakage and distribution shift.
        """
        super().__init__()
        if batch_size < 1:
            raise FitlightError(f"batch_size must be at least 1, got {batch_size}")
        if min(val_share, test_share) < 0 or val_share + test_share >= 1:
            raise FitlightError(f"val_share {val_share} and test_share {test_share} must be ≥ 0 and add up to under 1")
        self.batch_size = batch_size
        self.split = split
        self.cache = cache
        self.checked = checked or []
        self.split_settings = (val_share, test_share, split_seed)
        self.compress_tails = compress_tails
        self.preparation = Preparation.from_mapping(preparation) if isinstance(preparation, Mapping) else preparation

    def read(self) -> Cohort:
        """Read the source, and bin it into a cohort."""
        raise NotImplementedError

    def files(self) -> list[Path]:
        """Return the source files, downloading them if necessary."""
        return []

    def settings(self) -> dict[str, Any]:
        """Return everything besides the files' contents that changes the result of `read`."""
        return {}

    def get_ground_truths(self, batch: Series) -> dict[str, Tensor]:
        """Return a boolean [series, time, feature] mask of the important cells for each ground-truth definition."""
        truths = {"changes": batch.truth, "active": batch.truth_active}
        return {name: truth == 1 for name, truth in truths.items() if truth is not None}

    @cached_property
    def source_files(self) -> list[Path]:
        return self.files()

    @cached_property
    def _source_hash(self) -> str:
        return hash_json(self.name, self.revision, self.settings(), hash_files(self.source_files))

    @property
    def fingerprint(self) -> str:
        """A hash of the source's contents, the settings and the splits. It does not depend on file paths."""
        return hash_json(
            self._source_hash, self.split_settings, self.compress_tails, self.preparation and asdict(self.preparation)
        )

    def _compute_fingerprint(self, revision: int) -> str:
        """Return the fingerprint that this data had at an earlier `revision`."""
        other = self.copy_with(revision=revision)
        vars(other).pop("_source_hash", None)
        return other.fingerprint

    @cached_property
    def cohort(self) -> Cohort:
        """The binned source, with the features of any `preparation`."""
        cohort = self._load_cohort()
        if cohort.notes is not None:
            log.info("\n".join(cohort.notes))
        if self.preparation:
            check_features_present(cohort.schema, self.preparation.features, self.name, "the preparation names")
            cohort = cohort.select_features(self.preparation.features)
        return cohort

    def _load_cohort(self) -> Cohort:
        """Return the result of `read`, through the cache if there is one and the source has files."""
        if self.cache is None or not self.source_files:
            return self.read()
        requested_format = (
            self.training_schema and self.training_schema.to_dict(),
            self.preparation and self.preparation.features,
        )
        key = hash_json(self._source_hash, requested_format, version("fitlight"), CACHE_VERSION)
        return load_or_create_cache(Path(self.cache) / f"{self.name}-{key}.h5", self.read, self.source_files)

    @cached_property
    def splits(self) -> np.ndarray:
        """[series]. The held-out splits have no series or patient that the models are known to have been trained on."""
        return self._restored_splits.splits if self._restored_splits else self.assign_splits()

    @cached_property
    def _restored_splits(self) -> RestoredSplits | None:
        if not (self.trained_on and self.trained_on.members and self.has_real_ids):
            return None
        return restore_splits(self.cohort, self.assign_splits(), self.split_settings, self.trained_on.members)

    def get_split_warnings(self, split: str | None) -> list[str]:
        """Return the count of the series that are left out of `split`, with the reason, if there are any."""
        restored = self._restored_splits if split in ("val", "test") else None
        return [restored.warnings[split]] if restored and split in restored.warnings else []

    def _check_held_out(self, split: Split) -> None:
        """Raise if `split` may contain training series, and log its warnings once."""
        if split not in ("val", "test") or not self.has_real_ids or not self.trained_on:
            return
        if not (self.trained_on.members or self.trained_on.is_from_tensors) and self.cohort.splits is None:
            raise FitlightError(
                "the models were trained on other data than this, and no record of their series is beside the "
                f"checkpoint, so its {split} split may contain training series: set {format_option('split', 'all')} "
                f"or {format_option('split_column')}"
            )
        for warning in self.get_split_warnings(split):
            if split not in self.splits:
                raise FitlightError(f"{warning[:-1]}, so it is empty: set {format_option('split', 'all')}")
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                log.warning(f"warning    {warning}")

    def assign_splits(self) -> np.ndarray:
        """Return each series' split, shaped [series], regardless of any trained models."""
        return assign_splits(self.cohort, *self.split_settings)

    def get_rows(self, split: Split) -> np.ndarray:
        """Return the row indices of the series in `split`, which must not be empty."""
        if split not in get_args(Split):
            raise FitlightError(f"split must be one of {', '.join(get_args(Split))}, got {split!r}")
        self._check_held_out(split)
        rows = np.flatnonzero((self.splits == split) | (split == "all"))
        if not len(rows):
            raise FitlightError(f"the {split} split of {self.name} is empty: the data has {len(self.splits)} series")
        return rows

    @cached_property
    def scaling(self) -> Scaling:
        """The identity for prepared inputs, else that of the `preparation`, else a fitted one."""
        if self.cohort.inputs is not None:
            return Scaling.create_identity(len(self.cohort.schema.features))
        return self.preparation.to_scaling() if self.preparation else self.fit_scaling()

    def fit_scaling(self) -> Scaling:
        """Return a scaling that is fitted on the training split."""
        values = self.cohort.values[self.cohort.get_step_mask(self.get_rows("train"))]
        event_columns = {column for column, feature in enumerate(self.cohort.schema.features) if feature.event}
        return Scaling.from_values(values, self.compress_tails, event_columns)

    def describe_training_data(self) -> TrainingData:
        """Return the record that a model trained on this data stores in its checkpoint."""
        baseline = Baseline.from_background(self.get_background(for_why=True))
        return TrainingData(
            self.cohort.schema,
            self.scaling,
            self.fingerprint,
            typical=baseline.values.tolist(),
            usual_rate=baseline.rate.tolist(),
            usual=(
                TrainingDistribution.from_cohort(self.cohort, self.get_rows(self.background_split))
                if self.has_real_ids
                else None
            ),
            members=(
                SplitRecord.from_cohort(self.cohort, self.splits, self.fingerprint, self.split_settings)
                if self.has_real_ids
                else None
            ),
            source_files=_select_distinct_permissions(self.source_files),
        )

    @property
    def background_split(self) -> Split:
        return "train" if (self.splits == "train").any() else "all"

    def get_background(self, trained_on: TrainingData | None = None, for_why: bool = False) -> BackgroundSample:
        """Return a background of evenly spaced series from the `background_split`.

        Args:
            trained_on: A model's training data, whose schema and baseline to use.
            for_why: Whether to sample fewer series if they are long or wide, as `Why` does.
        """
        rows = self.get_rows(self.background_split)
        schema = trained_on.schema if trained_on else self.cohort.schema
        max_length = int(self.cohort.lengths[rows].max())
        sample = (
            select_baseline_rows(len(rows), max_length, len(schema.names)) if for_why else select_spaced_rows(len(rows))
        )
        batch = self.cohort.get_batch(rows[sample], self.scaling)
        return BackgroundSample(
            batch.values,
            measured=batch.measured,
            lengths=batch.lengths,
            feature_names=schema.names,
            context=schema.context,
            categorical=schema.categorical,
            fill_limit=self.scaling.fill_limit,
            typical=trained_on.typical if trained_on else None,
            usual_rate=trained_on.usual_rate if trained_on else None,
        )

    def copy_with(self, **attributes: Any) -> Self:
        """Return a shallow copy with other `attributes`, such as `batch_size` or `split`. It shares the loaded data."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def prepare_for(self, trained_on: TrainingData) -> Self:
        """Return a copy whose series are read, ordered and scaled as a model's training data was.

        Raises:
            FitlightError: If this data is incompatible with `trained_on`.
        """
        schema = trained_on.schema
        is_training_data = trained_on.fingerprint == self.fingerprint
        data = self
        if self.training_schema is None and not (is_training_data and self._matches_schema(schema)):
            data = self.copy_with(training_schema=schema, trained_on=None if is_training_data else trained_on)
            data._logged_warnings = set()
            for name in ("cohort", "splits", "_restored_splits"):
                vars(data).pop(name, None)
        has_fixed_scaling = data.cohort.inputs is not None or self.preparation
        check_input_format(data.cohort, data.scaling if has_fixed_scaling else None, trained_on, self.name)
        if not is_training_data and trained_on.fingerprint in map(self._compute_fingerprint, range(1, self.revision)):
            log.warning(f"The models were trained on an earlier version's reading of {self.name}: train them again.")
            is_training_data = True
            data = data if trained_on.members else data.copy_with(trained_on=None)
        cohort = data.cohort.select_features(schema.names)
        if not is_training_data and self.has_real_ids:
            check_distribution_shift(cohort, trained_on, self.checked)
            if (shift := compare_with_training_data(cohort, trained_on)) and shift != self.shift:
                log.info(format_comparison(shift))
                data = data.copy_with(shift=shift)
        split = self.split or ("test" if is_training_data else "all")
        prepared = data.copy_with(cohort=cohort, scaling=trained_on.scaling, split=split)
        prepared._check_held_out(split)
        return prepared

    def get_shift_attributes(self) -> dict[str, str]:
        """Return the result attribute `shift`, as JSON, or no attribute if there is no comparison."""
        return {"shift": json.dumps(self.shift)} if self.shift else {}

    def _matches_schema(self, expected: Schema) -> bool:
        actual = self.cohort.schema
        return (actual.names, actual.outputs, actual.task) == (expected.names, expected.outputs, expected.task)

    def tensors(self, split: Split = "all") -> Series:
        """Return a split as model input, to train your own on: `values`, `measured`, `lengths`, `labels` and `ids`."""
        self.tensors_requested = True
        return self.cohort.get_batch(self.get_rows(split), self.scaling)

    def __repr__(self) -> str:
        cohort = vars(self).get("cohort")
        return super().__repr__() if cohort is None or cohort.notes is None else "\n".join(cohort.notes)

    def batches(self, split: Split) -> Iterator[Series]:
        """Yield all batches of `split` in order, on every rank."""
        rows = self.get_rows(split)
        for start in range(0, len(rows), self.batch_size):
            yield self.cohort.get_batch(rows[start : start + self.batch_size], self.scaling)

    def create_loader(self, rows: np.ndarray, shuffle: bool = False) -> DataLoader[Series]:
        """Return a loader of the series in `rows`: shuffled, or else this rank's shard of them in order."""
        dataset = CohortSubset(self.cohort, self.scaling, rows, self.source_files, self.get_split_warnings(self.split))
        world_size, rank = (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        sampler = None if shuffle else UnpaddedDistributedSampler(dataset, world_size, rank)
        # The dataset returns whole batches, and `default_convert` passes a `Series` through unchanged.
        return DataLoader(
            dataset, batch_size=self.batch_size, shuffle=shuffle, sampler=sampler, collate_fn=default_convert
        )

    def train_dataloader(self) -> DataLoader[Series]:
        return self.create_loader(self.get_rows("train"), shuffle=True)

    def val_dataloader(self) -> DataLoader[Series]:
        return self.create_loader(self.get_rows("val"))

    def test_dataloader(self) -> DataLoader[Series]:
        return self.create_loader(self.get_rows("test"))

    def predict_dataloader(self) -> DataLoader[Series]:
        return self.create_loader(self.get_rows(self.split or "test"))


def _select_distinct_permissions(files: list[Path]) -> tuple[Path, ...]:
    """Return the absolute path of one of `files` for each combination of directory, mode and group."""
    statuses = {path: path.stat() for path in map(Path.resolve, files) if path.exists()}
    return tuple({(path.parent, status.st_mode, status.st_gid): path for path, status in statuses.items()}.values())


class InMemoryDataModule(SeriesDataModule):
    """A data set over an existing cohort."""

    name = "x"
    has_real_ids = False

    def __init__(self, cohort: Cohort, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.source_cohort = cohort

    def read(self) -> Cohort:
        return self.source_cohort
