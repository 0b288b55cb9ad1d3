"""Detection of label leakage: one column, or the series length, that determines the label.

A model trained on such data would learn nothing else.
"""

from collections.abc import Collection, Iterator

import numpy as np
from scipy.special import comb
from scipy.stats import hypergeom, rankdata

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.ranking_metrics import compute_auroc
from fitlight.data.cohort import Cohort

MAX_SAMPLED_CELLS = 1 << 22
MAX_CHECKED_OUTPUTS = 50
MIN_SERIES_PER_CLASS = 10
"""With fewer series than this in a class, a strong predictor can score highly, so a leak must be perfect."""
MAX_DISCRETE_LEVELS = 10
MAX_TARGET_ENCODED_LEVELS = 50
LENGTH_LEAK_THRESHOLD = 0.95
DISCRETE_LEAK_THRESHOLD = 0.98
CONTINUOUS_LEAK_THRESHOLD = 0.999
"""The lowest AUROC of a leak: for a length, a static or discrete column, and a continuous one."""
MIN_MONOTONICITY = 0.9995
"""In regression, the lowest rank correlation of a column that leaks, relative to the highest that its ties allow."""
MAX_BINARY_P_VALUE = 1e-3
MAX_P_VALUE = 1e-5
"""The highest probability of a leak's score by chance: for a predictor with two levels, and for any other."""


def check_label_leakage(cohort: Cohort, rows: np.ndarray, checked: Collection[str]) -> None:
    """Raise if the length, one variable's values or its observation mask predict a label almost perfectly.

    Args:
        cohort: A cohort with labels.
        rows: The training series.
        checked: The features or variables to skip, or `length`.
    """
    assert cohort.labels is not None
    schema = cohort.schema
    checked_names = {name.casefold() for name in checked}
    step_mask, series_indices = cohort.sample_steps(rows, MAX_SAMPLED_CELLS)
    values = cohort.values[step_mask]
    _, starts, lengths = np.unique(series_indices, return_index=True, return_counts=True)
    columns_by_variable: dict[str, list[int]] = {}
    for index, name in enumerate(schema.names):
        if not {name.casefold(), name.partition("=")[0].casefold()} & checked_names:
            columns_by_variable.setdefault(name.partition("=")[0] or name, []).append(index)
    is_per_series = schema.label_per == "series"
    checks_length = is_per_series and "length" not in checked_names
    is_regression = schema.task == "regression"
    metric_name = "rank correlation" if is_regression else "AUROC"
    score_leak = _score_regression_leak if is_regression else _score_classification_leak

    for output, labels in zip(schema.outputs[:MAX_CHECKED_OUTPUTS], cohort.labels[step_mask].T, strict=False):
        if checks_length and (
            score := score_leak(lengths.astype(float), labels[starts], series_indices[starts], LENGTH_LEAK_THRESHOLD)
        ):
            raise FitlightError(
                f"the series length leaks the label {output!r} ({metric_name} {score:.3f} from it alone): end all "
                f"series before the outcome, with {format_option('duration')} or {format_option('end')}. If the "
                f"length is known at prediction time, set {format_option('checked', ['length'])}"
            )
        for name, columns in columns_by_variable.items():
            column = values[:, columns] @ np.arange(1, len(columns) + 1)  # One-hot columns become one ordinal code.
            is_static = schema.features[columns[0]].context
            for template, predictor, steps, threshold in _generate_predictors(column, starts, is_per_series, is_static):
                if score := score_leak(predictor, labels[steps], series_indices[steps], threshold):
                    raise FitlightError(
                        f"{template.format(repr(name))} leaks the label {output!r} ({metric_name} {score:.3f} from it "
                        f"alone): set {format_option('exclude', [name])}. If it is known at prediction time, set "
                        f"{format_option('checked', [name])}"
                    )


def _generate_predictors(
    column: np.ndarray, starts: np.ndarray, is_per_series: bool, is_static: bool
) -> Iterator[tuple[str, np.ndarray, np.ndarray, float]]:
    """Yield the values of a [step] `column` where it is measured, and then its observation mask.

    Yields:
        A description with `{}` for the name, the predictor, the steps of its labels, and its leak threshold.
    """
    measured = ~np.isnan(column)
    steps = np.flatnonzero(measured)
    is_discrete = is_static or len(np.unique(column[steps])) <= MAX_DISCRETE_LEVELS
    if is_per_series and is_discrete:
        last_steps = np.maximum.reduceat(np.where(measured, np.arange(len(column)), -1), starts)
        steps = last_steps[last_steps >= 0]
    threshold = DISCRETE_LEAK_THRESHOLD if is_discrete else CONTINUOUS_LEAK_THRESHOLD
    yield "the column {}", column[steps], steps, threshold
    steps = starts if is_per_series else np.arange(len(column))
    yield (
        "whether {} is recorded",
        np.logical_or.reduceat(measured, steps).astype(float),
        steps,
        DISCRETE_LEAK_THRESHOLD,
    )


def _generate_encodings(predictor: np.ndarray, labels: np.ndarray, max_levels: float) -> Iterator[np.ndarray]:
    """Yield a [row] `predictor` that is not constant and, with 3 to `max_levels` levels, each level's mean label."""
    levels, level_indices, counts = np.unique(predictor, return_inverse=True, return_counts=True)
    if len(levels) > 1:
        yield predictor
    if 2 < len(levels) <= max_levels and np.ptp(means := np.bincount(level_indices, labels) / counts):
        yield means[level_indices]


def _score_classification_leak(
    predictor: np.ndarray, labels: np.ndarray, series_indices: np.ndarray, threshold: float
) -> float | None:
    """Return the AUROC of the [row] `predictor` alone, if it reaches `threshold` and is not due to chance, or None."""
    is_labelled = ~np.isnan(labels)
    predictor, is_positive, series_indices = (
        predictor[is_labelled],
        labels[is_labelled] == 1,
        series_indices[is_labelled],
    )
    # The rows of one series are not independent, so the sample size is the number of series.
    positive_count, negative_count = (len(np.unique(series_indices[mask])) for mask in (is_positive, ~is_positive))
    if min(positive_count, negative_count) < 2:
        return None
    if min(positive_count, negative_count) < MIN_SERIES_PER_CLASS:
        threshold = 1 - 1e-9
    for encoding in _generate_encodings(predictor, is_positive, MAX_TARGET_ENCODED_LEVELS):
        auroc = compute_auroc(encoding, is_positive)
        if max(auroc, 1 - auroc) < threshold:
            continue
        # Fisher's exact test at the best cut-off, multiplied by the number of ways to choose the levels above it.
        levels, indices = np.unique(encoding if auroc > 0.5 else -encoding, return_inverse=True)
        true_rates, false_rates = (
            np.bincount(indices[mask], minlength=len(levels))[::-1].cumsum() / mask.sum()
            for mask in (is_positive, ~is_positive)
        )
        best = int(np.argmax(true_rates - false_rates))
        true_count, false_count = round(true_rates[best] * positive_count), round(false_rates[best] * negative_count)
        p_value = hypergeom.sf(
            true_count - 1, positive_count + negative_count, positive_count, true_count + false_count
        )
        level_count = len(np.unique(predictor))
        if encoding is not predictor:
            p_value *= comb(level_count, len(np.unique(predictor[indices >= len(levels) - 1 - best])))
        if p_value <= (MAX_BINARY_P_VALUE if level_count == 2 else MAX_P_VALUE):
            return max(auroc, 1 - auroc)
    return None


def _score_regression_leak(
    predictor: np.ndarray, labels: np.ndarray, series_indices: np.ndarray, threshold: float
) -> float | None:
    """Return the rank correlation of the [row] `predictor` alone, if it is a monotonic function of `labels`, or None.

    An earlier measurement of the target correlates highly with it too, but changes the order of some series. A length
    only needs to reach its `threshold`.
    """
    is_labelled = ~np.isnan(labels)
    predictor, labels = predictor[is_labelled], labels[is_labelled]
    series_count = len(np.unique(series_indices[is_labelled]))
    if series_count < MIN_SERIES_PER_CLASS or not np.ptp(labels):
        return None
    label_ranks = rankdata(labels)
    max_levels = min(MAX_TARGET_ENCODED_LEVELS, series_count / (2 * MIN_SERIES_PER_CLASS))
    for encoding in _generate_encodings(predictor, labels, max_levels):
        ranks = rankdata(encoding)
        correlation = float(np.corrcoef(ranks, label_ranks)[0, 1])
        highest = np.corrcoef(np.sort(ranks * np.sign(correlation or 1)), np.sort(label_ranks))[0, 1]
        is_monotonic = abs(correlation) >= MIN_MONOTONICITY * highest
        if abs(correlation) >= LENGTH_LEAK_THRESHOLD and (is_monotonic or threshold == LENGTH_LEAK_THRESHOLD):
            return abs(correlation)
    return None
