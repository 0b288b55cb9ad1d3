"""The scores as a tidy table, with one row per measurement."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Schema
from fitlight.io.files import write_atomically
from fitlight.results.time_axis import TimeAxis

if TYPE_CHECKING:
    import pyarrow as pa

PER_OUTPUT_ARRAYS = ("direction", "output_scores", "signed_scores", "prediction", "expected_prediction")
"""The arrays that become one column per output."""
DATA_FRAME_ARRAYS = ("why_value", "label")
"""The additional per-output arrays of a data frame."""
FORMULA_PATTERN = re.compile(r"(?![+-]\d+\.?\d*$)[=+\-@\t\r]")
"""The start of a text cell that a spreadsheet would evaluate as a formula."""


def build_columns(
    block: Mapping[str, np.ndarray], schema: Schema, with_statics: bool = False, selected_output: int | None = None
) -> dict[str, np.ndarray]:
    """Return the table's columns, each shaped [measurement], from the arrays of a block of series.

    With several outputs, the name of a per-output column ends in the output's name. With `selected_output`, only the
    output with that index has such columns.
    """
    measured = ~np.isnan(block["values"])
    measured[..., schema.context] = False
    series, step, feature = indices = np.nonzero(measured)
    starts = block["start_time"].tolist() if "start_time" in block else [None] * len(measured)
    times_by_start = {start: TimeAxis(schema, start).get_times(np.arange(measured.shape[1])) for start in set(starts)}
    columns = {
        "series": block["series"][series],
        "time": np.stack([times_by_start[start] for start in starts])[series, step],
        "feature": np.array(schema.names, object)[feature],
        "value": block["values"][indices],
        "score": block["scores"][indices],
    }
    for name in (name for name in (*PER_OUTPUT_ARRAYS, *DATA_FRAME_ARRAYS) if name in block):
        for output, column in zip(schema.outputs, block[name][indices[: block[name].ndim - 1]].T, strict=True):
            if selected_output is None or output == schema.outputs[selected_output]:
                columns[name if len(schema.outputs) == 1 else f"{name} {output}"] = column
    columns["step"] = step
    for index in schema.context if with_statics else ():
        name = schema.names[index]
        columns[f"{name} (static)" if name in columns else name] = block["values"][series, step, index]
    return columns


def to_arrow_table(columns: Mapping[str, np.ndarray], schema: Schema) -> "pa.Table":
    """Return `columns` as an Arrow table. `time` is zone-aware if the source's timestamps had UTC offsets."""
    import pyarrow as pa

    types = {name: pa.string() for name, column in columns.items() if column.dtype == object}
    if schema.reading.get("has_offsets"):
        types["time"] = pa.timestamp("us", schema.reading["zone"] or "UTC")
    return pa.table({name: pa.array(column, types.get(name)) for name, column in columns.items()})


def export_table(
    blocks: Iterable[Mapping[str, np.ndarray]], schema: Schema, path: Path, source_files: Sequence[Path]
) -> None:
    """Stream blocks of columns to a .csv or .parquet file, with permissions no wider than those of `source_files`."""
    from pyarrow import csv, parquet

    if path.suffix.lower() not in (".csv", ".parquet"):
        raise FitlightError(f"a table's path must end in .csv or .parquet, and {path} is neither")
    with (
        write_atomically(path, source_files) as temporary_path,
        temporary_path.open("wb") as file,
        ExitStack() as stack,
    ):
        for index, columns in enumerate(blocks):
            table = to_arrow_table(columns, schema)
            if path.suffix.lower() == ".csv":
                csv.write_csv(_format_csv_columns(table), file, csv.WriteOptions(include_header=index == 0))
                continue
            if index == 0:
                writer = stack.enter_context(parquet.ParquetWriter(file, table.schema))
            writer.write_table(table)


def _format_csv_columns(table: "pa.Table") -> "pa.Table":
    """Return `table` with `_format_csv_cell` applied to its text and time columns, once per distinct value."""
    import pyarrow as pa

    for index, column in enumerate(table.columns):
        if column.type == pa.string() or pa.types.is_temporal(column.type):
            encoded = column.combine_chunks().dictionary_encode()
            texts = pa.array(map(_format_csv_cell, encoded.dictionary.to_pylist()), pa.string())
            table = table.set_column(index, table.column_names[index], texts.take(encoded.indices))
    return table


def _format_csv_cell(cell: object) -> str:
    """Return a duration as [-]HH:MM:SS[.ffffff], and anything else as text, with formulas escaped by an apostrophe."""
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(abs(cell.total_seconds()), 60)
        sign = "-" if cell.days < 0 else ""
        return f"{sign}{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else str(cell)
