"""The ranking of a cohort's features and audit items, and the importance totals that it is based on.

The text, the figures and the page all select and order their rows here. Ties keep their original order.
"""

from typing import NamedTuple

import numpy as np

from fitlight.results.data import ResultData

MAX_DOMINANT_COUNT = 3
"""The maximum number of series or measurements that are reported as dominating a total."""


class CohortTotals(NamedTuple):
    """Sums and maxima over all series."""

    importance: np.ndarray
    """[time, feature]: the sum of the scores, or of their absolute values if they are signed."""
    measurement_counts: np.ndarray
    """[time, feature]."""
    top_scores: np.ndarray
    """[MAX_DOMINANT_COUNT, feature]: the highest single scores, descending."""


def rank_items(group_means: list[np.ndarray], max_count: int | None = None) -> list[int]:
    """Return up to `max_count` item indices, by the highest of their [group, item] `group_means`, descending."""
    return np.argsort(-np.max(group_means, 0), kind="stable")[:max_count].tolist()


def rank_features(result: ResultData, importance: np.ndarray, max_count: int | None = None) -> list[int]:
    """Return up to `max_count` feature indices, by [feature] `importance`, descending. Context features are omitted."""
    return [index for index in rank_items([importance]) if index not in result.schema.context][:max_count]


def compute_cohort_totals(result: ResultData, output: int | None = None) -> CohortTotals:
    """Sum the importance over all series: that of one `output`, or by default that of the combined scores."""
    importance, measurement_counts = np.zeros((2, *result["scores"].shape[1:]))
    top_scores = np.zeros((MAX_DOMINANT_COUNT, importance.shape[1]))
    array_name = "scores" if output is None else result.output_scores_name or "scores"
    for block, values in result.iterate_blocks(array_name, "values"):
        block = np.nan_to_num(block if output is None else block[..., output])
        block = np.abs(block) if result.signed else block
        importance[: block.shape[1]] += block.sum(0, dtype=np.float64)
        measurement_counts[: block.shape[1]] += (~np.isnan(values)).sum(0)
        candidates = np.concatenate([top_scores, block.reshape(-1, block.shape[2])])
        top_scores = np.partition(candidates, -MAX_DOMINANT_COUNT, 0)[-MAX_DOMINANT_COUNT:]
    return CohortTotals(importance, measurement_counts, np.sort(top_scores, 0)[::-1])


def compute_series_totals(result: ResultData, output: int) -> np.ndarray:
    """Return the importance for `output` summed over time, shaped [series, feature]."""
    name = result.output_scores_name
    blocks = (block[..., output] if name else block for (block,) in result.iterate_blocks(name or "scores"))
    return np.concatenate([np.nansum(np.abs(block) if result.signed else block, 1) for block in blocks])


def find_dominant_values(top_values: np.ndarray, total: float, value_count: float) -> tuple[int, float] | None:
    """Return the minimum number of values that dominate a sum, and their fraction of it, or None if none do.

    Values dominate if they make up at least a third of the sum, and at least five times their uniform fraction.

    Args:
        top_values: The largest values, descending. At most `MAX_DOMINANT_COUNT` are used.
        total: The sum of all values.
        value_count: The number of all values.
    """
    for count, fraction in enumerate(np.cumsum(top_values[:MAX_DOMINANT_COUNT]) / (total or np.inf), 1):
        if fraction >= max(1 / 3, 5 * count / value_count):
            return count, min(float(fraction), 1.0)
    return None
