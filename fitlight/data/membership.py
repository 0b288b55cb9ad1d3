"""The record of the series that a model was trained on, and their recognition in changed data.

Ids can be recovered from their hashes by enumeration, so the record is private, and is never stored in a checkpoint.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from fitlight.data.cohort import Cohort
from fitlight.data.disk import release_pages
from fitlight.data.splits import DEFAULT_SPLIT_SETTINGS, SPLITS

Identity = Literal["same", "different", "unknown"]
"""Whether ids that occur in two data sets denote the same series or patients."""
TRAIN, VAL, UNSEEN = range(len(SPLITS))
NO_HASH = 0
MIN_CONTENT_BYTES = 16
"""The non-zero bytes of distinct float32 values that identify a series: about 8 small integers, or 4 fractions."""
MAX_RANKED_FEATURES = 32
RANK_BIN_COUNT = 16
MIN_PAIR_COUNT = 20
"""The number of shared ids from which uncorrelated values show that the ids denote different series."""
UNCONFIRMED_MATCH = "series or patients with the same ids, which may be the same ones"


@dataclass(frozen=True)
class SplitRecord:
    """The split and the signature of each series. Each array is [series], or [series, feature] for `ranks`."""

    key: str
    """The key of the id hashes."""
    settings: tuple[float, float, int]
    """The `val_share`, `test_share` and `split_seed` of the training data."""
    splits: np.ndarray
    """Indices into `SPLITS`."""
    series: np.ndarray
    patients: np.ndarray
    contents: np.ndarray
    """This, `series` and `patients` are 64-bit hashes of the values and ids, or `NO_HASH` where unavailable."""
    ranks: np.ndarray
    """The quantile bin of each series' mean, from 1, or 0 if not measured. It survives a new extraction."""
    is_trained: bool = True
    """False for a background or an untrained generator, which only summarise the series."""

    @classmethod
    def from_cohort(cls, cohort: Cohort, splits: np.ndarray, key: str, settings: tuple[float, float, int]) -> Self:
        """Record `cohort` and its [series] `splits`."""
        split_indices = np.select([splits == "train", splits == "val"], [TRAIN, VAL], UNSEEN).astype(np.int8)
        series = _hash_ids(cohort.ids, "series", key)
        patients = np.full_like(series, NO_HASH) if cohort.groups is None else _hash_ids(cohort.groups, "patient", key)
        return cls(key, settings, split_indices, series, patients, *_summarise_values(cohort))

    @classmethod
    def from_id_hashes(cls, members: Mapping[str, str], key: str) -> Self:
        """Convert the `members` of an older checkpoint: each split's series and patient id hashes, in hexadecimal."""
        parts = [np.frombuffer(bytes.fromhex(members[split]), "<i8") for split in SPLITS]
        hashes = np.concatenate(parts)
        splits = np.repeat(np.arange(len(SPLITS), dtype=np.int8), [len(part) for part in parts])
        ranks = np.zeros((len(hashes), 0), np.int8)
        return cls(key, DEFAULT_SPLIT_SETTINGS, splits, hashes, hashes, np.full_like(hashes, NO_HASH), ranks)


@dataclass(frozen=True)
class RestoredSplits:
    """The splits of data that differs from the models' training data."""

    splits: np.ndarray
    """[series]. A series that was removed from the user's `val` or `test` split has an empty name."""
    warnings: dict[str, str]
    """By split, the count of series that are left out or may have been trained on, and the reason."""


def restore_splits(
    cohort: Cohort, own_splits: np.ndarray, settings: tuple[float, float, int], record: SplitRecord
) -> RestoredSplits:
    """Return splits whose `val` has no training patient, and whose `test` has no training or validation patient.

    A split that the user gave, in the source or by other `settings` than the recorded ones, only loses series.
    Otherwise, data that overlaps the training data keeps the recorded splits, and its other series are in `test`.

    Args:
        cohort: The new data, with the models' features in their order.
        own_splits: [series]: its splits regardless of any models.
        settings: Its `val_share`, `test_share` and `split_seed`.
        record: The record of the training data.
    """
    confirmed, suspected, overlaps = _match_series(cohort, own_splits, record)
    is_declared = cohort.splits is not None
    is_user_split = is_declared or settings != record.settings or not overlaps
    splits = own_splits.astype("U5") if is_user_split else np.array(SPLITS)[np.minimum(confirmed, suspected)]
    keeps_confirmed = is_user_split and not record.is_trained
    warnings = {}
    for index, usage in ((VAL, "trained"), (UNSEEN, "trained or validated")):
        split = SPLITS[index]
        is_candidate = own_splits == split if is_user_split else np.ones(len(splits), bool)
        total = f"the {is_candidate.sum():,} series" + f" of the {split} split" * is_user_split
        exclusion = "are left out, because" if is_user_split else f"are left out of the {split} split, because"
        cause = f"the models were {usage} on" if record.is_trained else f"your model may have been {usage} on"
        clauses = []
        for is_match, is_kept, description in (
            (confirmed < index, keeps_confirmed, "them or their patients"),
            ((suspected < index) & (confirmed >= index), keeps_confirmed or is_declared, UNCONFIRMED_MATCH),
        ):
            if count := (is_candidate & is_match).sum():
                action = "are kept, although" if is_kept else exclusion
                clauses.append(f"{count:,} of {total} {action} {cause} {description}")
            if not is_kept:
                splits[(splits == split) & is_match] = ""
        if clauses:
            warnings[split] = "; ".join(clauses) + "."
    return RestoredSplits(splits, warnings)


def _match_series(cohort: Cohort, splits: np.ndarray, record: SplitRecord) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return each patient's lowest recorded split index by confirmed and by unconfirmed matches, each [series].

    The third result is whether any series or patient matches, in any split.
    """
    new = SplitRecord.from_cohort(cohort, splits, record.key, record.settings)
    series_rows, patient_rows = _find_rows(new.series, record.series), _find_rows(new.patients, record.patients)
    series_identity, patient_identity = (_infer_identity(new, record, rows) for rows in (series_rows, patient_rows))
    # Readmissions need not resemble each other, so another site's patient ids must collide as its series ids do.
    if patient_identity != "same":
        is_rare_collision = series_identity == "different" and 2 * sum(patient_rows >= 0) < sum(series_rows >= 0)
        patient_identity = "unknown" if is_rare_collision else series_identity
    matches = [
        ("same", _find_rows(new.contents, record.contents)),
        (series_identity, series_rows),
        (patient_identity, patient_rows),
    ]
    lowest = {identity: np.full(cohort.patients.max() + 1, UNSEEN) for identity in ("same", "unknown", "different")}
    for identity, rows in matches:
        np.minimum.at(lowest[identity], cohort.patients[rows >= 0], record.splits[rows[rows >= 0]])
    overlaps = any((rows >= 0).any() for identity, rows in matches if identity != "different")
    return lowest["same"][cohort.patients], lowest["unknown"][cohort.patients], overlaps


def _find_rows(hashes: np.ndarray, recorded_hashes: np.ndarray) -> np.ndarray:
    """Return a row of each of `hashes` in `recorded_hashes`, or -1, shaped [series]."""
    row_by_hash = {value: row for row, value in enumerate(recorded_hashes.tolist())} | {NO_HASH: -1}
    return np.array([row_by_hash.get(value, -1) for value in hashes.tolist()])


def _infer_identity(new: SplitRecord, record: SplitRecord, rows: np.ndarray) -> Identity:
    """Return whether the series of `new` are those at their [series] `rows` of `record`, judging by their values."""
    is_paired = rows >= 0
    contents = new.contents[is_paired]
    if ((contents == record.contents[rows[is_paired]]) & (contents != NO_HASH)).any():
        return "same"
    identity: Identity = "unknown"
    has_correlation = False
    for pairs in zip(new.ranks[is_paired].T, record.ranks[rows[is_paired]].T, strict=False):
        ranks = np.array(pairs)[:, np.all(pairs, 0)]
        pair_count = ranks.shape[1]
        if pair_count < MIN_PAIR_COUNT or not np.ptp(ranks, axis=1).all():
            continue
        correlation, standard_error = np.corrcoef(ranks)[0, 1], pair_count**-0.5
        if correlation > max(0.5, 4 * standard_error):
            return "same"
        has_correlation |= correlation > max(0.2, 3 * standard_error)
        identity = "unknown" if has_correlation else "different"
    return identity


def _summarise_values(cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """Return the `contents` and the `ranks` of a `SplitRecord`."""
    width = cohort.values.shape[1]
    columns = np.linspace(0, width - 1, min(width, MAX_RANKED_FEATURES)).round().astype(int)
    contents = np.full(len(cohort.ids), NO_HASH, np.int64)
    means = np.zeros((len(cohort.ids), len(columns)), np.float32)
    all_values = np.asarray(cohort.values)
    with np.errstate(invalid="ignore"):
        for row, (start, length) in enumerate(zip(cohort.starts.tolist(), cohort.lengths.tolist(), strict=True)):
            values = all_values[start : start + length].astype(np.float32, copy=False)
            measured = ~np.isnan(values)
            if np.count_nonzero(np.unique(values[measured]).view(np.uint8)) >= MIN_CONTENT_BYTES:
                digest = hashlib.blake2b(values[measured].tobytes(), digest_size=8).digest()
                contents[row] = int.from_bytes(digest, signed=True)
            means[row] = values.sum(0, where=measured)[columns] / measured.sum(0)[columns]
            if row % 64 == 0:
                release_pages(cohort.values)
    ranks = np.zeros(means.shape, np.int8)
    for column, column_ranks in zip(means.T, ranks.T, strict=True):
        known = column[~np.isnan(column)]
        column_ranks[~np.isnan(column)] = 1 + np.sort(known).searchsorted(known) * RANK_BIN_COUNT // max(len(known), 1)
    return contents, ranks


def _hash_ids(ids: np.ndarray, prefix: str, key: str) -> np.ndarray:
    """Return a keyed 64-bit hash of each id. Leading zeros and ".0" are ignored, as spreadsheets change them."""
    texts = (f"{prefix} {name.lstrip('0').removesuffix('.0')}".encode() for name in ids.tolist())
    digests = b"".join(hashlib.blake2b(text, digest_size=8, key=key.encode()).digest() for text in texts)
    return np.frombuffer(digests, "<i8").copy()
