"""The public `Why`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fitlight.attribution.why.method import WhyMethod
from fitlight.core.errors import FitlightError
from fitlight.core.schema import Schema
from fitlight.core.series import Array, Measured, Series, as_tensor, require_measured
from fitlight.explainers.base import ExplainerBase, Lengths
from fitlight.explainers.parts import Parts
from fitlight.results.time_axis import TimeAxis
from fitlight.workflows.datasets import is_dataset, prepare_dataset, reject_tensor_arguments
from fitlight.workflows.explain import get_batch_arrays
from fitlight.workflows.metadata import TensorMetadata
from fitlight.workflows.provenance import resolve_schema

if TYPE_CHECKING:
    from fitlight.data.module import SeriesDataModule


class Why(ExplainerBase, WhyMethod):
    def explain(
        self,
        x: "Array | SeriesDataModule",
        *,
        measured: Measured | None = None,
        start: Any = None,
        end: Any = None,
        series: str | int | Sequence[str | int] | None = None,
        lengths: Lengths = None,
        split: str | None = None,
        ids: Sequence[str | int] | None = None,
        raw: Array | None = None,
        units: Mapping[str, str] | Sequence[str] | None = None,
        times: Any = None,
        time_unit: str | None = None,
        labels: Array | None = None,
        output_names: Sequence[str] | None = None,
        schema: Schema | None = None,
        **settings: Any,
    ) -> Parts:
        """Return the parts of the prediction at `end` minus the prediction at `start`.

        Args:
            x: A data set from `read_table`, or the model's imputed input, shaped [series, time, feature].
            measured: Required for tensors: the observation mask, as booleans shaped like x, or `"all"`.
            start: One step, or one for each series. For a data set, or with `times`, it is a time instead of a step.
                With None, the baseline is a typical patient.
            end: Given like `start`. By default the last step of each series.
            series: For a data set: the ids to explain. By default all of the `split`.
            lengths: For tensors: the number of steps of each series, if they differ.
            split: For a data set: `train`, `val`, `test` or `all`. By default its own `split`, or else `all`.
            ids: For tensors, like the arguments up to `schema`: the id of each series.
            raw: x in its original units.
            units: The units of `raw`, or else of x: a list, or a dict by feature name.
            times: Evenly spaced numbers or datetime64 values, shaped [time] or [series, time].
            time_unit: The unit of those numbers, such as `hour`.
            labels: [series] or [series, time], with a last axis if there are several labels.
            output_names: The names of the model's outputs.
            schema: Units, output names and the step length in one object. The arguments above override it.
            **settings: For this call only: any setting of `Why`, `feature_names`, `context` or `memory_mb`.
        """
        why = self.with_settings(**settings)
        metadata = TensorMetadata(ids, raw, units, times, time_unit, labels, output_names)
        if is_dataset(x):
            reject_tensor_arguments(measured=measured, lengths=lengths, schema=schema, **vars(metadata))
            if series is not None and split is not None:
                raise FitlightError(f"give `series` or `split`, not both: got split={split!r}")
            data, split, schema = prepare_dataset(x, why, split)
            rows = data.get_rows(split) if series is None else data.cohort.find_rows(series)
            batch = data.cohort.get_batch(rows, data.scaling)
            batch = replace(batch, labels=None, truth=None, truth_active=None)
        elif series is not None or split is not None:
            raise FitlightError("`series` and `split` are for a data set, but x is a tensor: index it instead")
        else:
            batch = Series.from_arrays(x, require_measured(measured), lengths)
            batch, schema = metadata.apply_to(batch, why, schema)
        if schema and (is_dataset(x) or times is not None):
            start = _find_steps(start, "start", batch, schema)
            end = _find_steps(end, "end", batch, schema)
        ends = batch.lengths.cpu() - 1 if end is None else _validate_steps(end, "end", batch)
        starts = torch.full_like(ends, -1) if start is None else _validate_steps(start, "start", batch)
        if (starts >= ends).any():
            row = int((starts >= ends).nonzero()[0])
            raise FitlightError(f"start must be before end, but they are the steps {starts[row]} and {ends[row]}")
        arrays = why.attribute_intervals(batch, starts, ends)
        schema = resolve_schema(why, arrays["after"].shape[1], schema, batch.raw is not None)
        arrays |= {"length": batch.lengths} | get_batch_arrays(batch, arrays["values"], len(schema.outputs))
        return Parts(arrays, schema)


def _find_steps(time: Any, name: str, batch: Series, schema: Schema) -> list[int] | None:
    """Return the step of each series that holds `time`, which is one time or one for each series."""
    if time is None:
        return None
    lengths = batch.lengths.tolist()
    times = [time] * len(lengths) if np.ndim(time) == 0 else list(time.tolist() if isinstance(time, Tensor) else time)
    if len(times) != len(lengths):
        raise FitlightError(f"{name} must be one time, or one for each of the {len(lengths)} series, got {len(times)}")
    axes = [TimeAxis(schema, start_time) for start_time in batch.start_times or ["0"] * len(lengths)]
    return list(map(TimeAxis.find_step, axes, times, lengths, strict=True))


def _validate_steps(value: Array | Sequence[int] | int, name: str, batch: Series) -> Tensor:
    """Return the argument `name` as one step for each series, on the CPU."""
    lengths = batch.lengths.cpu()
    steps = as_tensor(value).cpu()
    if steps.shape not in ((), lengths.shape) or ((steps % 1 != 0) | (steps < 0) | (steps >= lengths)).any():
        raise FitlightError(
            f"{name} must be one step, or one for each series, from 0 to the series' last, got {steps.tolist()!r:.60}"
        )
    return steps.long().expand_as(lengths).clone()
