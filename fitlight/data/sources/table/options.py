"""The options that describe a user-supplied table."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Literal

from fitlight.core.schema import Task
from fitlight.data.sources.table.readings import CensoringRule
from fitlight.data.sources.table.table_file import NameIndex

MissingCodes = list[float | str] | dict[str, list[float | str]]
ValidRanges = dict[str, tuple[float | None, float | None]]
NAME_LIST_OPTIONS = ("features", "exclude", "static", "context", "categorical")
INHERITED_OPTIONS = ("missing", "ranges", "censored")
"""The cleaning options that new data inherits from a model's training data, unless they are specified again."""


@dataclass
class TableOptions:
    """The options of `Table`, which documents them. The field names are part of the data fingerprint."""

    id: str | None
    time: str | list[str] | None
    step: float | str | None
    variable: str | None
    value: str | None
    label: str | list[str] | None
    label_per: Literal["step", "series"] | None
    task: Task | None
    features: list[str] | None
    exclude: list[str] | None
    static: list[str] | None
    context: list[str] | None
    categorical: list[str] | None
    group: str | None
    split_column: str | None
    start: float | str | None
    end: float | str | None
    duration: float | str | None
    max_gap: int | None
    missing: MissingCodes | None
    ranges: ValidRanges | None
    censored: CensoringRule | None
    decimal: Literal[".", ","] | None
    time_format: str | None
    timezone: str | None
    encoding: str
    prepared: bool
    sheet: str | None
    rename: dict[str, str] | None
    series_per_file: bool | None

    def __post_init__(self) -> None:
        """Convert names that are integers, such as item ids, to strings."""
        for option in ("id", "time", "variable", "value", "label", "group", "split_column", *NAME_LIST_OPTIONS):
            names = getattr(self, option)
            if isinstance(names, str | Integral):
                setattr(self, option, [str(names)] if option in NAME_LIST_OPTIONS else str(names))
            elif names is not None:
                setattr(self, option, list(map(str, names)))
        for option in ("missing", "ranges"):
            if isinstance(values := getattr(self, option), dict):
                setattr(self, option, {str(name): value for name, value in values.items()})
        self.rename = self.rename and {str(old): str(new) for old, new in self.rename.items()}

    @property
    def time_columns(self) -> list[str]:
        return [self.time] if isinstance(self.time, str) else self.time or []

    @property
    def label_columns(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    @property
    def role_columns(self) -> list[str]:
        """The columns that define the series, their times and their splits."""
        roles = [self.id, *self.time_columns, self.group, self.split_column, self.start, self.end]
        return [name for name in roles if isinstance(name, str)]

    def get_missing_codes(self, name: str) -> list[float | str]:
        """Return the missing-value codes that apply to the column or variable `name`."""
        if isinstance(self.missing, dict):
            return self.missing.get(match_name(name, self.missing) or "", [])
        return self.missing or []


def match_name(name: str, candidates: Iterable[str] | None) -> str | None:
    """Return the candidate that equals `name`, exactly or else case-insensitively, or None."""
    return _build_name_index(tuple(candidates or ())).find_spelling(name)


@lru_cache(16)
def _build_name_index(names: tuple[str, ...]) -> NameIndex:
    return NameIndex(dict.fromkeys(names), "a table option")
