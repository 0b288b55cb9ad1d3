"""The files of a MEDS data set, and the columns that the standard requires of them."""

import glob
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.splits import SPLIT_BY_ALIAS

BIRTH_CODE = "MEDS_BIRTH"
DEATH_CODE = "MEDS_DEATH"
"""The reserved prefixes, as in MEDS_DEATH//hospital."""
CODES_PATH = "metadata/codes.parquet"
SPLITS_PATH = "metadata/subject_splits.parquet"
TASK_DIRECTORIES = ("tasks", "labels")
SHARD_FILE_PATTERN = re.compile(r"\d+|(part|shard|chunk|data)[-_.]?\d.*")
LABEL_SQL_TYPES = {
    "boolean_value": "DOUBLE",
    "integer_value": "DOUBLE",
    "float_value": "DOUBLE",
    "categorical_value": "VARCHAR",
}
EVENT_COLUMNS = {"subject_id": pa.types.is_integer, "time": pa.types.is_timestamp, "code": None}
TASK_COLUMNS = {"subject_id": pa.types.is_integer, "prediction_time": pa.types.is_timestamp}


class DatasetLayout:
    """The Parquet files of a MEDS data set and of one of its tasks.

    Args:
        root: The directory that contains `data` and `metadata`.
        labels: The task's file or directory, which may be relative to `root`, `root/tasks` or `root/labels`. None
            selects the only task there.
    """

    def __init__(self, root: Path, labels: str | None) -> None:
        self.root = root
        self.event_files = _find_parquet_files(root / "data")
        if not self.event_files:
            raise FitlightError(
                f"{root} has no Parquet files in data/: set {format_option('root')} to a MEDS directory"
            )
        self.task_name, self.label_files = self._select_task(labels)
        # The metadata files are optional, so these lists may be empty.
        self.code_files = _find_parquet_files(root / CODES_PATH)
        self.split_files = _find_parquet_files(root / SPLITS_PATH)

    def _select_task(self, labels: str | None) -> tuple[str, list[Path]]:
        """Return the name and the files of the one task that `labels` selects."""
        directories = [self.root / name for name in TASK_DIRECTORIES]
        paths = directories
        if labels:
            paths = [directory / f"{labels}{suffix}" for directory in directories for suffix in ("", ".parquet")]
            paths = [path for path in dict.fromkeys(paths) if path.exists()]
            paths = paths or [path for path in (Path(labels).expanduser(), self.root / labels) if path.exists()][:1]
        tasks = [(path, task, files) for path in paths for task, files in self._group_shards(path).items()]
        if len(tasks) == 1:
            path, task, files = tasks[0]
            name = path.name if labels or task == path else task.relative_to(path).parts[0]
            return name.removesuffix(".parquet"), files
        choices = [task for _, task, _ in tasks] or [task for path in directories for task in self._group_shards(path)]
        names = [self._format_task(task) for task in choices]
        names = names if len(set(names)) == len(names) else [str(task) for task in choices]
        raise FitlightError(
            f"{format_option('labels')} must name one task's Parquet file or directory"
            f"{', or one of ' * bool(names)}{', '.join(names):.500}; got {labels!r}"
        )

    def _format_task(self, task: Path) -> str:
        """Return the shortest value of `labels` that is the path of `task`."""
        for name in TASK_DIRECTORIES:
            if self.root / name in task.parents:
                return str(task.relative_to(self.root / name)).removesuffix(".parquet")
        return str(task)

    def _group_shards(self, path: Path) -> dict[Path, list[Path]]:
        """Return the Parquet files at or below `path`, by the path of their task.

        A file is a shard if it is numbered, or if no sibling file has any of its subjects. A file or a directory is a
        shard if it is named like a split or like a shard of the events.
        """
        shard_names = {*SPLIT_BY_ALIAS}
        shard_names.update(
            *(file.relative_to(self.root / "data").with_suffix("").parts for file in self.event_files),
        )
        files_by_directory: dict[Path, list[Path]] = {}
        for file in _find_parquet_files(path):
            files_by_directory.setdefault(file.parent, []).append(file)
        tasks: dict[Path, list[Path]] = {}
        for directory, files in files_by_directory.items():
            named = [
                file for file in files if not (file.stem in shard_names or SHARD_FILE_PATTERN.fullmatch(file.stem))
            ]
            is_task_list = directory.parent == self.root and directory.name in TASK_DIRECTORIES
            if len(files) > 1 and named and not is_task_list and _have_disjoint_subjects(files):
                named = []
            for file in files:
                task = file if file in named or file == path else directory
                while task not in (path, file) and (task.name in shard_names or "=" in task.name):
                    task = task.parent
                tasks.setdefault(task, []).append(file)
        return {task: sorted(files) for task, files in tasks.items()}


def _have_disjoint_subjects(files: Sequence[Path]) -> bool:
    """Return whether each subject is in only one of the label `files`."""
    _check_schemas(files, TASK_COLUMNS)
    subjects = np.concatenate([np.unique(pq.ParquetFile(file).read(["subject_id"])[0]) for file in files])
    return len(np.unique(subjects)) == len(subjects)


def _find_parquet_files(path: Path) -> list[Path]:
    """Return `path` if it is a Parquet file, or else the sorted Parquet files below it that are not hidden.

    Symbolic links are followed, and a file with several paths is returned once.
    """
    if path.is_file():
        return [path] if path.suffix.lower() == ".parquet" else []

    def raise_error(error: OSError) -> None:
        raise FitlightError(f"cannot list {error.filename}: {error.strerror}") from error

    visited: set[Path] = set()
    files: dict[Path, Path] = {}
    for directory, directory_names, file_names in path.walk(True, raise_error, True) if path.is_dir() else ():
        visited.add(directory.resolve())
        directory_names[:] = sorted(
            name for name in directory_names if name[0] != "." and (directory / name).resolve() not in visited
        )
        for file in (directory / name for name in sorted(file_names) if name[0] != "."):
            if not file.exists():
                raise FitlightError(f"{file} is a symbolic link to {file.resolve()}, which does not exist")
            if file.suffix.lower() == ".parquet":
                files.setdefault(file.resolve(), file)
    return sorted(files.values())


def _check_schemas(files: Sequence[Path], required: Mapping[str, Callable[[pa.DataType], bool] | None]) -> None:
    """Raise unless each of `files` has the `required` columns, with types that satisfy their predicates."""
    for path in files:
        try:
            schema = pq.read_schema(path)
        except pa.ArrowInvalid as error:
            raise FitlightError(f"{path} is corrupt, or is not a Parquet file") from error
        for column, is_valid_type in required.items():
            if column not in schema.names:
                raise FitlightError(f"{path} is not MEDS: it has no column {column!r}")
            if is_valid_type and not is_valid_type(arrow_type := schema.field(column).type):
                raise FitlightError(f"{path} is not MEDS: its column {column!r} has type {arrow_type}")


def create_parquet_view(
    db: duckdb.DuckDBPyConnection,
    name: str,
    files: Sequence[Path],
    required: Mapping[str, Callable[[pa.DataType], bool] | None],
    optional: Mapping[str, str],
) -> None:
    """Validate the schemas of `files`, and create a view of the required and optional columns.

    Args:
        db: The connection that gets the view.
        name: The view's name.
        files: The Parquet files.
        required: A predicate on each required column's Arrow type, or None to accept any type.
        optional: The SQL type of each optional column. One that no file has is filled with NULL, and a list is joined
            with commas.
    """
    _check_schemas(files, required)
    table = db.read_parquet([glob.escape(str(path)) for path in files], hive_partitioning=False, union_by_name=True)
    sources = {
        column: f"array_to_string(list_distinct({column}), ', ')" if str(sql_type).endswith("[]") else column
        for column, sql_type in zip(table.columns, table.types, strict=True)
    }
    optional_expressions = [
        f"{sources.get(column, 'NULL')}::{sql_type} AS {column}" for column, sql_type in optional.items()
    ]
    table.project(", ".join([*required, *optional_expressions])).create_view(name)
