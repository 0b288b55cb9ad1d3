"""Shards: one zip file per finished batch, with chunks that are already compressed for the scores file."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from isal import isal_zlib

from fitlight.io.files import write_atomically

STEPS_PER_CHUNK = 64
"""The length of one series' HDF5 chunks. Chunks past the end of a series are not stored, and read as NaN."""


@dataclass
class ShardHeader:
    """A shard's metadata. The field names are the keys of its JSON header."""

    rows: list[int]
    """Each series' index in its data set."""
    per_series: dict[str, list[Any]]
    """The `series` ids and `length`, and optionally `start_time` and `patient`."""
    shapes: dict[str, list[int]]
    """The shape after [series, time] of each per-step array."""
    subsets: list[str]
    attributes: dict[str, Any]

    @classmethod
    def from_shard(cls, path: Path) -> Self:
        """Read the header of the shard at `path`."""
        with zipfile.ZipFile(path) as shard:
            return cls(**json.loads(shard.read("header")))

    def list_chunk_offsets(self) -> list[tuple[int, int]]:
        """Return each chunk's series index within the shard, and its first step."""
        return [
            (series, step)
            for series, length in enumerate(self.per_series["length"])
            for step in range(0, length, STEPS_PER_CHUNK)
        ]


def write_shard(path: Path, header: ShardHeader, arrays: Mapping[str, np.ndarray]) -> None:
    """Write float32 `arrays`, shaped [series, time, ...] if `header.shapes` lists them, and otherwise [series, ...]."""
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as shard:
        shard.writestr("header", json.dumps(asdict(header), default=lambda value: value.item()))
        for name, array in arrays.items():
            if name not in header.shapes:
                with shard.open(f"{name}.npy", "w") as stream:
                    np.save(stream, array)
                continue
            padding = [(0, 0), (0, -array.shape[1] % STEPS_PER_CHUNK), *[(0, 0)] * (array.ndim - 2)]
            padded = np.pad(array, padding, constant_values=np.nan)
            chunks = [
                isal_zlib.compress(padded[series, step : step + STEPS_PER_CHUNK].tobytes(), 1)
                for series, step in header.list_chunk_offsets()
            ]
            shard.writestr(f"{name} sizes", json.dumps([len(chunk) for chunk in chunks]))
            shard.writestr(name, b"".join(chunks))


def read_chunks(path: Path, name: str) -> Iterator[bytes]:
    """Yield the compressed chunks of the array `name`, in the order of `ShardHeader.list_chunk_offsets`."""
    with zipfile.ZipFile(path) as shard, shard.open(name) as stream:
        yield from map(stream.read, json.loads(shard.read(f"{name} sizes")))


def read_summaries(path: Path) -> dict[str, np.ndarray]:
    """Return the shard's arrays that have no time axis, by name."""
    with zipfile.ZipFile(path) as shard:
        return {
            name.removesuffix(".npy"): np.load(io.BytesIO(shard.read(name)))
            for name in shard.namelist()
            if name.endswith(".npy")
        }


def is_shard_intact(path: Path) -> bool:
    """Return whether `path` is a complete zip file with valid checksums."""
    try:
        with zipfile.ZipFile(path) as shard:
            return shard.testzip() is None
    except zipfile.BadZipFile, EOFError:
        return False
