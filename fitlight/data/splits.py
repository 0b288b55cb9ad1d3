"""The assignment of series to the training, validation and test splits."""

from typing import Literal

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.data.cohort import Cohort

Split = Literal["train", "val", "test", "all"]
SPLITS = ("train", "val", "test")
DEFAULT_SPLIT_SETTINGS = (0.15, 0.2, 0)
"""The default `val_share`, `test_share` and `split_seed`."""
SPLIT_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "held_out"), "test"),
}


def assign_splits(cohort: Cohort, val_share: float, test_share: float, seed: int) -> np.ndarray:
    """Return each series' split, shaped [series]. Whole groups are assigned at random.

    The assignment is stratified by label, so that a rare outcome appears in as many splits as possible. A split that
    the source specifies is kept; if it has no validation series, they are taken from its training series.
    """
    groups = cohort.ids if cohort.groups is None else cohort.groups
    strata = np.zeros(len(groups), np.int64)
    if cohort.labels is not None and cohort.schema.task != "regression":
        has_positive = np.logical_or.reduceat(cohort.labels > 0.5, cohort.starts)
        strata = np.unique(has_positive, axis=0, return_inverse=True)[1].ravel()
    if cohort.splits is None:
        return _split_stratified(groups, strata, val_share, test_share, seed)
    splits = cohort.splits.astype("U5")
    is_train = cohort.splits == "train"
    if "val" not in splits and is_train.any():
        splits[is_train] = _split_stratified(groups[is_train], strata[is_train], val_share, 0, seed)
    return splits


def split_chronologically(series_count: int, val_share: float, test_share: float) -> np.ndarray:
    """Return the splits of chronologically ordered series: training first, then validation, then test."""
    return np.repeat(SPLITS, _compute_split_sizes(series_count, val_share, test_share))[:series_count]


def _compute_split_sizes(count: int, val_share: float, test_share: float) -> list[int]:
    """Return the size of each of `SPLITS`. From a `count` of 3, a split with a positive share is never empty."""
    held_out_sizes = [max(round(share * count), int(share > 0 and count > 2)) for share in (val_share, test_share)]
    return [max(count - sum(held_out_sizes), 0), *held_out_sizes]


def _split_stratified(
    groups: np.ndarray, strata: np.ndarray, val_share: float, test_share: float, seed: int
) -> np.ndarray:
    """Return [series] splits from [series] `groups` and `strata`. A group is in the highest stratum of its series."""
    names, group_indices = np.unique(groups, return_inverse=True)
    group_strata = np.zeros(len(names), np.int64)
    np.maximum.at(group_strata, group_indices, strata)
    order = np.lexsort((np.random.default_rng(seed).random(len(names)), group_strata))
    sizes = _compute_split_sizes(len(names), val_share, test_share)
    # Interleave the splits evenly along the groups, which are sorted by stratum.
    positions = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    ordered_splits = np.repeat(SPLITS, sizes)[np.argsort(positions, kind="stable")][: len(names)]
    return ordered_splits[np.argsort(order)][group_indices]


def normalise_split_names(names: np.ndarray, groups: np.ndarray, source_name: str) -> np.ndarray:
    """Return a user's [series] split `names` spelled as in `SPLITS`. Raise if one of `groups` is in two splits."""
    if unknown_names := [name for name in np.unique(names).tolist() if name.lower() not in SPLIT_BY_ALIAS]:
        raise FitlightError(f"{source_name} holds {unknown_names[0]!r}, but a split is train, val or test")
    splits = [SPLIT_BY_ALIAS[name.lower()] for name in names.tolist()]
    split_by_group: dict[str, str] = {}
    for group, split in zip(groups.tolist(), splits, strict=True):
        if split_by_group.setdefault(group, split) != split:
            raise FitlightError(f"{source_name} puts the group {group} in both {split_by_group[group]} and {split}")
    return np.array(splits)
