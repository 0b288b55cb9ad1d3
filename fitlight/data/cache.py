"""The cache of binned cohorts, one HDF5 file each, and the hash that names them."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np

from fitlight.core.schema import Schema
from fitlight.data.cohort import Cohort
from fitlight.data.disk import iterate_blocks
from fitlight.io.files import acquire_file_lock, check_writable, restrict_permissions
from fitlight.io.hdf5 import create_hdf5

CACHE_VERSION = 3
"""Increment it when reading changes but trained models still suit the result, so that only caches are rebuilt."""


def hash_json(*parts: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the JSON of `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def load_or_create_cache(path: Path, read_cohort: Callable[[], Cohort], source_files: Sequence[Path]) -> Cohort:
    """Return the cohort cached at `path`. If the file is absent or damaged, first write it from `read_cohort()`.

    The file's permissions are restricted to those of `source_files`.
    """
    if cohort := _try_load_cohort(path, source_files):
        return cohort
    check_writable(path.parent)
    # On NFS, replacing a file invalidates it for the ranks that have mapped it. So one rank writes and the rest wait.
    with acquire_file_lock(path.with_name(f".{path.stem}.lock")):
        if cohort := _try_load_cohort(path, source_files):
            return cohort
        if path.exists():
            logging.getLogger("fitlight").warning(f"The cache {path} is damaged, so the source is read again.")
        _save_cohort(read_cohort(), path, source_files)
    return _load_cohort(path)


def _try_load_cohort(path: Path, source_files: Sequence[Path]) -> Cohort | None:
    """Return the cached cohort and restrict its file's permissions, or return None if it is absent or damaged."""
    try:
        cohort = _load_cohort(path)
    except OSError, LookupError, ValueError:
        return None
    with suppress(PermissionError):  # Only the owner can change the permissions of another user's cache.
        restrict_permissions(path, path, source_files)
    return cohort


def _save_cohort(cohort: Cohort, path: Path, source_files: Sequence[Path]) -> None:
    """Write each array field as a contiguous dataset, which can be memory-mapped, and the schema as JSON."""
    fields = vars(cohort) | {"schema": np.array([json.dumps(cohort.schema.to_dict())])}
    with create_hdf5(path, source_files) as file:
        for name, array in fields.items():
            if isinstance(array, np.ndarray) and name not in ("starts", "patients"):
                array = np.strings.encode(array) if array.dtype.kind == "U" else array
                dataset = file.create_dataset(name, array.shape, array.dtype)
                for rows, block in iterate_blocks(array):
                    dataset[rows] = block


def _load_cohort(path: Path) -> Cohort:
    """Read what `_save_cohort` wrote."""
    with h5py.File(path, locking=False) as file:
        arrays = {name: _load_array(dataset, path) for name, dataset in file.items()}
    return Cohort(Schema.from_dict(json.loads(arrays.pop("schema")[0])), **arrays)


def _load_array(dataset: h5py.Dataset, path: Path) -> np.ndarray:
    """Memory-map a dataset of steps, so that batches read it on demand, or read a one-dimensional one in full."""
    if dataset.ndim > 1 and dataset.size:
        return np.memmap(path, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape)
    return np.strings.decode(dataset[:]) if dataset.dtype.kind == "S" else dataset[:]
