"""Validating a user-defined model on the data, and verifying that it reproduces its saved predictions."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fitlight.attribution.executors.base import Executor
from fitlight.attribution.executors.selection import create_executor
from fitlight.attribution.inference.inference_context import inference_context, move_to_model_device
from fitlight.attribution.likelihoods import Likelihood, create_likelihood
from fitlight.attribution.prediction_check import (
    compare_predictions,
    find_comparable_entries,
    flatten_saved_predictions,
)
from fitlight.core.errors import FitlightError
from fitlight.core.schema import SECONDS_PER_UNIT
from fitlight.data import SeriesDataModule, Table
from fitlight.data.sources.table.origins import Origin
from fitlight.data.sources.table.table_file import TableFile, Vocabulary
from fitlight.data.sources.table.timeline import floor_steps
from fitlight.data.sources.table.times import read_times
from fitlight.runs.user_model import UserModel

log = logging.getLogger("fitlight")


def validate_user_model(user_model: UserModel, model_arguments: dict[str, Any], data: SeriesDataModule) -> None:
    """Run the model on the first batch of `data`, check its outputs and any saved predictions, and log the result.

    `model_arguments` is the return value of `user_model.build_model_arguments`.
    """
    if not data.preparation and data.cohort.inputs is None:
        raise FitlightError(
            "weights do not record how their inputs were prepared: pass --data.preparation, with features, mean, "
            "scale and fill; or prepared arrays, with --data.prepared true"
        )
    likelihood = create_likelihood(model_arguments["task"], model_arguments["output"], user_model.variance)
    batch = move_to_model_device(next(data.batches(data.split or "all")), model_arguments["model"])
    executor = create_executor(
        model_arguments["model"],
        batch,
        model_arguments["reads_mask"],
        user_model.by_prefix,
        user_model.output == "logits",
    )
    status = "not checked against saved predictions"
    with inference_context(executor.model):
        likelihood.check_outputs(outputs := executor.compute_outputs(batch)[batch.valid])
        if user_model.predictions:
            status = _verify_predictions(Path(user_model.predictions).expanduser(), executor, likelihood, data, outputs)
    log.info(f"blackbox   {user_model.class_path}: {status}\npath       {executor.path}")


def _verify_predictions(
    path: Path, executor: Executor, likelihood: Likelihood, data: SeriesDataModule, sample_outputs: Tensor
) -> str:
    """Compare the model with the predictions in `path`, and return a status line with the maximum difference.

    `sample_outputs` are the model's outputs on one batch. They determine the shapes that a .npy file may have.
    """
    if not path.is_file():
        raise FitlightError(f"--own.predictions {path} does not exist")
    cohort = data.cohort
    rows, steps, saved = (
        flatten_saved_predictions(_read_array(path), cohort.lengths, sample_outputs, likelihood, str(path))
        if path.suffix.lower() == ".npy"
        else _read_prediction_table(path, data)
    )
    comparable = find_comparable_entries(rows, steps, saved, cohort.lengths, str(path))
    rows = rows[comparable]
    steps = steps[comparable]
    unique_rows = np.unique(rows)
    selected_outputs = []
    for batch_rows in np.array_split(unique_rows, int(np.ceil(len(unique_rows) / data.batch_size))):
        batch = move_to_model_device(cohort.get_batch(batch_rows, data.scaling), executor.model)
        # `rows` is sorted, so the entries of one batch are contiguous.
        entries = slice(*np.searchsorted(rows, [batch_rows[0], batch_rows[-1] + 1]))
        selected_outputs.append(
            executor.compute_outputs(batch)[np.searchsorted(batch_rows, rows[entries]), steps[entries]].cpu()
        )
    max_difference = compare_predictions(
        torch.cat(selected_outputs),
        saved[comparable],
        likelihood,
        str(path),
        lambda index: f"series {cohort.ids[rows[index]]} at step {steps[index]}",
    )
    return f"reproduces the {len(comparable):,} predictions in {path} to within {max_difference:.1g}"


def _read_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, allow_pickle=False).astype(float)
    except (ValueError, EOFError) as error:
        raise FitlightError(f"--own.predictions {path} is corrupt, or is not a numeric array") from error


def _read_prediction_table(path: Path, data: SeriesDataModule) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read a table with an id column, an optional time column, and one prediction column for each output.

    Without a time column, each entry is the prediction at its series' last step. If any column's name starts with
    `pred`, only such columns are predictions.

    Returns:
        The cohort row [entry] and the step [entry], both -1 for an unknown id, and the predictions [entry, output].
    """
    options = data.options if isinstance(data, Table) else None
    cohort = data.cohort
    id_name = getattr(options, "id", None) or "id"
    table = TableFile(Origin.from_path(path), [id_name], options.encoding if options else "utf-8")
    ids = Vocabulary()
    if not (id_chunks := list(table.read_codes(table.get_column_index(id_name), ids))):
        raise FitlightError(f"{path} has no rows")
    time_column = table.find_column(getattr(options, "time", None) or "time")
    columns = [
        column
        for column, name in enumerate(table.names)
        if name and column not in (table.get_column_index(id_name), time_column)
    ]
    columns = [column for column in columns if table.names[column].casefold().startswith("pred")] or columns
    non_numeric = Vocabulary()
    predictions = [
        np.concatenate([chunk for chunk, _ in table.read_numbers(column, non_numeric)]) for column in columns
    ]
    if not predictions or set(non_numeric.strings) - {"-"}:
        raise FitlightError(f"{path} must have a numeric column for each output: start their names with 'pred'")
    row_by_id = {series_id: row for row, series_id in enumerate(cohort.ids.tolist())}
    # The trailing -1 is selected by the code -1, which marks an empty id cell.
    rows = np.array([*(row_by_id.get(series_id, -1) for series_id in ids.strings), -1])[np.concatenate(id_chunks)]
    steps = cohort.lengths[rows] - 1
    if time_column is not None:
        times = read_times(table, time_column, *((options.time_format, options.timezone) if options else ()))
        unit = cohort.schema.time_unit
        step_size = cohort.schema.step * (SECONDS_PER_UNIT.get(unit, 1) if times.in_seconds else 1)
        times = times.adjust_for_step(step_size)
        try:
            start_texts = ["0"] * len(row_by_id) if cohort.start_times is None else cohort.start_times.tolist()
            start_times = np.array([times.parse_time(text, unit) for text in start_texts])
        except (ValueError, KeyError) as error:
            raise FitlightError(f"the times in {path} must have the same type as the data's times") from error
        offsets = np.concatenate([chunk for chunk, _ in times.read_chunks()]) - start_times[rows]
        steps = np.nan_to_num(floor_steps(offsets / step_size, times.in_seconds), nan=-1).astype(int)
    return rows, np.where(rows < 0, -1, steps), np.stack(predictions, 1)
