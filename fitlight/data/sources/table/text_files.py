"""Conversion of delimited text files and workbooks to a header and plain CSV rows."""

import csv
import gzip
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from python_calamine import CalamineError, CalamineWorkbook, CellError

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.sources.table.formulas import UNCALCULATED, find_uncalculated_cells

DELIMITERS = ",;\t|"
MAX_HEADER_SEARCH_LINES = 100
ERROR_VALUE_PATTERN = re.compile(r"#[A-Z][A-Z/0_]+[!?]")
"""An error value such as #REF!, #DIV/0! or #NAME?. It excludes #N/A, which means not measured."""


class MissingColumnError(FitlightError):
    """A table lacks a required column."""


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC form, without surrounding whitespace or a byte-order mark."""
    return unicodedata.normalize("NFC", text).strip().lstrip("\ufeff")


class CsvLayout(NamedTuple):
    """The column names and the dialect of the rows copied from one file."""

    names: tuple[str, ...]
    delimiter: str = ","
    has_row_names: bool = False
    """Whether each row has a leading field that the header lacks, as R's `write.table` writes it."""
    may_have_quotes: bool = True


def copy_text_rows(path: Path, required_columns: Sequence[str], encoding: str, output: TextIO) -> CsvLayout:
    """Copy the rows below the header of a text file to `output`, and return their layout.

    The header is the first line that contains all `required_columns`.
    """
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rt", encoding=encoding) as file:
        first_lines = list(islice(iter(file.readline, ""), MAX_HEADER_SEARCH_LINES))
        header_index, names, delimiter = _find_header(path, first_lines, required_columns)
        data_lines = [*first_lines[header_index + 1 :], file.readline()]
        first_row = _split_fields(next(filter(str.strip, data_lines), ""), delimiter)
        has_row_names = len(first_row) == len(names) + 1 and bool(first_row[-1].strip())
        field_count = len(names) + has_row_names
        if delimiter == " ":
            _write_rows(_parse_space_separated_rows(path, chain(data_lines, file), field_count), output)
            return CsvLayout(names, has_row_names=has_row_names)
        has_quotes = False
        last_line = ""
        for block in chain(data_lines, iter(lambda: file.read(1 << 20), "")):
            last_line = (last_line + block).rpartition("\n")[2]
            has_quotes |= '"' in block
            output.write(block)
        output.write("\n")
    if last_line.strip() and not last_line.count('"') % 2 and len(_split_fields(last_line, delimiter)) < field_count:
        raise FitlightError(
            f"{path} appears truncated: it ends in the incomplete row {last_line!r:.80}. Copy the file again, "
            "or if the row is complete, end it with a line break"
        )
    return CsvLayout(names, delimiter, has_row_names, has_quotes)


def copy_sheet_rows(path: Path, required_columns: Sequence[str], sheet: str | None, output: TextIO) -> CsvLayout:
    """Copy the rows below the header of a workbook's `sheet` to `output`, and return their layout.

    If `sheet` is None, exactly one sheet must have a header that contains all `required_columns`.
    """
    matching_sheets: dict[str, list[list[str]]] = {}
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheet_names = workbook.sheet_names
            for name in (name for name in sheet_names if sheet is None or name.casefold() == sheet.casefold()):
                rows = _read_sheet(workbook, path, name)
                if header_indices := [
                    index
                    for index, row in enumerate(rows[:MAX_HEADER_SEARCH_LINES])
                    if _is_header(row, required_columns)
                ]:
                    matching_sheets[name] = rows[header_indices[0] :]
    except CalamineError as error:
        raise FitlightError(f"{path} is damaged, or is not a workbook: {error}") from error
    if len(matching_sheets) != 1:
        raise (FitlightError if matching_sheets else MissingColumnError)(
            f"{path} has {len(matching_sheets) or 'no'} sheets {f'named {sheet!r} ' if sheet else ''}with the columns "
            f"{' and '.join(map(repr, required_columns))}: "
            f"set {format_option('sheet')} to one of {', '.join(matching_sheets or sheet_names)}"
        )
    header, *rows = next(iter(matching_sheets.values()))
    _write_rows(rows, output)
    return CsvLayout(tuple(map(normalize_text, header)))


def _read_sheet(workbook: CalamineWorkbook, path: Path, name: str) -> list[list[str]]:
    """Return a sheet's cells as text, from its first non-empty row and column, with error values such as #REF!."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    for row, column in find_uncalculated_cells(path, name):
        rows += [[] for _ in range(row + 1 - len(rows))]
        rows[row] += [""] * (column + 1 - len(rows[row]))
        rows[row][column] = UNCALCULATED
    width = max(map(len, rows), default=0)
    rows = [row + [""] * (width - len(row)) for row in dropwhile(lambda row: not any(row), rows)]
    first_column = next((column for column in range(width) if any(row[column] for row in rows)), 0)
    return [row[first_column:] for row in rows]


def check_no_error_values(strings: Iterable[str], name: str, is_variable: bool = False) -> None:
    """Raise if the `strings` of the column or variable `name` include a spreadsheet's error value, such as #REF!."""
    if error := next(filter(ERROR_VALUE_PATTERN.fullmatch, strings), None):
        cause = (
            "a formula without a stored result: recalculate and save the workbook in Excel or LibreOffice"
            if error == UNCALCULATED
            else f"the spreadsheet error {error}: correct the cell"
        )
        alternative = f", or if it means not measured, set {format_option('missing', [error])}" if is_variable else ""
        raise FitlightError(f"column {name!r} contains {cause}{alternative}")


def _split_fields(line: str, delimiter: str) -> list[str]:
    line = line.lstrip("\ufeff")
    if delimiter == " ":
        return [field.strip('"') for field in re.findall(r'"[^"]*"|\S+', line)]
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _is_header(fields: Sequence[str], required_columns: Sequence[str]) -> bool:
    names = {normalize_text(field).casefold() for field in fields} - {""}
    return len(fields) > 1 and {normalize_text(name).casefold() for name in required_columns} <= names


def _find_header(path: Path, lines: list[str], required_columns: Sequence[str]) -> tuple[int, tuple[str, ...], str]:
    """Return the header's line index, column names and delimiter.

    The space delimiter is tried last, because a title line contains spaces too.
    """
    widest_row: list[str] = []
    for delimiters in (DELIMITERS, " "):
        for line_index, line in enumerate(lines):
            fields_by_delimiter = {delimiter: _split_fields(line, delimiter) for delimiter in delimiters}
            for delimiter, fields in sorted(fields_by_delimiter.items(), key=lambda item: -len(item[1])):
                if _is_header(fields, required_columns):
                    return line_index, tuple(map(normalize_text, fields)), delimiter
                if delimiter != " " or len(widest_row) < 2:
                    widest_row = max(widest_row, fields, key=len)
    raise MissingColumnError(
        f"{path} has no header with the columns {' and '.join(map(repr, required_columns))}; "
        f"the widest of its first lines has {', '.join(widest_row)!r:.300}"
    )


def _parse_space_separated_rows(path: Path, lines: Iterable[str], field_count: int) -> Iterator[list[str]]:
    """Yield each line's fields. An empty field is undetectable between spaces, so every row must be complete."""
    for line in filter(str.strip, lines):
        if len(fields := _split_fields(line, " ")) != field_count:
            raise FitlightError(
                f"{path} is space-separated, but the row {line.strip()!r:.80} has {len(fields)} fields, "
                f"expected {field_count}: write NA in empty fields, and quote fields that contain a space"
            )
        yield fields


def _write_rows(rows: Iterable[Sequence[str]], output: TextIO) -> None:
    csv.writer(output, lineterminator="\n").writerows(rows)


def _format_cell(cell: object) -> str:
    """Return a workbook cell as text. Workbooks store integers as floats, and durations as fractions of a day."""
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, float) and cell.is_integer():
        return f"{cell:.0f}"
    return f"{round(cell.total_seconds(), 3)} seconds" if isinstance(cell, timedelta) else str(cell)
