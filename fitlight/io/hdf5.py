"""Atomic creation of HDF5 files, and opening them for reading."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from fitlight.core.errors import FitlightError
from fitlight.io.files import NO_LOCK_ERRNOS, write_atomically


@contextmanager
def create_hdf5(path: Path, sources: Iterable[Path] = ()) -> Iterator[h5py.File]:
    """Yield a new HDF5 file that is written with `write_atomically`.

    It is written through a Python file object, because HDF5's default driver crashes on a full disk.
    """
    with (
        write_atomically(path, sources) as temporary_path,
        temporary_path.open("w+b") as stream,
        h5py.File(stream, "w") as file,
    ):
        yield file


def open_hdf5(path: str | Path) -> h5py.File:
    """Open an HDF5 file for reading, without a lock if the file system supports none."""
    try:
        try:
            return h5py.File(path)
        except OSError as error:
            if error.errno not in NO_LOCK_ERRNOS:
                raise
            return h5py.File(path, locking=False)
    except BlockingIOError as error:
        raise FitlightError(f"{path} is locked by a program that has it open for writing: close it there") from error
    except PermissionError:
        raise
    except OSError as error:
        raise FitlightError(f"{path} is damaged, or is not an HDF5 file") from error
