"""The origin of a table: a file, the shards in a directory or a glob, or a data frame."""

import glob
import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from fitlight.core.errors import FitlightError

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SHARD_SUFFIXES = (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, ".csv", ".tsv", ".psv", ".gz")
"""The suffixes of the files in a directory that count as shards."""


def remove_extension(file_name: str) -> str:
    """Return `file_name` without a table's extension, such as .csv or .csv.gz."""
    stem, suffix = os.path.splitext(file_name)  # noqa: PTH122
    return remove_extension(stem) if suffix.lower() in (*SHARD_SUFFIXES, ".txt") else file_name


@dataclass(frozen=True)
class Origin:
    """Either `files` or a `frame`, with the `name` that identifies it in error messages."""

    name: str
    files: tuple[Path, ...] = ()
    frame: pa.Table | None = None
    categories: dict[int, list[str]] = field(default_factory=dict)
    """By column index: the categories of a pandas Categorical, in the order of their codes."""

    @classmethod
    def from_path(cls, name: str | Path, excluded_files: Collection[Path] = ()) -> Self:
        """Create an origin from a file, a directory or a glob.

        `excluded_files`, such as a labels file in the same directory, do not count as shards.
        """
        path = Path(name).expanduser()
        if path.is_file():
            return cls(str(path), (path,))
        if path.is_dir():
            candidates = [
                file
                for file in path.rglob("*")
                if file.suffix.lower() in SHARD_SUFFIXES
                and not any(part.startswith((".", "_", "~$")) for part in file.relative_to(path).parts)
            ]
        else:
            candidates = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        excluded = {file.resolve() for file in excluded_files}
        if not (files := sorted(file for file in candidates if file.is_file() and file.resolve() not in excluded)):
            raise FitlightError(f"the directory {path} contains no table" if path.is_dir() else f"{path} is not a file")
        return cls(str(path), tuple(files))

    @classmethod
    def from_frame(cls, frame: Any, name: str) -> Self:
        """Create an origin from a snapshot of a pandas or Polars frame, or an Arrow table.

        The named levels of a pandas index become columns.
        """
        if hasattr(frame, "reset_index"):
            named_levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
            frame = frame.reset_index(named_levels) if named_levels else frame
            # An Arrow column has one type, whereas an object column may mix numbers and strings. Other columns are
            # copied, because Arrow would share their memory and pandas may later modify it in place.
            columns = [
                column.astype("string") if column.dtype == object else column.copy() for _, column in frame.items()
            ]
            arrays = [pa.array(column, from_pandas=True) for column in columns]
            categories = {
                index: list(map(str, column.cat.categories))
                for index, column in enumerate(columns)
                if column.dtype == "category"
            }
            return cls(name, frame=pa.table(arrays, list(map(str, frame.columns))), categories=categories)
        frame = frame.collect() if hasattr(frame, "collect") else frame
        if not hasattr(frame, "__arrow_c_stream__"):
            raise FitlightError(f"{name} must be a path, or a pandas or Polars frame, got {type(frame).__name__}")
        return cls(name, frame=pa.table(frame))

    def list_file_ids(self) -> list[str]:
        """Return each file's path below the directory that contains them all, without its extension."""
        root = os.path.commonpath([file.parent for file in self.files] or [Path()])
        return [remove_extension(file.relative_to(root).as_posix()) for file in self.files]

    def hash_frame(self) -> str:
        """Return the SHA-256 hex digest of the frame's schema and contents."""
        assert self.frame is not None
        digest = hashlib.sha256(str(self.frame.schema).encode())
        for batch in self.frame.to_batches(1 << 16):
            digest.update(batch.serialize())
        return digest.hexdigest()
