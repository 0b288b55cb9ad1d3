"""Heuristic checks for tables that would load, but probably not as intended. Each error names the option to set."""

from collections.abc import Iterable

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.disk import ArrayLoader
from fitlight.data.sources.table.rows import SortedRows
from fitlight.data.sources.table.variables import Variable
from fitlight.data.validation.sentinels import SENTINELS, find_sentinel

MAX_SENTINEL_SAMPLE_SIZE = 1 << 20


def check_no_sentinels(variable: Variable) -> None:
    """Raise if a numeric variable contains an outlier such as -999 that probably means not measured."""
    statistics = variable.statistics
    extremes = np.array([statistics.minimum, statistics.maximum], np.float32)
    codes = SENTINELS.astype(np.float32)
    if extremes[0] > -99 and extremes[1] < 999 and not np.isin(extremes, codes).any():
        return
    stride = -(-statistics.count // MAX_SENTINEL_SAMPLE_SIZE)
    samples = [np.zeros(0, np.float32)]
    for readings in variable:
        numbers = readings.numbers.astype(np.float32)
        samples.append(numbers[:: max(stride, 1)].copy())
        if stride > 1:  # A sample must keep every code, and the extremes of the other values.
            is_code = np.isin(numbers, codes)
            samples.append(np.unique(numbers[is_code]))
            if len(others := numbers[~is_code]):
                samples.append(np.array([others.min(), others.max()]))
    if (sentinel := find_sentinel(np.concatenate(samples))) is not None:
        code = int(sentinel) if sentinel.is_integer() else sentinel
        raise FitlightError(
            f"column {variable.name!r} contains {code}, far from its other values. If that means not "
            f"measured, set {format_option('missing', [code] if abs(code) >= 999 else {variable.name: [code]})}; "
            f"if it is valid, specify the column's {format_option('ranges')}"
        )


def check_wide_layout(rows: SortedRows, variables: Iterable[Variable]) -> None:
    """Raise if the first partition resembles a long table.

    In a long table, rows with the same series and time differ in a text column and in exactly one numeric column.
    """
    has_same_key_as_next = (np.diff(rows.get_series_indices(0)) == 0) & (np.diff(rows.load_times(0)) == 0)
    row_count = len(has_same_key_as_next) + 1
    if has_same_key_as_next.sum() < 0.2 * row_count:
        return
    text_columns: list[str] = []
    numeric_columns: list[str] = []
    for variable in (variable for variable in variables if variable.rows is rows):
        readings = variable.load_partition(0)
        codes = np.where(readings.codes < 0, np.nan, readings.codes)
        for differing_columns, values in ((text_columns, codes), (numeric_columns, readings.numbers)):
            cells = np.full(row_count, np.nan)
            cells[readings.rows] = values
            if (np.abs(np.diff(cells)[has_same_key_as_next]) > 0).mean() > 0.5:
                differing_columns.append(variable.name)
    if text_columns and len(numeric_columns) == 1:
        raise FitlightError(
            f"{rows.table.path} appears to have one row per reading: set {format_option('variable', text_columns[0])} "
            f"and {format_option('value', numeric_columns[0])}. If it is wide, list its {format_option('features')}"
        )


def check_single_recording(rows: SortedRows, variable_codes: list[ArrayLoader] | None) -> None:
    """Raise if the first partition repeats times within its series, as the rows of several patients would.

    `variable_codes` are those of a long table, in which each variable may use a time once.
    """
    has_shards = len(rows.table.metadata.file_row_counts) > 1
    times = rows.load_times(0)
    keys = np.stack(
        [rows.get_series_indices(0), times, variable_codes[0]() if variable_codes else np.zeros(len(times))]
    )
    if np.unique(keys, axis=1).shape[1] < 0.8 * len(times):
        raise FitlightError(
            f"{rows.table.path} repeats its times, so it appears to contain several series: "
            f"set {format_option('id')} to their id column"
            + (f", or if each file is one series, set {format_option('series_per_file', True)}" if has_shards else "")
        )
