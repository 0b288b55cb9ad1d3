"""The names and units of the features of MEDS codes."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import duckdb

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Feature
from fitlight.data.sources.meds.codes import Code
from fitlight.data.sources.meds.layout import BIRTH_CODE

MAX_NAME_LENGTH = 60


def build_features(
    db: duckdb.DuckDBPyConnection, codes: Sequence[Code], exclude: Sequence[str]
) -> tuple[list[Code], list[Feature]]:
    """Return the codes, levels and units that `exclude` does not name, and a feature for each of their columns."""
    query = """
        SELECT code, min(description), min(coalesce(nullif(unit, ''), valueuom)) FROM codes
        WHERE list_contains(?, code) GROUP BY code
    """
    metadata = {row[0]: row[1:] for row in db.execute(query, [[code.code for code in codes]]).fetchall()}
    descriptions = [(metadata.get(code.code, ("", ""))[0] or "").strip() for code in codes]
    names = _disambiguate_names(list(map(_build_name, codes, descriptions, strict=True)), codes)
    excluded = {name.casefold() for name in exclude}
    known_names: set[str] = set()

    def is_excluded(*aliases: str) -> bool:
        known_names.update(map(str.casefold, aliases))
        return not excluded.isdisjoint(map(str.casefold, aliases))

    kept_codes, features = [], []
    for original, description, name in zip(codes, descriptions, names, strict=True):
        levels = [level for level in original.levels if not is_excluded(f"{name}={level}", f"{original.code}//{level}")]
        units = [unit for unit in original.units if not is_excluded(f"{name} ({_escape_name(unit)})")]
        code = replace(original, levels=levels, units=units)
        aliases = [code.code, name, name.partition("=")[0], f"{description} ({code.code})"]
        aliases += [description] * (descriptions.count(description) == 1)
        has_columns = units if original.units else levels or original.value_column_count
        if not is_excluded(*aliases) and has_columns:
            kept_codes.append(code)
            features += _build_columns(code, name, metadata.get(code.code, ("", ""))[1] or "")
    if unknown := sorted(excluded - known_names):
        raise FitlightError(f"{format_option('exclude')} contains {unknown[0]!r}, which is not a feature")
    return kept_codes, features


def _build_name(code: Code, description: str) -> str:
    """Return the description if it is short, or else the code if it is readable, or else the description's start."""
    if code.code == BIRTH_CODE:
        return "age"
    name = " ".join(description.partition("\n")[0].split())
    if len(name) > MAX_NAME_LENGTH:
        has_described_part = any(len(part) > 3 and part in name for part in code.code.split("//") if part[:1].isalpha())
        is_readable = has_described_part or not re.search(r"\d\d", code.code)
        name = "" if is_readable else textwrap.shorten(name, MAX_NAME_LENGTH, placeholder="…")
    if name:
        return _escape_name(name)
    is_indicator = code.is_static and not code.has_number and not code.levels
    return _escape_name(code.code.strip()).replace("//", "=", int(is_indicator))  # GENDER//F is named GENDER=F.


def _escape_name(name: str) -> str:
    """Return `name` without "=", which in a feature name separates a categorical variable from its level."""
    return name.replace("=", "＝")


def _disambiguate_names(names: Sequence[str], codes: Sequence[Code]) -> list[str]:
    """Return distinct `names`. A shared one gets the parts in which its codes differ, or else its whole code."""
    parts_by_name = defaultdict(list)
    for name, code in zip(names, codes, strict=True):
        parts_by_name[name.casefold()].append(set(code.code.split("//")))
    extended = []
    for name, code in zip(names, codes, strict=True):
        shared_parts = set.intersection(*parts_by_name[name.casefold()])
        suffix = " ".join(part for part in code.code.split("//") if part not in shared_parts)
        is_unchanged = not suffix or code.code in (name, BIRTH_CODE)
        extended.append(name if is_unchanged else f"{name} ({_escape_name(suffix)})")
    counts = Counter(extended)
    return [
        candidate if counts[candidate] == 1 else f"{name} ({_escape_name(code.code)})"
        for name, candidate, code in zip(names, extended, codes, strict=True)
    ]


def _build_columns(code: Code, name: str, unit: str) -> list[Feature]:
    """Return a feature for each column of `code`, whose unit in the metadata is `unit`."""
    unit = "years" if code.code == BIRTH_CODE else unit.strip()
    if not code.has_number or unit in ("UNK", "NULL") or "," in unit:
        unit = ""
    columns = [(name, "".join(code.units) or unit)][: code.value_column_count]
    if len(code.units) > 1:
        columns = [(f"{name} ({_escape_name(event_unit)})", event_unit) for event_unit in code.units]
    is_event = not (code.has_number or code.is_static)
    return [
        *(Feature(*column, context=code.is_static, event=is_event) for column in columns),
        *(Feature(f"{name}={level}", context=code.is_static, event=code.has_event_levels) for level in code.levels),
    ]
