"""In-memory selection of a result's series, times and features."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Columns, Schema, find_columns
from fitlight.results.data import ResultData
from fitlight.results.layout import LAYOUT, STEP_AXES, SUMMARY_AXES
from fitlight.results.time_axis import TimeAxis, TimeRange


def find_features(schema: Schema, features: Columns | str) -> list[int]:
    """Return the distinct indices of `features`, in order. A categorical variable's name selects all its levels."""
    indices = []
    for feature in [features] if isinstance(features, str | int) else features:
        levels = [index for index, name in enumerate(schema.names) if name.startswith(f"{feature}=")]
        indices += (
            levels if levels and feature not in schema.names else find_columns([feature], schema.names, "features")
        )
    if not indices:
        raise FitlightError(f"`features` must name at least one feature, got {features!r}")
    return list(dict.fromkeys(indices))


def find_output(schema: Schema, output: str | int | None) -> int | None:
    """Return the index of `output`, which is a name or an index, or None for None."""
    if output is None or (isinstance(output, int) and 0 <= output < len(schema.outputs)):
        return output
    if output not in schema.outputs:
        raise FitlightError(f"{output} is not one of the outputs: {', '.join(schema.outputs)}")
    return schema.outputs.index(output)


def select_arrays(
    result: ResultData, rows: Sequence[int] | None, time: TimeRange | None = None, features: Columns | str | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arrays and the attributes of `result`, restricted to `rows`, `time` and `features`.

    None selects everything. Selecting times or features drops the arrays of `Why`, as they would violate completeness.
    """
    is_partial = time is not None or features is not None
    names = [
        name for name in LAYOUT if name in result and not (is_partial and (name in SUMMARY_AXES or "why_" in name))
    ]
    # HDF5 requires increasing indices, and reads a contiguous slice faster.
    sorted_rows, inverse = np.unique(np.arange(len(result)) if rows is None else rows, return_inverse=True)
    if len(sorted_rows) < len(inverse) or not len(inverse):
        raise FitlightError(
            f"`series` must name at least one series and none twice, got {len(inverse)} ({len(sorted_rows)} distinct)"
        )
    index = slice(sorted_rows[0], sorted_rows[-1] + 1) if np.ptp(sorted_rows) < len(sorted_rows) else sorted_rows
    step_count = result["length"][index].max()
    arrays = {
        name: (result[name][index, :step_count] if name in STEP_AXES else result.read_array(name, index))[inverse]
        for name in names
    }
    attrs = result.attrs | ({"part": 1} if is_partial else {})
    attrs.pop("shift", None)  # It describes series that may not be selected.
    if features is not None:
        indices = find_features(result.schema, features)
        arrays |= {
            name: arrays[name].take(indices, LAYOUT[name].index("feature"))
            for name in names
            if "feature" in LAYOUT[name]
        }
        attrs["schema"] = json.dumps(
            replace(result.schema, features=tuple(result.schema.features[i] for i in indices)).to_dict()
        )
        attrs.pop("usual_rate", None)
    arrays = arrays if time is None else _select_time_range(arrays, result.schema, time)
    return arrays | ({"subset": np.array(result.subsets, object)} if result.subsets else {}), attrs


def _select_time_range(arrays: dict[str, Any], schema: Schema, time: TimeRange) -> dict[str, Any]:
    """Return `arrays` with each series cut to `time` and shifted to step 0. Series with no step in it are dropped."""
    time_axes = [TimeAxis(schema, start) for start in arrays.get("start_time", [None] * len(arrays["length"]))]
    spans = [axis.find_steps(time, length) for axis, length in zip(time_axes, arrays["length"].tolist(), strict=True)]
    first_steps, lengths = np.array([(span.start, span.stop - span.start) for span in spans]).T
    if not len(rows := np.flatnonzero(lengths)):
        raise FitlightError(f"no series has a step in `time` from {time[0]} to {time[1]}")
    steps = np.arange(lengths.max())
    is_valid = steps < lengths[rows, None]
    source_steps = np.where(is_valid, first_steps[rows, None] + steps, 0)
    selected = {
        name: array[rows[:, None], source_steps] if name in STEP_AXES else array[rows] for name, array in arrays.items()
    }
    for name in selected.keys() & STEP_AXES:
        selected[name][~is_valid] = np.nan
    start_times = np.array([time_axes[row].get_start_time(int(first_steps[row])) for row in rows], object)
    return selected | {"length": lengths[rows], "start_time": start_times}
