"""Detection of the columns that contain units of measure, and validation that each variable has one unit."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.sources.table.options import TableOptions, match_name
from fitlight.data.sources.table.rows import SortedRows
from fitlight.data.sources.table.table_file import TableFile, Vocabulary
from fitlight.data.sources.table.variables import Variable

UNIT_WORD_PATTERN = re.compile(r"[\W_]*(units?|uom)[\W_]*", re.IGNORECASE)
STANDARD_NAME_PATTERN = re.compile(r"units?|(value)?uom|unit_\w*(concept_id|concept_name|source_value)", re.IGNORECASE)
"""The names of the unit columns of MIMIC and OMOP."""
UNIT_SYMBOL = (
    r"[kdcmµμunpf]?(g|l|m|mol|eq|i?u|pa|osm)|mcg|mm ?hg|cm ?h2o|bpm|lbs?|oz|in(ch)?|s|sec|min|hr?|%|percent"
    r"|(°|deg(rees?)?\.? ?)?(c|f|cel|celsius|fahrenheit)"
)
UNIT_PATTERN = re.compile(rf"\[?([^/]*/)*({UNIT_SYMBOL})[23]?\]?", re.IGNORECASE)
"""A common unit, or any ratio whose denominator is one."""
MIN_UNIT_CHANGE_RATE = 0.25
"""The fraction of changes of variable at which a unit changes too. A care unit changes far less often."""


def find_unit_columns(
    rows: SortedRows, options: TableOptions, columns: Sequence[int], variable_codes: np.ndarray
) -> list[int]:
    """Return the `columns` of a long table that contain units, given the first partition's [row] `variable_codes`.

    A column qualifies by a standard name or by its values. Any other name that contains "unit" may mean a ward, so such
    a column qualifies only if it changes with the variable.
    """
    table = rows.table
    unit_columns = []
    for column in columns:
        name = table.names[column]
        has_unit_name = bool(UNIT_WORD_PATTERN.search(name))
        if not _has_role(name, options) and (
            STANDARD_NAME_PATTERN.fullmatch(name)
            or _has_unit_values(table, column, has_unit_name)
            or (has_unit_name and _changes_with_variable(rows, column, variable_codes))
        ):
            unit_columns.append(column)
    return unit_columns


def _read_unit_codes(rows: SortedRows, column: int, vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Yield each partition's [row] unit codes, with -1 for an empty cell or for 0, which is OMOP's unknown concept."""
    condition = f"{rows.table.build_not_null_sql(column)} AND try_cast(c{column}::VARCHAR AS DOUBLE) IS DISTINCT FROM 0"
    return (codes for (codes,) in rows.sort_chunks(zip(rows.table.read_codes(column, vocabulary, condition))))


def read_single_units(rows: SortedRows, column: int, variables: Sequence[Variable]) -> list[str]:
    """Return the first spelling of each variable's unit in `column`, or "" without one. Raise if it has several."""
    vocabulary = Vocabulary()
    used_codes: list[set[int]] = [set() for _ in variables]
    for partition, unit_codes in enumerate(_read_unit_codes(rows, column, vocabulary)):
        for codes, variable in zip(used_codes, variables, strict=True):
            codes |= set(np.unique(unit_codes[variable.load_partition(partition).rows]).tolist()) - {-1}
    units = []
    for codes, variable in zip(used_codes, variables, strict=True):
        spellings: dict[str, str] = {}
        for unit in (vocabulary.strings[code] for code in sorted(codes)):
            spellings.setdefault(unit.casefold().replace(" ", ""), unit)
        if len(spellings) > 1:
            raise FitlightError(
                f"in {rows.table.path}, {variable.name!r} has the units {' and '.join(spellings.values()):.200}: "
                f"convert it to one unit, or if they are equivalent, list {rows.table.names[column]!r} "
                f"in {format_option('exclude')}"
            )
        units.append(next(iter(spellings.values()), ""))
    return units


def check_wide_units(rows: SortedRows, options: TableOptions, variables: Mapping[str, Variable]) -> None:
    """Raise if a numeric column such as temp has several units in a column such as temp_unit."""
    for column, name in enumerate(rows.table.names):
        if UNIT_WORD_PATTERN.search(name) and not _has_role(name, options) and not match_name(name, options.exclude):
            variable_name = match_name(UNIT_WORD_PATTERN.sub("", name), variables)
            if variable_name and (variable := variables[variable_name]).rows is rows and variable.has_numbers:
                read_single_units(rows, column, [variable])


def _has_role(name: str, options: TableOptions) -> bool:
    """Return whether an option makes the column `name` a feature, a label or a key."""
    roles = (options.features, options.static, options.context, options.categorical, options.label_columns)
    return any(match_name(name, names) for names in (*roles, options.role_columns))


def _has_unit_values(table: TableFile, column: int, has_unit_name: bool) -> bool:
    """Return whether most distinct strings in the first rows are units.

    Single letters, such as F and M, count only if the column `has_unit_name`.
    """
    query = (
        f"SELECT DISTINCT trim(c{column}::VARCHAR) FROM (FROM cells LIMIT 100000) "
        f"WHERE {table.build_not_null_sql(column)} ORDER BY 1 LIMIT 500"
    )
    strings = [string for (string,) in table.db.execute(query).fetchall()]
    units = [string for string in strings if UNIT_PATTERN.fullmatch(string)]
    return 2 * len(units) > len(strings) and (has_unit_name or any(len(unit) > 2 for unit in units))


def _changes_with_variable(rows: SortedRows, column: int, variable_codes: np.ndarray) -> bool:
    """Return whether `column` often differs between a series' variables, or with one variable, changes at all.

    Simultaneous readings are compared if there are any, because those share their ward.
    """
    changes = np.diff(next(_read_unit_codes(rows, column, Vocabulary()))) != 0
    is_same_series = np.diff(rows.get_series_indices(0)) == 0
    is_new_variable = is_same_series & (np.diff(variable_codes) != 0)
    for is_compared in (is_new_variable & (np.diff(rows.load_times(0)) == 0), is_new_variable):
        if is_compared.any():
            return bool(changes[is_compared].mean() >= MIN_UNIT_CHANGE_RATE)
    return bool(changes[is_same_series].any())
