"""The test of whether a model predicts the labels of the explained series better than chance."""

from collections.abc import Iterator

import numpy as np

from fitlight.core.ranking_metrics import compute_auroc
from fitlight.results.data import ResultData

MIN_SERIES_PER_CLASS = 5
"""An output with fewer series in a class is not tested. A regression output needs twice this many in total."""
MAX_TESTED_STEPS = 1 << 20
"""No further block of series is read once this many labelled steps are exceeded."""
CHANCE_WARNING = "The model cannot be told from chance"


def iterate_labelled_steps(result: ResultData) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield, per block of series, the [step, output] predictions and labels, and the [step] series indices.

    With labels per series, only the last step of each series is included.
    """
    series_offset = 0
    for prediction, label, length in result.iterate_blocks("prediction", "label", "length"):
        steps = np.arange(label.shape[1])
        mask = steps == length[:, None] - 1 if result.schema.label_per == "series" else steps < length[:, None]
        yield prediction[mask], label[mask], series_offset + mask.nonzero()[0]
        series_offset += len(length)


def add_chance_warning(result: ResultData) -> list[str]:
    """Return the warnings of `result`, with one appended if its model is not significantly better than chance."""
    if "label" not in result or any(warning.startswith(CHANCE_WARNING) for warning in result.warnings):
        return result.warnings
    blocks = []
    for block in iterate_labelled_steps(result):
        blocks.append(block)
        if sum(len(series) for _, _, series in blocks) > MAX_TESTED_STEPS:
            break
    predictions, labels, series = map(np.concatenate, zip(*blocks, strict=True))
    outputs = [
        (prediction[is_labelled], label[is_labelled], series[is_labelled])
        for prediction, label, is_labelled in zip(predictions.T, labels.T, ~np.isnan(labels.T), strict=True)
    ]
    evidence = _check_regression(outputs) if result.schema.task == "regression" else _check_classification(outputs)
    warning = f"{CHANCE_WARNING} on these series: {evidence}. Its reasons may be noise."
    return [*result.warnings, warning] if evidence else result.warnings


def _check_regression(outputs: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> str | None:
    """Describe the relative RMSE if it is no lower than that of the labels' mean, or else return None.

    Args:
        outputs: For each output, its [step] predictions, labels and series indices.
    """
    error_ratios = [
        np.mean((prediction - label) ** 2) / label.var()
        for prediction, label, series in outputs
        if len(set(series)) >= 2 * MIN_SERIES_PER_CLASS and label.var()
    ]
    if not error_ratios or np.mean(error_ratios) < 1:
        return None
    return f"its error is {np.sqrt(np.mean(error_ratios), dtype=float):.2f} times that of the labels' mean"


def _check_classification(outputs: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> str | None:
    """Describe the mean AUROC if its 95% interval extends to 0.5 or below, or else return None.

    The standard error is Hanley and McNeil's (Radiology 143:29, 1982), with each series counted as one case.

    Args:
        outputs: For each output, its [step] predictions, labels and series indices.
    """
    estimates = []
    for prediction, label, series in outputs:
        case_count, control_count = (len(np.unique(series[label == value])) for value in (1, 0))
        if min(case_count, control_count) >= MIN_SERIES_PER_CLASS:
            auroc = compute_auroc(prediction, label == 1)
            case_term = (case_count - 1) * (auroc / (2 - auroc) - auroc**2)
            control_term = (control_count - 1) * (2 * auroc**2 / (1 + auroc) - auroc**2)
            variance = max(auroc * (1 - auroc) + case_term + control_term, 0) / (case_count * control_count)
            estimates.append((auroc, 1.96 * np.sqrt(variance)))
    if not estimates:
        return None
    auroc, margin = np.mean(estimates, 0)
    evidence = f"AUROC {auroc:.2f} (95%: {max(auroc - margin, 0):.2f} to {min(auroc + margin, 1):.2f})"
    return evidence if auroc - margin <= 0.5 else None
