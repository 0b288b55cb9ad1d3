"""Column lookup in one table, and chunked reading of its columns as string codes or numbers."""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import duckdb
import numpy as np
import pyarrow as pa

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.sources.duckdb_connection import connect_duckdb
from fitlight.data.sources.table.loading import create_read_error, create_view, iterate_chunks
from fitlight.data.sources.table.origins import Origin
from fitlight.data.sources.table.text_files import MissingColumnError, check_no_error_values, normalize_text

CHUNK_ROWS = 1 << 20
MAX_PREFETCH_CELLS = 1 << 22
MAX_PREFETCH_COLUMNS = 250
NULL_STRINGS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "-", ".", "?")
"""The lower-case spellings of an empty cell."""
AMBIGUOUS_NUMBER_PATTERN = r"\s*[+-]?[1-9]\d{0,2}[@]\d{3}\s*"
"""A number whose separator, written as @, may be either a decimal mark or a thousands separator."""


class NameIndex:
    """An index of names that prefers an exact match to a case-insensitive one.

    Args:
        names: The names to index.
        description: Where the names come from, for error messages.
    """

    def __init__(self, names: Iterable[str], description: str) -> None:
        self.names = list(names)
        self.description = description
        self.exact_indices: dict[str, list[int]] = {}
        self.casefolded_indices: dict[str, list[int]] = {}
        for index, name in enumerate(map(normalize_text, self.names)):
            self.exact_indices.setdefault(name, []).append(index)
            self.casefolded_indices.setdefault(name.casefold(), []).append(index)

    def find_index(self, name: str) -> int | None:
        """Return the index of `name`, or None if it is absent. Raise if it matches several names."""
        key = normalize_text(name)
        indices = self.exact_indices.get(key) or self.casefolded_indices.get(key.casefold(), [])
        if len(indices) > 1:
            raise FitlightError(
                f"{self.description} has {name!r} {len(indices)} times: {', '.join(self.names[i] for i in indices)}"
            )
        return indices[0] if indices else None

    def find_spelling(self, name: str) -> str | None:
        """Return `name` as it is spelled in `names`, or None if it is absent."""
        index = self.find_index(name)
        return None if index is None else self.names[index]


class Vocabulary:
    """A dictionary encoding. A string's code is its index in `strings`, which are in order of first appearance."""

    def __init__(self, normalize: Callable[[str], str] = normalize_text) -> None:
        self.strings: list[str] = []
        self.codes = {"": -1}
        self.normalize = normalize

    def encode_string(self, text: str) -> int:
        """Return the code of the normalized `text`, adding it if it is new. The empty string has code -1."""
        if (string := self.normalize(text)) not in self.codes:
            self.codes[string] = len(self.strings)
            self.strings.append(string)
        return self.codes[string]


def map_strings(cells: pa.Array, convert: Callable[[str], float], null_value: float) -> np.ndarray:
    """Return `convert` of each cell, or `null_value` for a null. It is called once per distinct string."""
    encoded = cells.dictionary_encode()
    converted = np.array([*map(convert, encoded.dictionary.to_pylist()), null_value])
    return converted[encoded.indices.fill_null(-1).to_numpy()]


def to_numpy(cells: pa.Array) -> np.ndarray:
    """Return `cells` as a writable NumPy array."""
    return cells.to_numpy(zero_copy_only=False, writable=True)


class TableFile:
    """A table whose rows stay on disk. Only one of its iterators may be active at a time.

    Args:
        origin: The table's files or frame.
        required_columns: Columns that the header must contain.
        encoding: The text encoding.
        decimal: The decimal mark. By default it is inferred from the table's numbers.
        sheet: The sheet of a workbook.
        rename: New names for columns, and for the variables of a long table.
    """

    def __init__(
        self,
        origin: Origin,
        required_columns: Sequence[str],
        encoding: str = "utf-8",
        decimal: str | None = None,
        sheet: str | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> None:
        self.path = origin.name
        self.categories = origin.categories
        self.explicit_decimal_mark = decimal
        self.new_names = {normalize_text(old).casefold(): new for old, new in (rename or {}).items()}
        # DuckDB must neither cache rows in memory nor spill them to disk.
        self.db = connect_duckdb(temp_directory="", enable_external_file_cache=False)
        self.db.execute("SET threads = least(current_setting('threads'), 8)")
        # Columns are read by separate queries, and aligned by row order. This optimizer would rewrite IN as a join,
        # which does not preserve that order.
        self.db.execute("SET disabled_optimizers = 'in_clause'")
        self.metadata = create_view(self.db, origin, required_columns, encoding, sheet)
        if self.metadata.temporary_file:
            weakref.finalize(self, self.metadata.temporary_file.close)
        self.db.execute("CREATE VIEW cells AS FROM file_cells")
        self.names = [self.apply_rename(name) for name in self.metadata.names]
        self.header = NameIndex(self.names, f"the header of {self.path}")
        self.sql_types = [str(sql_type) for sql_type in self.db.sql("FROM cells").types]
        self._prefetched: dict[int, list[list[pa.Array]]] = {}

    @cached_property
    def row_count(self) -> int:
        return len(self.db.sql("FROM cells"))

    def apply_rename(self, name: str) -> str:
        """Return the new name that `rename` specifies for `name`, or else the normalized `name`."""
        return self.new_names.get(normalize_text(name).casefold(), normalize_text(name))

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, or None if it is absent."""
        return self.header.find_index(name)

    def get_column_index(self, name: str) -> int:
        """Return the index of the column `name`. Raise if it is absent."""
        if (column := self.find_column(name)) is None:
            raise MissingColumnError(f"{self.path} has no column {name!r}; it has {', '.join(self.names)!r:.300}")
        return column

    def resolve_time_column(self, names: Sequence[str]) -> int:
        """Return the index of the time column. Two `names`, a date and a time of day, are joined as a new column.

        The joined cell is empty if either part is, so that a missing time of day is never read as midnight.
        """
        if len(names) > 2:
            raise FitlightError(
                f"{format_option('time')} must be one column, or a date column and a time column, got {list(names)}"
            )
        columns = [self.get_column_index(name) for name in names]
        name = " + ".join(self.names[column] for column in columns)
        if len(columns) == 1:
            return columns[0]
        if self.find_column(name) is None:
            date, time = (f"CASE WHEN {self.build_not_null_sql(i)} THEN trim(c{i}::VARCHAR) END" for i in columns)
            joined = rf"regexp_replace({date}, '[ T]0?0:00(:00(\.0+)?)?$', '') || ' ' || {time}"
            self.db.execute(f"CREATE OR REPLACE VIEW cells AS SELECT *, {joined} AS c{len(self.names)} FROM file_cells")
            self.names.append(name)
            self.sql_types.append("VARCHAR")
            self.header = NameIndex(self.names, self.header.description)
        return self.get_column_index(name)

    def query_chunks(self, *expressions: str, parameters: Sequence[object] = ()) -> Iterator[list[pa.Array]]:
        """Yield one array per SQL expression, for `CHUNK_ROWS` rows at a time."""
        select_list = ", ".join(f"{expression} AS e{i}" for i, expression in enumerate(expressions))
        try:
            reader = self.db.sql(f"SELECT {select_list} FROM cells", params=parameters).to_arrow_reader(CHUNK_ROWS)
            for chunk in iterate_chunks(reader, CHUNK_ROWS):
                yield [column.combine_chunks() for column in chunk]
        except (duckdb.Error, OSError) as error:
            raise create_read_error(self.path, error) from error

    def read_codes(self, column: int, vocabulary: Vocabulary, condition: str = "true") -> Iterator[np.ndarray]:
        """Yield each chunk's cells as `vocabulary` codes, with -1 where a cell is empty or the SQL `condition` fails.

        Cells are not parsed as numbers, so an id such as 007 keeps its leading zeros.
        """
        cell = f"c{column}::VARCHAR"
        if self.sql_types[column] in ("DOUBLE", "FLOAT"):
            cell = f"regexp_replace({cell}, '\\.0$', '')"
        for (cells,) in self.query_chunks(f"CASE WHEN {condition} THEN {cell} END"):
            known_count = len(vocabulary.strings)
            codes = map_strings(cells, vocabulary.encode_string, -1).astype(np.int32)
            check_no_error_values(vocabulary.strings[known_count:], self.names[column])
            yield codes

    def read_nonempty_row_masks(self) -> Iterator[np.ndarray]:
        """Yield each chunk's mask of the rows that contain any text."""
        return (to_numpy(mask) for (mask,) in self.query_chunks(self._build_nonempty_row_sql()))

    def has_rows(self) -> bool:
        """Return whether any row contains text."""
        try:
            return bool(self.db.sql(f"SELECT 1 FROM cells WHERE {self._build_nonempty_row_sql()} LIMIT 1").fetchall())
        except duckdb.Error as error:
            raise create_read_error(self.path, error) from error

    def _build_nonempty_row_sql(self) -> str:
        cells = ", ".join(f"c{i}::VARCHAR" for i in range(len(self.names)))
        return f"trim(concat_ws('', {cells})) != ''"

    def build_not_null_sql(self, column: int) -> str:
        """Return an SQL condition that is true where the cell is not one of the `NULL_STRINGS`."""
        literals = ", ".join(f"'{string}'" for string in NULL_STRINGS)
        return f"lower(trim(c{column}::VARCHAR)) NOT IN ({literals})"

    def read_numbers(self, column: int, vocabulary: Vocabulary) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each chunk's numbers and the `vocabulary` codes of its non-numeric cells, both shaped [row].

        A non-numeric cell has the number NaN. A numeric or empty cell has code -1. A dash counts as a string.
        """

        def encode_non_numeric(text: str) -> int:
            is_null = normalize_text(text).casefold() in NULL_STRINGS and normalize_text(text) != "-"
            return -1 if is_null or not np.isnan(self.parse_number(text)) else vocabulary.encode_string(text)

        for cast_cells, uncast_cells in self._read_cast_chunks(column):
            numbers = to_numpy(cast_cells)
            codes = np.full(len(numbers), -1, np.int32)
            if uncast_cells.null_count < len(uncast_cells):  # Formats that DuckDB cannot cast are parsed in Python.
                numbers = np.fmax(numbers, map_strings(uncast_cells, self.parse_number, np.nan))
                codes[:] = map_strings(uncast_cells, encode_non_numeric, -1)
            yield numbers, codes

    def _read_cast_chunks(self, column: int) -> Iterable[list[pa.Array]]:
        """Return the two arrays of `_build_cast_sql` for each chunk.

        The overhead of a query grows with the table's width, so one query also prefetches the following columns.
        """
        prefetch_count = min(MAX_PREFETCH_COLUMNS, MAX_PREFETCH_CELLS // max(self.row_count, 1))
        if prefetch_count < 4:
            return self.query_chunks(*self._build_cast_sql(column))
        if column not in self._prefetched:
            columns = range(column, min(column + prefetch_count, len(self.names)))
            chunks = list(self.query_chunks(*(sql for index in columns for sql in self._build_cast_sql(index))))
            self._prefetched = {
                index: [chunk[2 * offset : 2 * offset + 2] for chunk in chunks] for offset, index in enumerate(columns)
            }
        return self._prefetched[column]

    def _build_cast_sql(self, column: int) -> tuple[str, str]:
        """Return the SQL for a cell's number, and the SQL for its text where the cast fails."""
        if re.fullmatch(r"U?[A-Z]*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\([\d,]+\)|BOOLEAN", self.sql_types[column]):
            return f"c{column}::DOUBLE", "NULL::VARCHAR"
        cell = f"c{column}::VARCHAR"
        number = f"try_cast({cell} AS DOUBLE)"
        if self.decimal_mark == ",":
            number = f"CASE WHEN NOT contains({cell}, '.') THEN try_cast(replace({cell}, ',', '.') AS DOUBLE) END"
        return number, f"CASE WHEN {number} IS NULL THEN {cell} END"

    def parse_number(self, text: str) -> float:
        """Return the number in `text`, which may have a Unicode minus sign or thousands separators, or else NaN.

        1,234 and 1.234 are ambiguous, so their separator groups thousands only if the decimal mark is explicit.
        """
        text = text.replace("−", "-").strip()
        mark = re.escape(self.decimal_mark)
        separator = "," if self.decimal_mark == "." else "."
        grouped = re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(([{separator}\s'’])\d{{3}})+({mark}\d*)?", text)
        if grouped and (
            self.explicit_decimal_mark or grouped[3] or grouped[2] != separator or text.count(separator) > 1
        ):
            text = re.sub(rf"[{separator}\s'’]", "", text)
        is_number = re.fullmatch(rf"[+-]?(\d+{mark}?\d*|{mark}\d+)([eE][+-]?\d+)?", text)
        return float(text.replace(",", ".")) if is_number else np.nan

    @cached_property
    def decimal_mark(self) -> str:
        """The explicit decimal mark, or else the one that more numbers contain, or else a point.

        Numbers such as 1.234 are no evidence in a semicolon-separated file, nor are those such as 1,234 in any other.
        """
        if self.explicit_decimal_mark:
            return self.explicit_decimal_mark
        if not (columns := [f"c{i}" for i, sql_type in enumerate(self.sql_types) if sql_type == "VARCHAR"]):
            return "."

        def count_numbers(mark: str, skip_ambiguous: bool, limit_clause: str = "") -> int:
            query = (
                f"SELECT count(*) FROM (SELECT unnest([{', '.join(columns)}]) AS cell FROM (FROM cells {limit_clause}))"
                " WHERE contains(cell, $mark) AND regexp_full_match(cell, $pattern)"
                " AND NOT regexp_full_match(cell, $skipped)"
            )
            parameters = {
                "mark": mark,
                "pattern": rf"\s*[<>≤≥=]*\s*[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?\s*",
                "skipped": AMBIGUOUS_NUMBER_PATTERN.replace("@", mark) if skip_ambiguous else "",
            }
            return self.db.execute(query, parameters).fetchall()[0][0]

        has_semicolons = self.metadata.delimiter == ";"
        # The first rows are nearly always decisive. A later number with the other mark is rejected, never misread.
        for limit_clause in (f"LIMIT {200_000 // len(self.names) + 1}", ""):
            comma_count = count_numbers(",", not has_semicolons, limit_clause)
            point_count = count_numbers(".", has_semicolons, limit_clause)
            if comma_count != point_count:
                return "," if comma_count > point_count else "."
        if has_semicolons and not point_count and count_numbers(".", skip_ambiguous=False):
            raise FitlightError(
                f"in {self.path}, a number such as 1.250 may have a decimal point or a thousands separator: "
                f"set {format_option('decimal')}"
            )
        return "."
