"""Disk-backed arrays, which are memory-mapped or spooled and read in blocks to bound resident memory."""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

MAX_BLOCK_ELEMENTS = 1 << 21
MAX_SPOOL_MEMORY_BYTES = 100 << 20
ArrayLoader = Callable[[], np.ndarray]
"""A function that returns an array stored in a `Spool`."""


def iterate_row_slices(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield the row slices that divide a [row_count, column_count] array into blocks of `MAX_BLOCK_ELEMENTS`."""
    block_rows = max(1, MAX_BLOCK_ELEMENTS // max(column_count, 1))
    return (slice(start, min(start + block_rows, row_count)) for start in range(0, row_count, block_rows))


def iterate_blocks(array: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each block's row slice and contents, and release its pages afterwards."""
    for rows in iterate_row_slices(len(array), array[:1].size):
        yield rows, array[rows]
        release_pages(array)


def release_pages(*arrays: np.ndarray | None) -> None:
    """Remove the pages of memory-mapped `arrays` from this process's resident set. They stay in the page cache."""
    for array in arrays:
        mapping: object = array
        while isinstance(mapping, np.ndarray):
            mapping = mapping.base
        if isinstance(mapping, mmap.mmap) and hasattr(mapping, "madvise"):
            mapping.madvise(mmap.MADV_DONTNEED)


def create_temporary_array(*shape: int) -> np.ndarray:
    """Return a float32 array of zeros that is mapped from an anonymous temporary file."""
    with tempfile.TemporaryFile() as file:
        # Writing the zeros makes a full disk raise OSError here. A sparse file would crash the process later.
        for rows in iterate_row_slices(shape[0], int(np.prod(shape[1:]))):
            file.write(np.zeros((rows.stop - rows.start, *shape[1:]), np.float32).data)
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=shape)


class Spool(AbstractContextManager["Spool"]):
    """A store of one-dimensional arrays. Beyond `MAX_SPOOL_MEMORY_BYTES`, they spill to an anonymous file."""

    def __init__(self) -> None:
        self.byte_count = 0
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def store_array(self, array: np.ndarray) -> ArrayLoader:
        """Store `array`, and return a function that loads it."""
        self.byte_count += array.nbytes
        if self.byte_count <= MAX_SPOOL_MEMORY_BYTES:
            return lambda: array
        offset = self.file.seek(0, os.SEEK_END)
        array.tofile(self.file)
        return partial(self._read_array, offset, array.dtype, len(array))

    def _read_array(self, offset: int, dtype: np.dtype, length: int) -> np.ndarray:
        self.file.seek(offset)
        return np.fromfile(self.file, dtype, length)
