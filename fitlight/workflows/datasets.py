"""Preparing a data set, such as `read_table` returns, for the models of a method."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeIs, cast

import numpy as np
import torch
from torch import Tensor

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.inference.inference_context import inference_context, move_to_model_device
from fitlight.core.background import select_spaced_rows
from fitlight.core.errors import FitlightError
from fitlight.core.imputation import forward_fill
from fitlight.core.schema import Schema
from fitlight.core.series import Array, Series
from fitlight.workflows.provenance import HasTrainingData, get_training_data

if TYPE_CHECKING:
    from fitlight.data.module import SeriesDataModule, Split

log = logging.getLogger("fitlight")
MAX_PROBED_SERIES = 300


def is_dataset(x: object) -> TypeIs["SeriesDataModule"]:
    """Return whether `x` is a data set. For an array, this imports neither Lightning nor DuckDB."""
    if isinstance(x, Array):
        return False
    from fitlight.data.module import SeriesDataModule

    return isinstance(x, SeriesDataModule)


def reject_tensor_arguments(**arguments: object) -> None:
    """Refuse any of `arguments` that is not None. They describe tensors, and were given with a data set."""
    if names := [name for name, value in arguments.items() if value is not None]:
        raise FitlightError(f"`{names[0]}` is for tensors, but x is a data set, which describes itself")


def prepare_dataset(
    data: "SeriesDataModule", method: AttributionMethod, split: str | None
) -> tuple["SeriesDataModule", "Split", Schema]:
    """Return the data as the models of `method` were trained to read it, its split, and the schema of its results.

    Without a `split`, it is the data's own, or else `all`.
    """
    split = cast("Split", split or data.split or "all")
    training_data = get_training_data(method)
    if len({record.scaling for record in training_data}) > 1:
        raise FitlightError(
            "the model and its generator or background were made with different scalings, of different data"
        )
    prepared = data.copy_with(split=split)
    if training_data:
        prepared = prepared.prepare_for(training_data[0])
    names = prepared.cohort.schema.names
    if method.names not in (names, Schema.from_columns(len(names)).names):
        raise FitlightError(
            f"the data has the features {', '.join(names)}, but {method.statistics_source} {', '.join(method.names)}"
        )
    if isinstance(method.original_model, HasTrainingData):
        return prepared, split, training_data[0].schema if training_data else prepared.cohort.schema
    if not (data.preparation or data.cohort.inputs is not None or data.tensors_requested):
        rows = prepared.get_rows(split)
        probe_rows = rows[select_spaced_rows(len(rows), MAX_PROBED_SERIES)]
        _check_reads_scaled_values(method, prepared.cohort.get_batch(probe_rows, prepared.scaling))
        log.warning(
            "Your model is given `data.tensors()`: the features filled forward and scaled by fitlight. "
            "If it was trained on other inputs, say how they were made, with read_table(..., preparation=...)."
        )
    return prepared, split, prepared.cohort.schema


def _check_reads_scaled_values(method: AttributionMethod, batch: Series) -> None:
    """Refuse a model that predicts the labels significantly better from raw values than from the scaled `batch`."""
    if batch.labels is None or batch.raw is None:
        return
    is_labelled = ~batch.labels[batch.last_step_mask].isnan().any(-1)
    labels = batch.labels[batch.last_step_mask][is_labelled]
    filled = forward_fill(batch.raw, batch.measured)
    raw_values = filled.where(~filled.isnan(), batch.raw.nanmean((0, 1)).nan_to_num())
    raw_batch = replace(batch, values=raw_values.where(batch.valid[..., None], 0))
    executor = method.get_executor(move_to_model_device(batch, method.model))

    def compute_squared_errors(inputs: Series) -> Tensor:
        outputs = executor.compute_outputs(move_to_model_device(inputs, method.model)).cpu()
        distribution = method.likelihood.to_distribution(outputs[batch.last_step_mask][is_labelled].double())
        return (method.likelihood.compute_mean(distribution) - labels).square().sum(-1)

    gains = torch.zeros(0)
    with suppress(FitlightError, RuntimeError), inference_context(method.model):
        # A model that saturates on raw values must not win by predicting the majority label.
        constant_errors = (labels - labels.mean(0)).square().sum(-1)
        gains = min(compute_squared_errors(batch), constant_errors, key=torch.mean) - compute_squared_errors(raw_batch)
    if len(gains) > 10 and gains.mean() > 2 * gains.std() / np.sqrt(len(gains)):
        raise FitlightError(
            "your model predicts the labels better from raw values than from the scaled ones that it would be given: "
            'say what it reads, as in read_table(..., preparation={"features": [...], "mean": 0, "scale": 1, '
            '"fill": "forward_zero"})'
        )
