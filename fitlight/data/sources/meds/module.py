"""The MEDS DataModule."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import duckdb
import numpy as np
import pyarrow as pa

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import SECONDS_PER_UNIT, Feature, Schema, Task
from fitlight.data.cohort import Cohort, check_cohort_size, check_feature_count
from fitlight.data.labels import LabelClasses, encode_labels, infer_task
from fitlight.data.module import SeriesDataModule
from fitlight.data.sources.duckdb_connection import connect_duckdb
from fitlight.data.sources.meds.codes import MAX_SAMPLED_EVENTS, Code, find_attribute_prefixes, list_codes, select_codes
from fitlight.data.sources.meds.events import EventBinner
from fitlight.data.sources.meds.features import build_features
from fitlight.data.sources.meds.layout import (
    BIRTH_CODE,
    DEATH_CODE,
    EVENT_COLUMNS,
    LABEL_SQL_TYPES,
    TASK_COLUMNS,
    DatasetLayout,
    create_parquet_view,
)
from fitlight.data.sources.table.loading import create_read_error
from fitlight.data.sources.table.readings import CensoringRule
from fitlight.data.sources.table.times import convert_to_largest_unit, parse_span
from fitlight.data.splits import SPLIT_BY_ALIAS
from fitlight.data.summary import format_name_list, summarise_cohort

DAYS_PER_UNIT = {"y": 365, "yr": 365, "year": 365, "mo": 30, "month": 30, "w": 7, "wk": 7, "week": 7}


class MEDS(SeriesDataModule):
    """A Medical Event Data Standard data set. Each series is the look-back window of one label's prediction time."""

    name = "meds"
    built_in = False

    def __init__(
        self,
        root: str = "data/meds",
        labels: str | None = None,
        duration: str | None = None,
        step: str | None = None,
        codes: list[str] | None = None,
        n_codes: int = 50,
        exclude: list[str] | None = None,
        task: Task | None = None,
        censored: CensoringRule | None = None,
        **kwargs: Any,
    ) -> None:
        """Configure the source files, the look-back window and the features.

        Args:
            root: The directory that contains `data` and `metadata`.
            labels: A task's Parquet file or directory, or its path in `root/tasks` or `root/labels`. By default the
                only one there.
            duration: The duration of the window before a prediction time. By default 24h, or that of the models.
            step: The duration of a step. By default 1h, or that of the models.
            codes: The features, as codes or their descriptions. Age and the static codes are added.
            n_codes: Without `codes`, the number of most frequent codes to use. A fifth have no numeric value.
            exclude: The features to omit, by code or by name.
            task: The prediction task. By default it is inferred from the labels.
            censored: What a result such as <0.01 becomes: its `limit`, `half` of it, or `missing`. By default an error.
        """
        super().__init__(**kwargs)
        if n_codes < 1:
            raise FitlightError(f"`n_codes` must be at least 1, got {n_codes}")
        if censored not in (None, *get_args(CensoringRule)):
            raise FitlightError(f"{format_option('censored')} must be limit, half, missing or error, got {censored!r}")
        self.root = Path(root).expanduser()
        self.labels = labels
        self.time_options = {"duration": duration, "step": step}
        self.codes = codes
        self.n_codes = n_codes
        self.exclude = exclude
        self.task = task
        self.censored = censored

    @cached_property
    def layout(self) -> DatasetLayout:
        return DatasetLayout(self.root, self.labels)

    @cached_property
    def revision(self) -> int:  # type: ignore[override]
        """2 if revision 1 lost or merged some of the events, so that only the models of such data stop matching."""
        queries = [
            "FROM events WHERE numeric_value IS NULL AND text_value != ''",
            f"FROM events WHERE code LIKE '{BIRTH_CODE}_%' OR code LIKE '{DEATH_CODE}_%'",
            f"""SELECT code FROM (FROM events LIMIT {MAX_SAMPLED_EVENTS}) WHERE numeric_value IS NOT NULL
                GROUP BY code HAVING min(lower(unit)) != max(lower(unit))""",
        ]
        with self._connect_database() as db:
            is_changed = any(db.sql(f"{query} LIMIT 1").fetchall() for query in queries) or find_attribute_prefixes(db)
        return 2 if is_changed else 1

    def files(self) -> list[Path]:
        return [*self.layout.event_files, *self.layout.label_files, *self.layout.code_files, *self.layout.split_files]

    def settings(self) -> dict[str, Any]:
        return {
            **self.time_options,
            "codes": self.codes,
            "n_codes": self.n_codes,
            "exclude": self.exclude,
            "task": self.task,
            "label": self.layout.task_name,
            **({"censored": self.censored} if self.censored else {}),
        }

    def read(self) -> Cohort:
        with self._connect_database() as db:
            return self._build_cohort(db)

    @contextmanager
    def _connect_database(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Yield a connection with the views of the data set."""
        try:
            with connect_duckdb(temp_directory="") as db:
                db.execute("SET TimeZone = 'UTC'")
                self._create_views(db)
                yield db
        except duckdb.Error as error:
            raise create_read_error(str(self.root), error) from error

    def _build_cohort(self, db: duckdb.DuckDBPyConnection) -> Cohort:
        step_seconds, step_count = self._resolve_steps()
        notes = self._create_windows(db, round(step_seconds * step_count * 1e6))
        windows = db.sql("FROM windows ORDER BY series").to_arrow_table()
        subjects = windows["subject_id"].to_numpy()
        splits = self._read_splits(windows, notes)
        all_codes = list_codes(db)
        training_subjects = subjects if splits is None else subjects[np.isin(splits, ("train", "val"))]
        codes, features = self._select_features(
            db, all_codes, np.unique(training_subjects if len(training_subjects) else subjects), notes
        )
        lengths = np.full(len(subjects), step_count)
        check_feature_count(len(features))
        check_cohort_size(lengths, len(features))
        stored = self.training_schema.reading if self.training_schema else {}
        censored = self.censored or (stored.get("censored") if "codes" in stored else "error")
        binner = EventBinner(codes, censored)
        values = binner.bin_events(db, all_codes, subjects, step_count, round(step_seconds * 1e6))
        notes += self._check_unmatched_results(binner, features)
        step, time_unit = convert_to_largest_unit(step_seconds)
        schema = Schema(
            tuple(features),
            label_per="series",
            step=step,
            time_unit=time_unit,
            reading={"codes": [vars(code) for code in codes], "steps": step_count, "censored": censored},
        )
        schema, labels = self._read_labels(windows, schema)
        times = np.strings.replace(np.datetime_as_string(windows["prediction_time"].to_numpy(), "us"), ".000000", "")
        cohort = Cohort(
            schema,
            ids=np.array(
                [f"{subject}@{time}" for subject, time in zip(subjects.tolist(), times.tolist(), strict=True)]
            ),
            lengths=lengths,
            values=values,
            labels=None if labels is None else np.repeat(labels, step_count, 0),
            groups=subjects.astype(str),
            splits=splits,
            start_times=np.datetime_as_string(windows["start"].to_numpy(), "s"),
        )
        cohort.notes = summarise_cohort(cohort, notes)
        return cohort

    def _check_unmatched_results(self, binner: EventBinner, features: list[Feature]) -> list[str]:
        """Return a note that counts the results that no feature represents. Raise if most of a code's are new."""
        checked = {name.casefold() for name in self.checked}
        counts_by_code: dict[int, Counter[str]] = defaultdict(Counter)
        for (index, text), count in binner.unmatched_counts.items():
            counts_by_code[index][text] = count
        entries = []
        for index, counts in sorted(counts_by_code.items()):
            code, total = binner.codes[index], int(binner.event_counts[index])
            name = features[binner.offsets[index]].name.partition("=")[0]
            entries.append(f"{name} {counts.total():,} of {total:,}")
            del counts[""]
            is_checked = not checked.isdisjoint((name.casefold(), code.code.casefold()))
            if self.trained_on and counts.total() > max(total / 2, 9) and not is_checked:
                raise FitlightError(
                    f"{counts.total():,} of {total:,} results of {name!r} have a text or unit such as "
                    f"{counts.most_common(1)[0][0]!r}, but the models know "
                    f"{format_name_list([*code.levels, *code.units])}. If the data is correct, "
                    f"set {format_option('checked', [name])}"
                )
        note = f"Results with a rare or free text_value, or a new unit, that have no column: {', '.join(entries)}."
        return [note] if entries else []

    def _resolve_steps(self) -> tuple[float, int]:
        """Return the seconds per step and the steps per series, from the options, the models or the defaults."""
        seconds = {"step": 3600.0, "duration": 86400.0}
        if (trained := self.training_schema) and "steps" in trained.reading:
            seconds["step"] = trained.step * SECONDS_PER_UNIT[trained.time_unit]
            seconds["duration"] = seconds["step"] * trained.reading["steps"]
        for option, text in self.time_options.items():
            value = seconds[option] if text is None else _parse_duration(text)
            if value is None or not 1 <= value < np.inf:
                raise FitlightError(
                    f"{format_option(option)} must be a duration such as 30min, 1h, 2d or 1y, got {text!r}"
                )
            seconds[option] = value
        if seconds["duration"] % seconds["step"]:
            raise FitlightError(
                f"{format_option('duration')} must be a whole number of steps, "
                f"got {seconds['duration']:.10g} s with steps of {seconds['step']:.10g} s"
            )
        return seconds["step"], round(seconds["duration"] / seconds["step"])

    def _create_views(self, db: duckdb.DuckDBPyConnection) -> None:
        """Create `events`, `task`, `codes` and `splits`. The last two are empty if their metadata file is absent."""
        value_types = {"numeric_value": "FLOAT", "text_value": "VARCHAR", "unit": "VARCHAR"}
        create_parquet_view(db, "events", self.layout.event_files, EVENT_COLUMNS, value_types)
        create_parquet_view(db, "task", self.layout.label_files, TASK_COLUMNS, LABEL_SQL_TYPES)
        if files := self.layout.code_files:
            create_parquet_view(
                db, "codes", files, {"code": None}, dict.fromkeys(("description", "unit", "valueuom"), "VARCHAR")
            )
        if files := self.layout.split_files:
            create_parquet_view(db, "splits", files, {"subject_id": None, "split": None}, {})
        db.execute(
            """
            CREATE TABLE IF NOT EXISTS codes (code VARCHAR, description VARCHAR, unit VARCHAR, valueuom VARCHAR);
            CREATE TABLE IF NOT EXISTS splits (subject_id BIGINT, split VARCHAR)
            """
        )

    def _create_windows(self, db: duckdb.DuckDBPyConnection, duration_microseconds: int) -> list[str]:
        """Create the table `windows`, with a row per label whose subject has events. Return notes for the user."""
        if db.sql("FROM task WHERE subject_id IS NULL OR prediction_time IS NULL LIMIT 1").fetchall():
            raise FitlightError(f"a label in {self.layout.label_files[0]} has a null subject_id or prediction_time")
        db.execute(
            f"""
            CREATE TABLE windows AS
            SELECT row_number() OVER (ORDER BY subject_id, prediction_time) - 1 AS series,
                * REPLACE (prediction_time::TIMESTAMP AS prediction_time),
                prediction_time::TIMESTAMP - to_microseconds({duration_microseconds}) AS start
            FROM (SELECT DISTINCT * FROM task) LEFT JOIN (SELECT DISTINCT * FROM splits) USING (subject_id)
            WHERE subject_id IN (SELECT DISTINCT subject_id FROM events)
            """
        )
        if duplicates := db.sql(
            "SELECT subject_id FROM windows GROUP BY subject_id, prediction_time HAVING count(*) > 1"
        ).fetchall():
            raise FitlightError(
                f"subject {duplicates[0][0]} has two labels for one prediction time, or is assigned to two splits"
            )
        label_count = len(db.sql("SELECT DISTINCT * FROM task"))
        dropped_count = label_count - len(db.table("windows"))
        if dropped_count == label_count:
            raise FitlightError(f"no subject of {self.layout.label_files[0]} has an event in {self.root / 'data'}")
        return (
            [f"Labels whose subject has no data, left out: {dropped_count:,} of {label_count:,}."]
            if dropped_count
            else []
        )

    def _read_splits(self, windows: pa.Table, notes: list[str]) -> np.ndarray | None:
        """Return each series' published split, or None without any. Other splits are counted in `notes`."""
        names = windows["split"].to_pylist()
        if not any(names):
            notes += ["No labelled subject has a published split, so splits are random."] * len(self.layout.split_files)
            return None
        split_by_name = {name: SPLIT_BY_ALIAS.get(str(name).lower(), "other") for name in set(names)}
        other_names = [name for name, split in split_by_name.items() if name and split == "other"]
        if len(other_names) == 1 and "test" not in split_by_name.values():
            notes.append(f"No subject of the held_out split has data, so {other_names[0]} is the test split.")
            split_by_name[other_names[0]] = "test"
        splits = np.array([split_by_name[name] for name in names], "U5")
        other_counts = Counter(name for name, split in zip(names, splits.tolist(), strict=True) if split == "other")
        if other_counts:
            entries = [f"{count:,} in {name or 'no split'}" for name, count in other_counts.items()]
            notes.append(
                f"Series that are not in train, tuning or held_out, and that only {format_option('split', 'all')} "
                f"selects: {format_name_list(entries)}."
            )
        if "train" not in splits and "val" in splits:
            notes.append(
                "No subject of the train split has data, so the tuning split is divided to train and validate."
            )
            splits[splits == "val"] = "train"
        return splits

    def _select_features(
        self, db: duckdb.DuckDBPyConnection, all_codes: list[str], subjects: np.ndarray, notes: list[str]
    ) -> tuple[list[Code], list[Feature]]:
        """Return the trained models' codes and features, or else select them from the events of `subjects`."""
        if (trained := self.training_schema) and "codes" in trained.reading:
            return [Code(**code) for code in trained.reading["codes"]], list(trained.features)
        codes = select_codes(db, all_codes, self.codes, self.n_codes, subjects, notes)
        if any(code.startswith(BIRTH_CODE) for code in all_codes):
            codes.append(Code(BIRTH_CODE, has_number=True, is_static=True))
        return build_features(db, codes, self.exclude or ())

    def _read_labels(self, windows: pa.Table, schema: Schema) -> tuple[Schema, np.ndarray | None]:
        """Return `schema` with the task and outputs, and the [series, output] labels of the one non-null column."""
        populated = [column for column in LABEL_SQL_TYPES if windows[column].null_count < len(windows)]
        if len(populated) > 1:
            raise FitlightError(
                f"{self.layout.label_files[0]} must have values in one label column, "
                f"got both {populated[0]} and {populated[1]}"
            )
        if not populated:
            return schema, None
        name = self.layout.task_name
        trained = self.training_schema
        known_classes = trained.reading.get("classes") if trained else None
        default_task: Task | None = "regression" if populated == ["float_value"] else None
        task = self.task or (trained.task if trained else default_task)
        column = windows[populated[0]]
        if populated != ["categorical_value"]:
            numbers = column.to_numpy()
            numeric_task = task or infer_task(name, np.unique(numbers[~np.isnan(numbers)]), True, 1)
            if numeric_task != "multiclass" and known_classes is None:
                return (
                    replace(schema, outputs=(name,), task=numeric_task),
                    encode_labels(numbers[:, None], [name], numeric_task),
                )
        class_names = [f"{value:g}" if isinstance(value, float) else value or "" for value in column.to_pylist()]
        classes = LabelClasses.from_counts(name, Counter(filter(None, class_names)), task, known_classes)
        return classes.update_schema(schema), classes.encode_names(class_names)


def _parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as 1h or 1y, or None if `text` is not one."""
    match = re.fullmatch(r"(\d+\.?\d*) *([a-z]+?)s?", str(text).strip().lower())
    if match and match[2] in DAYS_PER_UNIT:
        return float(match[1]) * DAYS_PER_UNIT[match[2]] * SECONDS_PER_UNIT["day"]
    return parse_span(text, in_seconds=True)
