"""The explain loop. `explain_batch` is its body, which Lightning's `predict_step` calls too."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.scoring import ScoringMethod
from fitlight.attribution.why.method import WhyMethod
from fitlight.attribution.why.summary import summarise_series
from fitlight.core.background import BackgroundSample, select_baseline_rows
from fitlight.core.errors import FitlightError
from fitlight.core.progress import create_progress_bar
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.results.data import ResultData
from fitlight.results.layout import STEP_AXES
from fitlight.results.statistics.chance import add_chance_warning
from fitlight.workflows.provenance import build_attributes, resolve_schema


def explain_batches(
    method: ScoringMethod, batches: Iterable[Series], series_count: int, schema: Schema | None, why: WhyMethod | None
) -> ResultData:
    """Return the concatenated `explain_batch` results of `batches`, with a progress bar of `series_count`."""
    with create_progress_bar(method.name, series_count, "series") as bar:
        results = [explain_batch(method, batch, schema, why, bar.update) for batch in batches]
    result = results[0] if len(results) == 1 else _concatenate_results(results)
    if "label" in result:
        result.attrs["warnings"] = json.dumps(add_chance_warning(result))
    return result


def explain_batch(
    method: ScoringMethod,
    batch: Series,
    schema: Schema | None,
    why: WhyMethod | None,
    on_progress: Callable[[int], object] | None = None,
) -> ResultData:
    """Return the scores of a validated batch as tensors, with its ids, times, labels and raw values.

    Args:
        method: The method that scores the measurements.
        batch: The series.
        schema: The data's schema, or None for bare tensors.
        why: Adds the episodes of each series, and its difference from a typical patient.
        on_progress: Called with the number of series in each finished chunk.
    """
    arrays: dict[str, Any] = method.score_batch(batch, on_progress=on_progress)
    schema = resolve_schema(method, arrays["prediction"].shape[2], schema, batch.raw is not None)
    arrays |= {"length": batch.lengths} | get_batch_arrays(batch, arrays["values"], len(schema.outputs))
    attributes = build_attributes(method, schema)
    if method.named_subsets:
        arrays["subset"] = list(method.named_subsets)
    if why:
        at_peak = schema.label_per == "step" and schema.task != "regression"
        for name, array in summarise_series(why, batch, arrays["prediction"], at_peak).items():
            arrays[name] = array.where(batch.valid[..., None, None], torch.nan) if name in STEP_AXES else array
        attributes |= {"why": json.dumps(why.settings), "usual_rate": why.baseline.rate.cpu().double().numpy()}
    return ResultData(arrays, attributes)


def get_batch_arrays(batch: Series, values: Tensor, output_count: int) -> dict[str, Any]:
    """Return the result arrays that come from the optional fields of `batch`.

    `values` is the result's [series, time, feature] array. The batch's raw values replace it, where it is not NaN.
    """
    arrays: dict[str, Any] = {"series": batch.ids, "start_time": batch.start_times, "patient": batch.patients}
    step_arrays = {"label": batch.labels, "truth": batch.truth, "truth_active": batch.truth_active, "raw": batch.raw}
    for name, array in step_arrays.items():
        if array is not None:
            shape = [*values.shape[:2], output_count if name == "label" else values.shape[2]]
            if list(array.shape) != shape:
                raise FitlightError(f"{name} must have shape {shape}, not {list(array.shape)}")
            arrays[name] = array.to(values).where(batch.valid[..., None].to(values.device), torch.nan)
    arrays["values"] = arrays.pop("raw", values).where(~values.isnan(), torch.nan)
    return {name: array for name, array in arrays.items() if array is not None}


def resolve_why(
    method: ScoringMethod, why: WhyMethod | bool, get_background: Callable[[], BackgroundSample]
) -> WhyMethod | None:
    """Return `why` itself, None for False, or for True a new one with the method's background or `get_background`'s."""
    if isinstance(why, WhyMethod) or not why:
        return why or None
    background = method.distribution if isinstance(method.distribution, BackgroundSample) else get_background()
    return WhyMethod.for_same_model(method, background, compile=False)


def sample_background(method: AttributionMethod, batch: Series) -> BackgroundSample:
    """Return evenly spaced series of `batch`, with the feature names and column roles of `method`."""
    sample = batch.select_rows(torch.tensor(select_baseline_rows(*batch.values.shape)))
    return BackgroundSample(
        sample.values,
        measured=sample.measured,
        lengths=sample.lengths,
        feature_names=method.names,
        context=method.context_columns,
        categorical=method.statistics.categorical,
    )


def _concatenate_results(results: Sequence[ResultData]) -> ResultData:
    """Return one result with the series of all `results`, padded with NaN to the longest."""
    series_counts = [len(result.arrays["length"]) for result in results]
    step_count = max(result.arrays["scores"].shape[1] for result in results)
    arrays = dict(results[0].arrays)
    for name in arrays.keys() - {"subset"}:
        pieces = [result.arrays[name] for result in results]
        if name in STEP_AXES:
            arrays[name] = pieces[0].new_full((sum(series_counts), step_count, *pieces[0].shape[2:]), torch.nan)
            for rows, piece in zip(arrays[name].split(series_counts), pieces, strict=True):
                rows[:, : piece.shape[1]] = piece
        elif isinstance(pieces[0], Tensor):
            arrays[name] = torch.cat(pieces)
        else:
            arrays[name] = [text for piece in pieces for text in piece]
    return ResultData(arrays, results[0].attrs)
