"""Format inference for timestamps that are stored as text."""

import re

import duckdb

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.sources.table.table_file import TableFile

TIME_OF_DAY_FORMATS = [
    "",
    " %H:%M",
    " %H:%M:%S",
    " %H:%M:%S.%f",
    " %I:%M %p",
    " %I:%M:%S %p",
    ", %H:%M",
    ", %H:%M:%S",
    ", %I:%M:%S %p",
]
UNAMBIGUOUS_DATE_FORMATS = ["%d.%m.@", "%d %b @", "%d-%b-@", "%d %B @", "%b %d, @", "%B %d, @", "%b %d @", "%d%b@"]
DATE_FORMATS_BY_ORDER = {
    "day first": ["%d/%m/@", "%d-%m-@"],
    "month first": ["%m/%d/@", "%m-%d-@"],
    "year first": ["%y-%m-%d"],
}
"""Date formats that do not start with a four-digit year. @ is a placeholder for the year."""
ISO_PATTERN = r"\d{4}[-/]\d\d?[-/]\d\d?((T| +)\d\d?:\d\d(:\d\d(\.\d+)?)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)?)?"
"""The timestamps that DuckDB's cast parses completely. It silently drops other suffixes, such as PM or a zone name."""
TWELVE_HOUR_FORMATS = [
    f"%Y{separator}%m{separator}%d %I:%M{suffix}%p"
    for separator in "-/"
    for suffix in ("", " ", ":%S ", ":%S", ":%S.%f ")
]
UTC_OFFSET_PATTERN = r":\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)$"


def find_first_cell(table: TableFile, column: int, condition: str = "true", *parameters: object) -> str | None:
    """Return the first non-null cell that satisfies the SQL `condition`, in which @ is the cell, or None."""
    cell = _build_cell_sql(column)
    rows = table.db.execute(
        f"SELECT {cell} FROM cells WHERE {table.build_not_null_sql(column)} AND {condition.replace('@', cell)} LIMIT 1",
        parameters,
    ).fetchall()
    return rows[0][0] if rows else None


def build_epoch_sql(timestamp_sql: str, zone: str | None) -> str:
    """Return the SQL for a timestamp's Unix time. With a `zone`, the connection's time zone applies."""
    return f"epoch({timestamp_sql}{'::TIMESTAMPTZ' if zone else ''})"


def build_utc_offset_sql(column: int) -> str:
    """Return the SQL for the UTC offset at the end of a cell, in seconds."""
    template = rf"regexp_extract({_build_cell_sql(column)}, ':\d\d(?:\.\d+)? ?([+-])(\d\d):?(\d\d)?$', {{}})"
    sign, hours, minutes = map(template.format, (1, 2, 3))
    seconds = f"coalesce(try_cast({hours} AS INT), 0) * 3600 + coalesce(try_cast({minutes} AS INT), 0) * 60"
    return f"if({sign} = '-', -1, 1) * ({seconds})"


def infer_timestamp_sql(
    table: TableFile, column: int, time_format: str | None, zone: str | None
) -> tuple[str, list[object], bool]:
    """Find the only interpretation that parses a whole column of timestamps. Raise if there is none, or several.

    Returns:
        The SQL for a cell's Unix time, its query parameters, and whether the cells have UTC offsets.
    """
    name = table.names[column]
    cell = _build_cell_sql(column)
    strptime_sql = build_epoch_sql(f"try_strptime({cell}, ?)", zone)
    has_offsets = bool(time_format and "%z" in time_format)
    parsers: list[tuple[str, object]]  # Pairs of SQL and the strptime formats that it takes as a parameter.
    if time_format:
        parsers = [(strptime_sql, time_format)]
    elif re.match(r"\d{4}[-/]\d", find_first_cell(table, column) or ""):
        offset_condition = f"regexp_matches(@, '{UTC_OFFSET_PATTERN}')"
        aware = find_first_cell(table, column, offset_condition)
        if aware and not zone and (naive := find_first_cell(table, column, f"NOT {offset_condition}")):
            raise FitlightError(
                f"column {name!r} has times with a UTC offset, {aware!r}, and without one, {naive!r}: "
                f"set {format_option('timezone')}"
            )
        has_offsets = bool(aware)
        # DuckDB parses an offset only after the seconds, so missing seconds are inserted.
        padded = rf"regexp_replace({cell}, '([ T]\d\d?:\d\d) ?([Z+-])', '\1:00\2')" if aware else cell
        cast_sql = f"epoch(try_cast({padded} AS {'TIMESTAMPTZ' if aware or zone else 'TIMESTAMP'}))"
        parsers = [
            (
                f"CASE WHEN regexp_full_match({cell}, '{ISO_PATTERN}') THEN {cast_sql} ELSE {strptime_sql} END",
                TWELVE_HOUR_FORMATS,
            )
        ]
    else:
        candidates = [_find_used_formats(table, column, formats) for formats in DATE_FORMATS_BY_ORDER.values()]
        parsers = [(strptime_sql, formats) for i, formats in enumerate(candidates) if formats not in candidates[:i]]

    try:
        unparsed_cells = [find_first_cell(table, column, f"({sql}) IS NULL", formats) for sql, formats in parsers]
    except duckdb.Error as error:
        raise FitlightError(f"{format_option('time_format')} must be a strptime format, got {time_format!r}") from error
    if all(unparsed_cells):
        parsed_counts = [
            table.db.execute(f"SELECT count({sql}) FROM cells", [formats]).fetchall() for sql, formats in parsers
        ]
        raise FitlightError(
            f"column {name!r} contains {unparsed_cells[parsed_counts.index(max(parsed_counts))]!r}, which is not a "
            f"time in a known or consistent format: correct it, or set {format_option('time_format')}"
        )
    (sql, formats), *alternatives = [
        parser for parser, unparsed in zip(parsers, unparsed_cells, strict=True) if not unparsed
    ]
    for other_sql, other_formats in alternatives:
        if ambiguous := find_first_cell(table, column, f"({sql}) != ({other_sql})", formats, other_formats):
            raise FitlightError(
                f"column {name!r} contains the ambiguous date {ambiguous!r}, whose fields could be in another order: "
                f"specify the format, such as {format_option('time_format', '%d/%m/%Y %H:%M')}"
            )
    return sql, [formats], has_offsets


def _build_cell_sql(column: int) -> str:
    return f"trim(c{column}::VARCHAR)"


def _find_used_formats(table: TableFile, column: int, date_formats: list[str]) -> list[str]:
    """Return only the strptime formats that the column uses, because trying every format on every row is slow."""
    # Two-digit years are tried first: %Y would parse 24 as the year 24.
    candidates = [
        date_format.replace("@", year_format) + time_of_day_format
        for year_format in ("%y", "%Y")
        for date_format in date_formats + UNAMBIGUOUS_DATE_FORMATS
        for time_of_day_format in TIME_OF_DAY_FORMATS
    ]
    query = "SELECT " + ", ".join(f"try_strptime($cell, '{candidate}') IS NOT NULL" for candidate in candidates)
    used_formats: list[str] = []
    cell = find_first_cell(table, column)
    while cell and any(matches := table.db.execute(query, {"cell": cell}).fetchall()[0]):
        used_formats = [
            candidate for candidate in candidates if candidate in (*used_formats, candidates[matches.index(True)])
        ]
        cell = find_first_cell(table, column, "try_strptime(@, ?) IS NULL", used_formats)
    return used_formats or candidates[:1]
