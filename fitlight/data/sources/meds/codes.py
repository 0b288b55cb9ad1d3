"""The selection of codes, and the inference of their types from the training subjects' events."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import duckdb
import numpy as np
import pyarrow as pa

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.sources.meds.layout import BIRTH_CODE, DEATH_CODE
from fitlight.data.summary import format_name_list

MAX_SAMPLED_SUBJECTS = 2000
"""The maximum number of subjects whose events are counted to select the most frequent codes."""
MAX_SAMPLED_EVENTS = 100_000
"""The number of leading events in which the attribute prefixes are detected."""
MAX_STATIC_CODES = 30
MAX_LEVELS = 20
MAX_LEVEL_LENGTH = 80
DEMOGRAPHIC_PATTERN = "race|ethnicity|gender|sex|insurance|language|marital.?status|religion"
RESULT_PATTERN = re.compile(r"(?:([<>≤≥])=?)? *([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)", re.IGNORECASE)
TEXT_SQL = f"""
    CASE WHEN level IS NOT NULL THEN level WHEN isfinite(numeric_value) THEN NULL
        WHEN strlen(text_value) > {4 * MAX_LEVEL_LENGTH} THEN left(trim(text_value), {MAX_LEVEL_LENGTH + 1})
        ELSE text_value END
"""
"""An event's text result: the `level` in its code, or else its `text_value` unless it has a number. Notes are cut."""


@dataclass(frozen=True)
class Code:
    """A MEDS code that becomes one or more features. The field names are stored in `Schema.reading`.

    Its value columns hold its numbers, in each of `units`, or else indicate its events. A column per level follows.
    """

    code: str
    has_number: bool
    is_static: bool
    levels: list[str] = field(default_factory=list)
    """Its text results."""
    units: list[str] = field(default_factory=list)
    """The values of the events' `unit` column, by descending frequency."""
    is_prefix: bool = False
    """Whether it is an attribute such as RACE, whose levels are the suffixes of codes such as RACE//WHITE."""
    has_indicator: bool = False
    """Whether it needs an indicator besides its `levels`, because some of its events have no result."""

    @property
    def value_column_count(self) -> int:
        return max(len(self.units), int(self.has_number or self.has_indicator or not self.levels))

    @property
    def column_count(self) -> int:
        return self.value_column_count + len(self.levels)

    @property
    def has_event_levels(self) -> bool:
        """Whether its levels are events. Otherwise a result is valid until the next one."""
        return not (self.has_number or self.is_static) and (self.has_indicator or len(self.levels) < 2)


def parse_result(text: str) -> tuple[str, float]:
    """Return the inequality sign, or "", and the number in a text such as 7.4 or >50. Other texts give ("", NaN)."""
    match = RESULT_PATTERN.fullmatch(text.replace("−", "-"))
    return (match[1] or "", float(match[2])) if match and abs(float(match[2])) < 1e38 else ("", np.nan)


def normalize_unit(unit: str) -> str:
    """Return `unit` without the case and the spaces in which its spellings differ."""
    return unit.casefold().replace(" ", "")


def list_codes(db: duckdb.DuckDBPyConnection) -> list[str]:
    """Return the distinct codes in `events`, sorted."""
    return sorted(code for (code,) in db.sql("SELECT DISTINCT code FROM events").fetchall() if code is not None)


def find_attribute_prefixes(db: duckdb.DuckDBPyConnection) -> set[str]:
    """Return the prefixes of the timed codes without numbers that describe a subject or an admission.

    Such a prefix is a demographic, or it has several values and occurs only at admissions, at most once at each.
    """
    rows = db.sql(
        f"""
        WITH sample AS MATERIALIZED (
            SELECT subject_id, time, code, numeric_value, text_value FROM events LIMIT {MAX_SAMPLED_EVENTS}
        ), prefixes AS MATERIALIZED (
            SELECT code, split_part(code, '//', 1) AS prefix,
                regexp_matches(prefix, '(?i)admi(ssion|t)') AS is_admission
            FROM sample GROUP BY code HAVING count(time) > 0
            QUALIFY sum(count(*) FILTER (isfinite(numeric_value))) OVER (PARTITION BY prefix) = 0
        ), timed AS MATERIALIZED (FROM sample JOIN prefixes USING (code))
        SELECT prefix
        FROM timed LEFT JOIN (SELECT DISTINCT subject_id, time, 1 AS admission FROM timed WHERE is_admission)
            USING (subject_id, time)
        WHERE NOT is_admission AND NOT starts_with(prefix, 'MEDS_') GROUP BY prefix
        HAVING regexp_full_match(prefix, '(?i){DEMOGRAPHIC_PATTERN}') OR (
            count(admission) = count(*) AND count(DISTINCT (subject_id, time)) = count(*)
            AND count(DISTINCT (code, text_value)) BETWEEN 2 AND count(*) / 2
        )
        """
    ).fetchall()
    return {prefix for (prefix,) in rows}


@dataclass
class _CodeStatistics:
    """The counts of one code's events in the training subjects' windows."""

    subject_count: int = 0
    event_count: int = 0
    number_count: int = 0
    censored_count: int = 0
    unit_counts: Counter[str] = field(default_factory=Counter)
    text_counts: Counter[str] = field(default_factory=Counter)
    text_subject_counts: Counter[str] = field(default_factory=Counter)

    @property
    def has_number(self) -> bool:
        """Whether it has numbers, or only censored ones. Otherwise a text such as >2 is a level, as 1-2 is."""
        return self.number_count > 0 or 0 < self.censored_count == self.text_counts.total()

    def create_code(self, code: str, is_static: bool, is_prefix: bool) -> Code:
        """Return the code with its levels and units. Free text, such as notes and names, gives no levels."""
        counts = Counter(
            {text: count for text, count in self.text_counts.items() if not (self.has_number and parse_result(text)[0])}
        )
        spellings = _group_spellings(counts, str.casefold)
        levels = [
            texts
            for texts in spellings
            if len(texts[0]) <= MAX_LEVEL_LENGTH
            and (len(spellings) <= 5 or sum(self.text_subject_counts[text] for text in texts) > 1)
        ][:MAX_LEVELS]
        if 2 * sum(counts[text] for texts in levels for text in texts) < counts.total():
            levels = []
        units = [texts[0] for texts in _group_spellings(self.unit_counts, normalize_unit)]
        has_indicator = not self.has_number and self.event_count > self.text_counts.total()
        level_names = sorted(texts[0] for texts in levels)
        return Code(code, self.has_number, is_static, level_names, units, is_prefix, has_indicator)


def _group_spellings(counts: Counter[str], normalize: Callable[[str], str]) -> list[list[str]]:
    """Return the groups of texts that are equal after `normalize`. Groups and texts are by descending frequency."""
    groups = defaultdict(list)
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        groups[normalize(text)].append(text)
    return sorted(groups.values(), key=lambda texts: -sum(counts[text] for text in texts))


def select_codes(
    db: duckdb.DuckDBPyConnection,
    all_codes: Sequence[str],
    names: Sequence[str] | None,
    max_codes: int,
    subjects: np.ndarray,
    notes: list[str],
) -> list[Code]:
    """Return the named or the most frequent codes, followed by the static codes.

    Args:
        db: A connection with `events`, `codes` and `windows`.
        all_codes: The distinct codes in `events`.
        names: Codes or their descriptions. Without any, codes are ranked by subject count and then by event count.
        max_codes: The maximum number of time-varying codes that are selected by rank.
        subjects: The sorted ids of the subjects whose events are counted.
        notes: The list to which the counts of unselected codes are appended.
    """
    prefixes = find_attribute_prefixes(db)
    selected = [_resolve_code(db, name) for name in names or ()]
    selected = [prefix if (prefix := code.partition("//")[0]) in prefixes else code for code in selected]
    statistics = _count_events(db, all_codes, prefixes, selected, subjects)
    ranked = sorted(statistics, key=lambda key: (-statistics[key].subject_count, -statistics[key].event_count, key))
    ranked = [key for key in ranked if key[0] in selected or not key[0].startswith(DEATH_CODE)]
    dynamic = {code: statistics[code, False] for code, is_static in ranked if not is_static}
    static = {code: statistics[code, True] for code, is_static in ranked if is_static and code not in dynamic}
    if absent := [code for code in selected if code not in dynamic and code not in static]:
        raise FitlightError(
            f"the code {absent[0]!r} is in no training series: "
            f"check {format_option('codes')} and {format_option('duration')}"
        )
    if not selected:
        # Codes without a numeric value are so frequent that they would displace the labs, so they get a 1/5 quota.
        non_numeric = [code for code in dynamic if not dynamic[code].has_number]
        numeric_quota = max_codes - min(len(non_numeric), max_codes // 5)
        selected = [code for code in dynamic if dynamic[code].has_number][:numeric_quota]
        selected += non_numeric[: max_codes - len(selected)]
        if len(selected) < len(dynamic):
            notes.append(
                f"Less frequent codes, left out: {len(dynamic) - len(selected):,} of {len(dynamic):,}; "
                f"see {format_option('n_codes')} and {format_option('codes')}."
            )
    if not set(selected) - set(static):
        raise FitlightError(f"no event occurs within {format_option('duration')} before a prediction time")
    if omitted := [code for code in list(static)[MAX_STATIC_CODES:] if code not in selected]:
        notes.append(
            f"Less frequent static codes, left out: {format_name_list(omitted)}; see {format_option('codes')}."
        )
    return [
        (static.get(code) or dynamic[code]).create_code(code, code in static, code in prefixes)
        for code in dict.fromkeys([*selected, *list(static)[:MAX_STATIC_CODES]])
    ]


def _count_events(
    db: duckdb.DuckDBPyConnection,
    all_codes: Sequence[str],
    prefixes: set[str],
    selected: Sequence[str],
    subjects: np.ndarray,
) -> dict[tuple[str, bool], _CodeStatistics]:
    """Return the statistics by (code, is_static). With `selected` codes, other time-varying codes are not counted."""
    subject_groups = [subjects]
    if not selected and len(subjects) > MAX_SAMPLED_SUBJECTS:
        # The sample is ten contiguous ranges of ids, so that a Parquet scan can skip the rows between them.
        subject_groups = [group[: MAX_SAMPLED_SUBJECTS // 10] for group in np.array_split(subjects, 10)]
    names = [code for code in all_codes if not code.startswith(BIRTH_CODE)]
    parts = [(code.partition("//") if code.partition("//")[0] in prefixes else (code, "", "")) for code in names]
    catalog = {
        "code": pa.array(names, pa.string()),
        "variable": pa.array([part[0] for part in parts], pa.string()),
        "level": pa.array([part[2] or None for part in parts], pa.string()),
        "is_attribute": pa.array([part[0] in prefixes for part in parts], pa.bool_()),
        "is_candidate": pa.array([not selected or code in selected for code in names], pa.bool_()),
    }
    db.register("code_catalog", pa.table(catalog))
    statistics: dict[tuple[str, bool], _CodeStatistics] = defaultdict(_CodeStatistics)
    for group in subject_groups:
        db.register("sampled_subjects", pa.table({"subject_id": group}))
        rows = db.execute(
            f"""
            WITH counts AS MATERIALIZED (
                SELECT variable, e.time IS NULL OR is_attribute AS is_static, e.subject_id, {TEXT_SQL} AS text, unit,
                    count(*) AS event_count, count(numeric_value) FILTER (isfinite(numeric_value)) AS number_count
                FROM events e JOIN code_catalog USING (code)
                    JOIN (FROM windows SEMI JOIN sampled_subjects USING (subject_id)) w ON e.subject_id = w.subject_id
                WHERE e.subject_id BETWEEN ? AND ? AND (
                    e.time IS NULL
                    OR (e.time <= w.prediction_time AND (is_attribute OR (is_candidate AND e.time > w.start)))
                )
                GROUP BY ALL
            )
            SELECT variable, is_static, grouping(text), text, unit,
                count(DISTINCT subject_id), sum(event_count), sum(number_count)
            FROM counts GROUP BY GROUPING SETS ((variable, is_static), (variable, is_static, text, unit))
            """,
            [int(group[0]), int(group[-1])],
        ).fetchall()
        for code, is_static, is_total, text, unit, subject_count, event_count, number_count in rows:
            entry = statistics[code, is_static]
            if is_total:
                entry.subject_count += subject_count
                entry.event_count += event_count
                continue
            text = (text or "").strip()
            sign, number = parse_result(text) if code not in prefixes else ("", np.nan)
            if text and (sign or np.isnan(number)):
                entry.text_counts[text] += event_count
                entry.text_subject_counts[text] += subject_count
                entry.censored_count += event_count * bool(sign)
            elif count := event_count if text else number_count:
                entry.number_count += count
                if unit and unit.strip():
                    entry.unit_counts[unit.strip()] += count
    return dict(statistics)


def _resolve_code(db: duckdb.DuckDBPyConnection, name: str) -> str:
    """Return the one code whose description is `name`, or else `name` itself. Raise if it is ambiguous."""
    matches = (
        db.execute(
            "SELECT DISTINCT code FROM codes WHERE code = $1 OR lower(description) = lower($1) ORDER BY code", [name]
        )
        .fetchnumpy()["code"]
        .tolist()
    )
    if len(matches) > 1 and name not in matches:
        raise FitlightError(f"{name!r} describes {len(matches)} codes: specify one of {', '.join(matches):.300}")
    return matches[0] if len(matches) == 1 else name
