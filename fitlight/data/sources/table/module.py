"""The DataModule for user-supplied tables and arrays."""

from dataclasses import asdict, fields, replace
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Task
from fitlight.data.cohort import Cohort
from fitlight.data.disk import Spool
from fitlight.data.module import SeriesDataModule
from fitlight.data.sources.table.arrays import ARRAY_SUFFIXES, read_arrays
from fitlight.data.sources.table.assembly import build_cohort
from fitlight.data.sources.table.options import INHERITED_OPTIONS, MissingCodes, TableOptions, ValidRanges
from fitlight.data.sources.table.origins import Origin
from fitlight.data.sources.table.readings import CensoringRule
from fitlight.data.sources.table.source import TableSource, resolve_series_per_file
from fitlight.data.splits import split_chronologically


class Table(SeriesDataModule):
    """Your own data: a wide or long table, or arrays."""

    name = "table"
    built_in = False
    counts_are_regression_targets: ClassVar[bool] = False
    """Whether a label with more than two distinct integer values is a regression target."""

    def __init__(
        self,
        path: str | None = None,
        id: str | None = None,
        time: str | list[str] | None = None,
        step: float | str | None = None,
        variable: str | None = None,
        value: str | None = None,
        label: str | list[str] | None = None,
        labels: str | None = None,
        label_per: Literal["step", "series"] | None = None,
        task: Task | None = None,
        features: list[str | int] | None = None,
        exclude: list[str | int] | None = None,
        static: list[str | int] | None = None,
        context: list[str | int] | None = None,
        categorical: list[str | int] | None = None,
        group: str | None = None,
        split_column: str | None = None,
        start: float | str | None = None,
        end: float | str | None = None,
        duration: float | str | None = None,
        max_gap: int | None = None,
        missing: MissingCodes | None = None,
        ranges: ValidRanges | None = None,
        censored: CensoringRule | None = None,
        decimal: Literal[".", ","] | None = None,
        time_format: str | None = None,
        timezone: str | None = None,
        encoding: str = "utf-8",
        prepared: bool = False,
        statics: str | None = None,
        sheet: str | None = None,
        rename: dict[str, str] | None = None,
        series_per_file: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Store the options. No file is read until the data is needed.

        Args:
            path: A CSV, Parquet or Excel table, a directory or glob of its shards, or arrays in .npz or HDF5.
            id: The column of series ids. Without it, each file is a series, or one recording is split by `duration`.
            time: The column of times: numbers, durations or timestamps. Or two columns: the date and the time of day.
            step: The step length: a number in the time column's unit (by default 1), or a duration such as 1h or 30min.
            variable: In a long table, the column of feature names. By default `variable`, if there is a `value` too.
            value: In a long table, the column of values.
            label: The label column, or several binary ones. `outcome=dead` selects which of two classes to predict.
            labels: A second file with the id column, and labels or other attributes of each series.
            label_per: By default `series` if the label is constant within every series, else `step`.
            task: By default inferred from the labels.
            features: The features, in order. By default every column or variable without another role.
            exclude: Columns or variables to exclude.
            static: Features with one value per series. Columns that repeat one value in every row are detected anyway.
            context: Features that vary but are never resampled, such as the time since a measurement.
            categorical: Features whose numbers are category codes. Text columns are detected anyway. They are
                one-hot encoded, but remain codes in arrays, and where your own model reads the single column.
            group: The column of patient ids. All series of one patient are assigned to the same split.
            split_column: The column that contains train, val or test.
            start: The column of each series' start time, or one time for all. By default the time of its first row.
            end: The column of each series' end time, or one time for all. Rows at or after it are excluded.
            duration: The maximum duration of a series, such as 48h.
            max_gap: The maximum number of consecutive empty steps. By default 72, or a day if that is longer.
            missing: Codes that mean not measured, such as [-999], or a list for each column.
            ranges: Each column's valid [low, high]. Readings outside it count as not measured.
            censored: What <0.01 becomes: its `limit`, `half` of it, or `missing`. By default an error.
            decimal: The decimal mark, if the file is ambiguous.
            time_format: A strptime format, if the dates are ambiguous, or `excel` for serial dates such as 45321.5.
            timezone: The zone of timestamps without an offset, such as Europe/Berlin. By default they are as written.
            encoding: The text encoding.
            prepared: Whether the array x is the model input, already imputed and scaled.
            statics: A file with the id column and a row per series, whose other columns are static features.
            sheet: The workbook's sheet, if several have the id and time columns.
            rename: New names for columns or variables, as in {Heart Rate: hr}.
            series_per_file: Whether each file is one series, with its name as the id. `id` is then the column of file
                names in `labels` and `statics`. By default inferred if there are several files and no `id`.
        """
        arguments = locals()
        super().__init__(**kwargs)
        self.options = TableOptions(**{field.name: arguments[field.name] for field in fields(TableOptions)})
        self.inputs: dict[str, Any] = {"path": path, "labels": labels, "statics": statics}

    @cached_property
    def origins(self) -> dict[str, Origin]:
        """The origins of `path`, `labels` and `statics`, by option name. In Python each may be a data frame."""
        if self.inputs["path"] is None:
            raise FitlightError(f"{format_option('path')} must name your table or arrays")
        origins: dict[str, Origin] = {}
        # `path` is resolved last, so that the other files in its directory do not count as shards.
        for option, value in reversed(self.inputs.items()):
            if isinstance(value, str | Path):
                origins[option] = Origin.from_path(value, [path for other in origins.values() for path in other.files])
            elif value is not None:
                origins[option] = Origin.from_frame(
                    value, "the frame" if option == "path" else f"the frame of {option}"
                )
        return dict(reversed(origins.items()))

    @cached_property
    def _is_series_per_file(self) -> bool:
        return resolve_series_per_file(self.origins["path"], self.options)

    def files(self) -> list[Path]:
        return [path for origin in self.origins.values() for path in origin.files]

    def settings(self) -> dict[str, Any]:
        """Return the fingerprint's settings. Those that most tables lack are included only when they are set."""
        settings = asdict(self.options)
        optional = {key: settings.pop(key) for key in ("sheet", "rename", "series_per_file")}
        optional["series_per_file"] = self._is_series_per_file and self.origins["path"].list_file_ids()
        for option, origin in self.origins.items():
            hive_directories = [
                path.parent.name for path in origin.files if "=" in path.parent.name and len(origin.files) > 1
            ]
            optional[option] = (
                origin.hash_frame() if origin.frame is not None else hive_directories or option == "statics"
            )
        return settings | {key: value for key, value in optional.items() if value}

    def assign_splits(self) -> np.ndarray:
        """Return each series' split. One recording is split chronologically, so that no model trains on the future."""
        if self.options.time and not (self.options.id or self._is_series_per_file) and self.cohort.splits is None:
            return split_chronologically(len(self.cohort.ids), *self.split_settings[:2])
        return super().assign_splits()

    def read(self) -> Cohort:
        options = self.options
        training_schema = self.training_schema
        origin = self.origins["path"]
        training_features = training_schema.names if training_schema else None
        required_features = self.preparation.features if self.preparation else training_features
        if len(origin.files) == 1 and origin.files[0].suffix.lower() in ARRAY_SUFFIXES:
            if unsupported := [option for option in self.origins if option != "path"]:
                raise FitlightError(
                    f"{format_option(unsupported[0])} applies only to tables: store that data in y or x "
                    f"of {origin.name}"
                )
            return read_arrays(origin.files[0], options, required_features, training_schema)
        if options.prepared:
            raise FitlightError(f"{format_option('prepared')} applies only to arrays, but {origin.name} is a table")
        if training_schema:
            inherited: dict[str, Any] = {
                key: training_schema.reading.get(key) for key in INHERITED_OPTIONS if getattr(options, key) is None
            }
            options = replace(options, **inherited)
        with Spool() as spool:
            source = TableSource(self.origins, options, training_schema, spool, self._is_series_per_file)
            return build_cohort(source, required_features, self.counts_are_regression_targets)


def read_table(table: Any, **options: Any) -> Table:
    """Read a data frame or a file, as the command line's `--data.*` does. Nothing is cached unless `cache` is given.

    Args:
        table: A pandas or Polars frame; or a file, a directory or a glob of CSV, Parquet or Excel; or arrays.
        **options: The options of `fitlight.data.Table`, such as `id`, `time` and `label`. `labels` and `statics`
            may be frames too.

    Example:
        >>> import fitlight, pandas as pd
        >>> frame = pd.DataFrame({"stay": [1, 1, 2], "hour": [0, 2, 0], "hr": [80, 95, 70], "died": [1, 1, 0]})
        >>> data = fitlight.read_table(frame, id="stay", time="hour", label="died")
        >>> data.cohort.schema.names, data.cohort.lengths.tolist()
        (['hr'], [3, 1])
    """
    valid_options = {*signature(Table).parameters, *signature(SeriesDataModule).parameters} - {"path", "kwargs"}
    if unknown := sorted(options.keys() - valid_options):
        raise FitlightError(f"read_table has no option {unknown[0]!r}; it has {', '.join(sorted(valid_options))}")
    options.setdefault("cache", None)
    data = Table(table, **options)
    data.get_rows("all")
    return data
