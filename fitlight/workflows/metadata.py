"""The metadata that a caller can pass with tensors: ids, raw values, units, times and labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fitlight.attribution.base import AttributionMethod
from fitlight.core.errors import FitlightError
from fitlight.core.schema import SECONDS_PER_UNIT, Schema, find_columns
from fitlight.core.series import Array, Series, as_tensor
from fitlight.workflows.provenance import resolve_schema


@dataclass(frozen=True)
class TensorMetadata:
    """The metadata of a batch of tensors. `Explainer.explain` documents the fields, as its arguments."""

    ids: Sequence[str | int] | None = None
    raw: Array | None = None
    units: Mapping[str, str] | Sequence[str] | None = None
    times: Any = None
    time_unit: str | None = None
    labels: Array | None = None
    output_names: Sequence[str] | None = None

    def apply_to(
        self, batch: Series, method: AttributionMethod, schema: Schema | None = None
    ) -> tuple[Series, Schema | None]:
        """Return `batch` and its schema with this metadata, validated before any attribution is computed.

        Without metadata, both are returned unchanged, and the model is not run to count its outputs.
        """
        if self.raw is not None:
            if tuple(self.raw.shape) != batch.values.shape:
                raise FitlightError(
                    f"raw must be shaped like x, {list(batch.values.shape)}, got {list(self.raw.shape)}"
                )
            batch = replace(batch, raw=as_tensor(self.raw))
        if all(value is None for name, value in vars(self).items() if name != "raw"):
            return batch, schema
        schema = resolve_schema(method, method.count_outputs(batch), schema, self.raw is not None)
        if self.ids is not None:
            ids = [str(value) for value in (self.ids.tolist() if hasattr(self.ids, "tolist") else self.ids)]
            if not len(ids) == len(set(ids)) == len(batch.lengths):
                raise FitlightError(
                    f"ids must be one distinct id for each of the {len(batch.lengths)} series, "
                    f"got {len(ids)}, of which {len(set(ids))} are distinct"
                )
            batch = replace(batch, ids=ids)
        if self.units is not None:
            schema = _apply_units(schema, self.units)
        if self.output_names is not None:
            if len(set(self.output_names)) != len(schema.outputs) or isinstance(self.output_names, str):
                raise FitlightError(
                    f"output_names must list {len(schema.outputs)} distinct names, got {self.output_names!r:.60}"
                )
            schema = replace(schema, outputs=tuple(map(str, self.output_names)))
        schema = replace(schema, time_unit=self.time_unit or schema.time_unit)
        if self.times is not None:
            batch, schema = _apply_times(batch, schema, np.asarray(self.times))
        if self.labels is not None:
            labels = _encode_labels(as_tensor(self.labels).float(), batch, schema)
            schema = replace(schema, label_per="series" if labels.ndim == 2 else "step")
            batch = replace(
                batch, labels=labels[:, None].expand(-1, batch.values.shape[1], -1) if labels.ndim == 2 else labels
            )
        return batch, schema


def _apply_units(schema: Schema, units: Mapping[str, str] | Sequence[str]) -> Schema:
    """Return `schema` with `units`, which are a list or a mapping by feature name."""
    if isinstance(units, Mapping):
        find_columns(list(units), schema.names, "units")  # Raises for an unknown name.
        units = [units.get(name, "") for name in schema.names]
    if isinstance(units, str) or len(units) != len(schema.features):
        raise FitlightError(
            f"units must be a dict by feature name, or a list of {len(schema.features)}, got {units!r:.60}"
        )
    features = (replace(feature, unit=str(unit)) for feature, unit in zip(schema.features, units, strict=True))
    return replace(schema, features=tuple(features))


def _apply_times(batch: Series, schema: Schema, times: np.ndarray) -> tuple[Series, Schema]:
    """Return `batch` with the start times, and `schema` with the step length, of evenly spaced `times`.

    For datetimes without a known `time_unit`, the unit is the first in `SECONDS_PER_UNIT` that divides all intervals.
    """
    series_count, step_count = batch.values.shape[:2]
    if times.shape not in ((step_count,), (series_count, step_count)) or times.dtype.kind not in "iufM":
        raise FitlightError(
            f"times must be numbers or datetime64 without a time zone, shaped [{step_count}] or "
            f"[{series_count}, {step_count}], got {times.dtype} shaped {list(times.shape)}"
        )
    times = np.broadcast_to(times, (series_count, step_count))
    intervals = np.diff(times)[batch.valid[:, 1:].cpu().numpy()]
    start_times = times[:, 0].astype(str).tolist()
    if times.dtype.kind == "M":
        seconds = intervals / np.timedelta64(1, "s")
        dividing_units = (unit for unit, size in SECONDS_PER_UNIT.items() if not (seconds % size).any())
        unit = schema.time_unit if schema.time_unit in SECONDS_PER_UNIT else next(dividing_units, "second")
        intervals = seconds / SECONDS_PER_UNIT[unit]
        start_times = times[:, 0].astype("M8[us]").astype(str).tolist()
        schema = replace(schema, time_unit=unit)
    step = float(f"{np.median(intervals):.6g}") if len(intervals) else 1.0
    if not (step > 0 and np.allclose(intervals, step, rtol=1e-3, atol=0)) or np.isnan(times[:, 0]).any():
        raise FitlightError(
            f"times must increase in equal steps, with none missing, got steps of {np.unique(intervals)[:5].tolist()}: "
            "`read_table` bins irregular measurements"
        )
    return replace(batch, start_times=start_times), replace(schema, step=step)


def _encode_labels(labels: Tensor, batch: Series, schema: Schema) -> Tensor:
    """Return validated float `labels`, shaped [series, output] or [series, time, output], with classes one-hot."""
    series_count, step_count = batch.values.shape[:2]
    output_count = len(schema.outputs)
    if schema.task == "multiclass":
        is_class = labels[..., None] == torch.arange(output_count, device=labels.device)
        labels = is_class.float().where(~labels.isnan()[..., None], torch.nan)
    elif output_count == 1 and labels.shape in ((series_count,), (series_count, step_count)):
        labels = labels[..., None]
    if labels.shape not in ((series_count, output_count), (series_count, step_count, output_count)):
        output_axis = f", {output_count}" if output_count > 1 and schema.task != "multiclass" else ""
        raise FitlightError(
            f"labels must be shaped [{series_count}{output_axis}] or [{series_count}, {step_count}{output_axis}], "
            f"got {list(labels.shape[:-1] if schema.task == 'multiclass' else labels.shape)}"
        )
    labelled = labels[~labels.isnan().any(-1)]
    is_valid = (labelled.sum(-1) == 1) if schema.task == "multiclass" else (labelled == 0) | (labelled == 1)
    if schema.task != "regression" and not is_valid.all():
        raise FitlightError(
            f"labels must be integers from 0 to {output_count - 1 if schema.task == 'multiclass' else 1}, or NaN, "
            f"got {int((~is_valid).sum()):,} other values"
        )
    return labels
