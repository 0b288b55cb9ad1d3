"""AUROC and average precision, for training metrics, evaluation, leakage checks and warnings."""

import numpy as np
from scipy.sparse import csr_array

MAX_BLOCK_ELEMENTS = 1 << 22


def compute_ranking_metrics(
    scores: np.ndarray, labels: np.ndarray, patients: np.ndarray | None = None, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the AUROC and the average precision for each weighting of the patients, shaped [2, weighting].

    Equal scores form one threshold. Only the scores of positives are thresholds, so negatives are counted in the bins
    between them. The AUROC of labels with one class is NaN.

    Args:
        scores: [row].
        labels: [row], boolean.
        patients: [row]: each row's column of `weights`.
        weights: [weighting, patient]. By default there is one weighting, in which each row has weight 1.
    """
    if patients is None or weights is None:
        patients = np.zeros(len(scores), int)
        weights = np.ones((1, 1))
    thresholds = np.unique(-scores[labels])
    count_above = np.searchsorted(thresholds, -scores, "left")
    count_at_least = np.searchsorted(thresholds, -scores, "right")

    def count_by_bin(rows: np.ndarray, bins: np.ndarray, bin_count: int) -> csr_array:
        return csr_array((np.ones(rows.sum()), (bins[rows], patients[rows])), shape=(bin_count, weights.shape[1]))

    positive_counts = count_by_bin(labels, count_above, len(thresholds))
    negative_counts = count_by_bin(~labels, count_above + count_at_least, 2 * len(thresholds) + 1)
    block_size = max(1, MAX_BLOCK_ELEMENTS // negative_counts.shape[0])
    metrics = []
    for start in range(0, len(weights), block_size):
        positives = positive_counts @ weights[start : start + block_size].T
        negatives = negative_counts @ weights[start : start + block_size].T
        true_positives = positives.cumsum(0)
        false_positives = negatives.cumsum(0)[1::2]
        misordered_pairs = (positives * (false_positives - negatives[1::2] / 2)).sum(0)
        precision = true_positives / (true_positives + false_positives).clip(min=1)
        with np.errstate(invalid="ignore"):
            auroc = 1 - misordered_pairs / (positives.sum(0) * negatives.sum(0))
            metrics.append(np.stack([auroc, (positives * precision).sum(0) / positives.sum(0)]))
    return np.concatenate(metrics, 1)


def compute_auroc(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the AUROC of [row] `scores` for boolean [row] `labels`."""
    return float(compute_ranking_metrics(scores, labels)[0, 0])
