"""Loading of a table as the DuckDB view `file_cells`.

The view's columns are named c0, c1, …, so user-supplied column names never appear in a query.
"""

import csv
import glob
import gzip
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.types import is_duration

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.sources.table.origins import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, Origin
from fitlight.data.sources.table.text_files import CsvLayout, copy_sheet_rows, copy_text_rows, normalize_text

ROW_GROUP_CELLS = 1 << 21
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class ViewMetadata(NamedTuple):
    """The properties of a table that its view does not record."""

    names: list[str]
    delimiter: str = ""
    arrow_types: Sequence[pa.DataType] = ()
    """The column types of a Parquet file or a frame, which include time zones."""
    temporary_file: IO[bytes] | None = None
    """The file that backs the view, if it exists only while it is open."""
    file_row_counts: Sequence[int] = ()
    """The number of rows of each file, in the order of the view."""


def create_view(
    db: duckdb.DuckDBPyConnection, origin: Origin, required_columns: Sequence[str], encoding: str, sheet: str | None
) -> ViewMetadata:
    """Create the view `file_cells` in `db`, and return its metadata.

    `required_columns` distinguish the header of a text file or a workbook from a title above it.
    """
    try:
        if (frame := origin.frame) is not None:
            db.register("file_cells", frame.rename_columns([f"c{i}" for i in range(frame.num_columns)]))
            return ViewMetadata([normalize_text(name) for name in frame.column_names], arrow_types=frame.schema.types)
        is_parquet = [path.suffix.lower() in PARQUET_SUFFIXES for path in origin.files]
        if not any(is_parquet):
            return _create_text_view(db, origin.files, required_columns, encoding, sheet)
        if not all(is_parquet):
            raise FitlightError(
                f"{origin.name} contains both Parquet and other tables: select with a glob, such as '*.parquet'"
            )
        return _create_parquet_view(db, origin)
    except (UnicodeError, LookupError) as error:
        raise FitlightError(
            f"{origin.name} is not {encoding} text: save it as UTF-8 CSV, or set {format_option('encoding')}"
        ) from error
    except (duckdb.Error, csv.Error, EOFError, gzip.BadGzipFile, pa.ArrowInvalid) as error:
        raise create_read_error(origin.name, error) from error


def create_read_error(name: str, error: Exception) -> FitlightError:
    """Return a one-line error for a failure to read `name`, without DuckDB's line numbers and suggestions."""
    lines = [line[:200] for line in str(error).split("Possible")[0].splitlines() if "Error on Line" not in line]
    return FitlightError(f"could not read {name}: {' '.join(lines)}")


def _check_same_columns(files: Sequence[Path], names_per_file: Sequence[Sequence[str]]) -> None:
    expected = {name.casefold() for name in names_per_file[0]}
    for path, names in zip(files, names_per_file, strict=True):
        if differing := sorted(expected ^ {name.casefold() for name in names}):
            raise FitlightError(
                f"shards must have the same columns, but only one of {files[0]} and {path} has {differing[0]!r}: "
                "select the shards with a glob, "
                f"and pass other files as {format_option('labels')} or {format_option('statics')}"
            )


def _create_parquet_view(db: duckdb.DuckDBPyConnection, origin: Origin) -> ViewMetadata:
    schemas = [pq.read_schema(path) for path in origin.files]
    _check_same_columns(origin.files, [schema.names for schema in schemas])
    duration_fields = {
        frozenset((field.name, field.type) for field in schema if is_duration(field.type)) for schema in schemas
    }
    if len(duration_fields) > 1:
        raise FitlightError(f"the shards of {origin.name} store durations in different units: save them in one unit")
    table = db.read_parquet(
        [glob.escape(str(path)) for path in origin.files],
        # A subdirectory such as ward=ICU/ defines a column.
        hive_partitioning="=" in str(origin.files[0]).removeprefix(origin.name),
        union_by_name=True,
    )
    table.create_view("source")
    types = [*schemas[0].types, *[pa.string()] * (len(table.columns) - len(schemas[0]))]
    # Parquet has no duration type: Arrow stores integers, with their unit in the metadata.
    expressions = [
        f"to_microseconds((c{i} * {1e6 / UNITS_PER_SECOND[dtype.unit]})::BIGINT) AS c{i}"
        if is_duration(dtype)
        else f"c{i}"
        for i, dtype in enumerate(types)
    ]
    aliases = ", ".join(f"c{i}" for i in range(len(types)))
    db.execute(f"CREATE VIEW file_cells AS SELECT {', '.join(expressions)} FROM source AS s({aliases})")
    row_counts = [pq.read_metadata(path).num_rows for path in origin.files]
    return ViewMetadata(list(map(normalize_text, table.columns)), arrow_types=types, file_row_counts=row_counts)


def _create_text_view(
    db: duckdb.DuckDBPyConnection,
    files: Sequence[Path],
    required_columns: Sequence[str],
    encoding: str,
    sheet: str | None,
) -> ViewMetadata:
    """Convert text files and workbooks to one Parquet file of strings, so that columns can be read separately.

    The temporary files are anonymous, so no data remains on disk if the process is killed.
    """
    parquet_file = tempfile.TemporaryFile()  # noqa: SIM115
    first_layout: CsvLayout | None = None
    row_counts = []
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as csv_file, ExitStack() as stack:
        for path in files:
            csv_file.seek(0)
            csv_file.truncate()
            layout = (
                copy_sheet_rows(path, required_columns, sheet, csv_file)
                if path.suffix.lower() in WORKBOOK_SUFFIXES
                else copy_text_rows(path, required_columns, encoding, csv_file)
            )
            csv_file.flush()
            if first_layout is None:
                first_layout = layout
                schema = pa.schema({f"c{i}": pa.string() for i in range(len(layout.names))})
                group_size = ROW_GROUP_CELLS // len(schema) + 1
                writer = stack.enter_context(
                    pq.ParquetWriter(parquet_file, schema, write_statistics=False, compression="none")
                )
            _check_same_columns([files[0], path], [first_layout.names, layout.names])
            row_counts.append(0)
            try:
                reader = _read_csv_rows(db, path, csv_file, layout, first_layout.names).to_arrow_reader(group_size)
                for row_group in iterate_chunks(reader, group_size):
                    writer.write_table(row_group.cast(schema))
                    row_counts[-1] += len(row_group)
            except (duckdb.Error, OSError) as error:
                raise create_read_error(str(path), error) from error
    assert first_layout
    parquet_file.flush()
    db.execute("SET parquet_metadata_cache = true")
    db.read_parquet(_get_file_path(parquet_file)).create_view("file_cells")
    return ViewMetadata(
        list(first_layout.names), first_layout.delimiter, temporary_file=parquet_file, file_row_counts=row_counts
    )


def _read_csv_rows(
    db: duckdb.DuckDBPyConnection, path: Path, csv_file: IO[str], layout: CsvLayout, output_names: tuple[str, ...]
) -> duckdb.DuckDBPyRelation:
    """Return the rows of `csv_file`, the copy of `path`, with the columns in the order of `output_names`."""
    names = [name.casefold() for name in layout.names]
    order = range(len(names)) if layout.names == output_names else [names.index(n.casefold()) for n in output_names]
    fields = ["name"] * layout.has_row_names + [f"f{i}" for i in range(len(names))]
    rows = db.read_csv(
        _get_file_path(csv_file),
        columns=dict.fromkeys(fields, "VARCHAR"),
        delimiter=layout.delimiter,
        quotechar='"',
        escapechar='"',
        compression="none",
        header=False,
        auto_detect=False,
        # DuckDB cannot pad short rows in parallel if a quoted field might contain a line break.
        null_padding=True,
        parallel=not layout.may_have_quotes,
    )
    if layout.has_row_names and rows.aggregate("count(DISTINCT hash(name)) < count(name)").fetchall()[0][0]:
        raise FitlightError(
            f"the rows of {path} have one more field than its header, and the first field is not a unique row name"
        )
    return rows.project(", ".join(f"f{field} AS c{column}" for column, field in enumerate(order)))


def _get_file_path(file: IO[Any]) -> str:
    """Return a path through which DuckDB can open `file`, even if it is anonymous."""
    return file.name if isinstance(file.name, str) else f"/dev/fd/{file.name}"


def iterate_chunks(reader: pa.RecordBatchReader, row_count: int) -> Iterator[pa.Table]:
    """Yield tables of exactly `row_count` rows; the last may be shorter."""
    buffer = reader.schema.empty_table()
    for batch in reader:
        buffer = pa.concat_tables([buffer, pa.table(batch)])
        while len(buffer) >= row_count:
            yield buffer.slice(0, row_count)
            buffer = buffer.slice(row_count)
    if len(buffer):
        yield buffer
