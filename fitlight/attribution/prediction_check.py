"""The check that a model, as fitlight runs it, reproduces the predictions that the user saved."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fitlight.attribution.likelihoods import Likelihood
from fitlight.core.errors import FitlightError

MAX_PREDICTION_ERROR = 1e-3
"""The tolerance. It is absolute for saved values within ±1, and relative for larger ones."""


def flatten_saved_predictions(
    saved: np.ndarray, lengths: np.ndarray, outputs: Tensor, likelihood: Likelihood, source: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flatten an array of predictions to one entry per series and step.

    Args:
        saved: Predictions shaped [series[, output]] for the last steps, or [series, time[, output]].
        lengths: The number of steps of each series.
        outputs: Any outputs of the model, shaped [row, output]. Their width distinguishes the two layouts.
        likelihood: The likelihood of `outputs`.
        source: The name of `saved` in error messages.

    Returns:
        The row and the step of each entry, and the values, shaped [entry, output].
    """
    if saved.shape[:1] != lengths.shape:
        raise FitlightError(f"{source} has shape {list(saved.shape)}, but the data has {len(lengths)} series")
    output_counts = outputs.shape[1], likelihood.compute_mean(likelihood.to_distribution(outputs)).shape[1]
    if saved[0].size in output_counts or saved.ndim == 1 or saved.shape[1] < lengths.max():
        return np.arange(len(lengths)), lengths - 1, saved.reshape(len(lengths), -1)
    rows, steps = np.indices(saved.shape[:2]).reshape(2, -1)
    return rows, steps, saved.reshape(len(rows), -1)


def find_comparable_entries(
    rows: np.ndarray, steps: np.ndarray, saved: np.ndarray, lengths: np.ndarray, source: str
) -> np.ndarray:
    """Return the indices of the entries of `saved` that have no NaN and lie within their series, sorted by row."""
    is_comparable = (steps >= 0) & (steps < lengths[rows]) & ~np.isnan(saved).any(1)
    if not is_comparable.any():
        raise FitlightError(f"no prediction in {source} belongs to a series and step of the data")
    return np.flatnonzero(is_comparable)[np.argsort(rows[is_comparable], kind="stable")]


def compare_predictions(
    outputs: Tensor, saved: np.ndarray, likelihood: Likelihood, source: str, describe_entry: Callable[[int], str]
) -> float:
    """Return the largest error of the model's predictions, or raise if it exceeds `MAX_PREDICTION_ERROR`.

    Args:
        outputs: The model's outputs, shaped [entry, output].
        saved: The expected outputs or probabilities. They are taken as whichever has the lower mean error.
        likelihood: The likelihood of `outputs`.
        source: The name of `saved` in error messages.
        describe_entry: Returns the series and step of an entry's index, for error messages.
    """
    outputs = outputs.double().cpu()
    likelihood.check_outputs(outputs)
    distribution = likelihood.to_distribution(outputs)
    forms = [likelihood.compute_mean(distribution), outputs]
    if likelihood.task == "binary":  # Both classes' probabilities, and the log odds.
        forms += [torch.cat([1 - forms[0], forms[0]], 1), likelihood.apply_link(distribution)]
    candidates = [form.numpy() for form in forms if form.shape == saved.shape]
    if not candidates:
        raise FitlightError(
            f"{source} has {saved.shape[1]} prediction columns, but the model has {outputs.shape[1]} outputs"
        )
    errors = [np.abs(candidate - saved) / np.maximum(np.abs(saved), 1) for candidate in candidates]
    best = int(np.argmin([error.mean() for error in errors]))
    if errors[best].max() > MAX_PREDICTION_ERROR:
        entry, output = np.unravel_index(errors[best].argmax(), saved.shape)
        raise FitlightError(
            f"the model does not reproduce {(errors[best] > MAX_PREDICTION_ERROR).any(1).sum():,} of the "
            f"{len(saved):,} predictions in {source}: for {describe_entry(int(entry))} it gives "
            f"{candidates[best][entry, output]:.4g}, not {saved[entry, output]:.4g}. "
            "Check the feature order, scaling, fill rule and step"
        )
    return float(errors[best].max())
