"""Detection of sentinels: numbers such as -999 that a table uses for not measured."""

import numpy as np

_NINES = [9, 99, 99.9, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99_999, 999_999, 9_999_999, 99_999_999]
SENTINELS = np.array([*(sign * number for number in reversed(_NINES) for sign in (-1, 1)), -1])
"""The conventional codes, by descending magnitude."""
MIN_SENTINEL_RATIO = 3
MIN_READING_COUNT = 30
"""The number of readings that shows which values are unusual for a variable."""


def find_sentinel(numbers: np.ndarray) -> float | None:
    """Return one of `SENTINELS` that is isolated from the rest of a variable's [reading] `numbers`, or None."""
    numbers = numbers.astype(np.float32)  # 999.9 must match in both precisions.
    candidates = SENTINELS.astype(np.float32)
    for index in np.flatnonzero(np.isin(candidates, numbers[np.isin(numbers, candidates)])):
        others = numbers[~np.isin(numbers, candidates[: index + 1])]
        if len(others) and _is_isolated(float(candidates[index]), int((numbers == candidates[index]).sum()), others):
            return float(SENTINELS[index])
    return None


def _is_isolated(code: float, count: int, others: np.ndarray) -> bool:
    """Return whether `code`, which occurs `count` times, is implausible as a value of the [reading] `others`."""
    ratios = others / code
    if (code <= -99 or code >= 999) and ratios.max() < 1 / MIN_SENTINEL_RATIO:
        return True
    # Short codes are also ordinary values, so they must be far away in terms of the variable's own spread.
    gap = np.abs(others - code).min()
    if code < -1 and others.min() > 0 and gap > MIN_SENTINEL_RATIO * np.ptp(others) > 0:
        return True
    if len(others) < MIN_READING_COUNT:
        return False
    distinct = np.unique(others)
    if code < 0:
        # It is the only negative value, and does not continue a scale, as -1 continues 0, 1, 2.
        return bool(distinct[0] >= 0 and len(distinct) > 1 and gap > 2 * np.median(np.diff(distinct[:20])) and (
            len(distinct) >= 10 or gap > np.ptp(distinct)
        ))  # fmt: skip
    # It is in the upper tail, and more frequent than all values of its order of magnitude together.
    neighbour_count = ((ratios > 0.5) & (ratios < 2)).sum()
    is_frequent = count >= 5 and count > neighbour_count and (ratios > 0.5).mean() < 0.02
    return bool(is_frequent and (code >= 999 or ratios.max() < 0.5))
