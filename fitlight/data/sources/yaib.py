"""Cohorts in the export format of YAIB (van de Water et al., ICLR 2024) and ricu."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fitlight.core.schema import SECONDS_PER_UNIT
from fitlight.data.cohort import Cohort
from fitlight.data.labels import MAX_INFERRED_CLASSES
from fitlight.data.sources.table import Table
from fitlight.data.sources.table.times import parse_span


class YAIB(Table):
    """A directory with dyn.parquet, sta.parquet and outc.parquet. The other options of `Table` also apply."""

    name = "yaib"

    def __init__(
        self,
        root: str = "data/yaib",
        id: str = "stay_id",
        time: str = "time",
        step: float | str = "1h",
        label: str | list[str] | None = "label",
        **kwargs: Any,
    ) -> None:
        """Configure the source files and columns.

        Args:
            root: The cohort's directory.
            id: The column of stay ids.
            time: The column of durations, or of numbers of hours, since admission.
            step: The duration of a step.
            label: The label column. Integers from 0 to 10 are classes, and other numbers are a regression target.
        """
        super().__init__(id=id, time=time, step=step, label=label, **kwargs)
        for role, stem in {"path": "dyn", "labels": "outc", "statics": "sta"}.items():
            path = Path(root).expanduser() / f"{stem}.parquet"
            if self.inputs[role] is None and (role != "labels" or label or path.exists()):
                self.inputs[role] = path

    @cached_property
    def _class_count(self) -> int:
        """The number of the label's values if they are all small non-negative integers, or else 0."""
        name = self.options.label
        if not isinstance(name, str) or not _is_numeric_column(self.inputs["labels"], name):
            return 0
        values = pq.read_table(self.inputs["labels"], columns=[name])[0].unique().to_numpy(zero_copy_only=False)
        values = values[~np.isnan(values)]
        is_small = len(values) <= MAX_INFERRED_CLASSES and np.isin(values, range(MAX_INFERRED_CLASSES + 1)).all()
        return len(values) if is_small else 0

    @cached_property
    def revision(self) -> int:  # type: ignore[override]
        """2 for a multiclass label, which revision 1 read as a regression target."""
        return 2 if self._class_count > 2 and self.options.task is None else 1

    def read(self) -> Cohort:
        table = self.copy_with(counts_are_regression_targets=self._class_count <= 2)
        hours = {
            option: seconds / SECONDS_PER_UNIT["hour"]
            for option in ("step", "duration", "start", "end")
            if (seconds := parse_span(str(getattr(self.options, option)), in_seconds=True)) is not None
        }
        if not _is_numeric_column(self.inputs["path"], self.options.time):
            return Table.read(table)
        changes: dict[str, Any] = hours
        cohort = Table.read(table.copy_with(options=replace(self.options, **changes)))
        if "step" in hours:
            cohort.schema = replace(cohort.schema, step=hours["step"], time_unit="hour")
            if cohort.notes is not None:
                first_line = cohort.notes[0].rpartition(" of ")[0]
                cohort.notes = np.array([f"{first_line} of {hours['step']:g} hour.", *cohort.notes[1:]])
        return cohort


def _is_numeric_column(path: object, name: str | list[str] | None) -> bool:
    """Return whether `path` is a Parquet file with the integer or floating-point column `name`."""
    try:
        arrow_type = pq.read_schema(path).field(name).type
    except OSError, KeyError, TypeError, pa.ArrowException:  # `Table` reads other origins, and reports their errors.
        return False
    return bool(pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type))
