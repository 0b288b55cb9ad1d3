"""Segmenting a series into episodes: the main rises and falls of its prediction."""

from itertools import pairwise

import numpy as np

MAX_EPISODES = 5
EPISODE_CHANGE_FRACTION = 0.9
"""An episode is the shortest interval that contains this fraction of the change between two turning points."""
STEEP_CHANGE_FRACTION = 0.75
"""This fraction is enough if its interval is at most a third as long, so a jump is reported without a later drift."""
MAX_PLATEAU_SLOPE_RATIO = 0.4
"""The slope of a plateau, relative to the mean slope of the episode that it splits."""
MIN_PLATEAU_STEPS = 4
"""The length of a plateau, which must also be at least a quarter of the episode that it splits."""


def find_episodes(prediction: np.ndarray, min_change: float) -> list[tuple[int, int]]:
    """Return the first and last step of the largest changes of a [time] `prediction`, in order of time.

    A change between two turning points counts if it is at least `min_change`.

    Example:
        >>> find_episodes(np.array([0.1, 0.1, 0.11, 0.5, 0.45, 0.8, 0.8, 0.3]), min_change=0.2)
        [(2, 5), (6, 7)]
    """
    episodes = []
    for start, end in pairwise(_find_turning_points(prediction.tolist(), min_change)):
        episodes += _split_at_plateaus(prediction, *_trim_interval(prediction, start, end, min_change), min_change)
    episodes.sort(key=lambda episode: -_compute_absolute_change(prediction, *episode))
    return sorted(episodes[:MAX_EPISODES])


def _compute_absolute_change(prediction: np.ndarray, start: int, end: int) -> float:
    return abs(prediction[end] - prediction[start])


def _find_turning_points(values: list[float], min_change: float) -> list[int]:
    """Return the steps of alternating maxima and minima, each at least `min_change` from the previous one."""
    points: list[int] = []
    min_step = max_step = direction = 0
    for step, value in enumerate(values):
        min_step = step if value < values[min_step] else min_step
        max_step = step if value > values[max_step] else max_step
        if direction <= 0 and value - values[min_step] >= min_change:
            points.append(min_step)
            direction = 1
            max_step = step
        elif direction >= 0 and values[max_step] - value >= min_change:
            points.append(max_step)
            direction = -1
            min_step = step
    return [*points, max_step if direction > 0 else min_step] if points else []


def _trim_interval(prediction: np.ndarray, start: int, end: int, min_change: float) -> tuple[int, int]:
    """Return the interval without its flat ends, or only its steep part if that omits less than `min_change`."""
    trimmed = _find_shortest_interval(prediction, start, end, EPISODE_CHANGE_FRACTION)
    steep = _find_shortest_interval(prediction, start, end, STEEP_CHANGE_FRACTION)
    omitted_change = _compute_absolute_change(prediction, start, end) - _compute_absolute_change(prediction, *steep)
    return steep if 3 * (steep[1] - steep[0]) <= trimmed[1] - trimmed[0] and omitted_change < min_change else trimmed


def _find_shortest_interval(prediction: np.ndarray, start: int, end: int, fraction: float) -> tuple[int, int]:
    """Return the shortest interval with `fraction` of the change from `start` to `end`.

    Of equally long intervals, it is the one with the largest change.
    """
    progress = (prediction[start : end + 1] - prediction[start]) / (prediction[end] - prediction[start])
    starts = np.flatnonzero(progress <= 1 - fraction)
    ends = np.searchsorted(np.maximum.accumulate(progress), np.minimum(progress[starts] + fraction, 1))
    best = np.argmin(np.where(ends > starts, ends - starts - (progress[ends] - progress[starts]) / 2, np.inf))
    return start + int(starts[best]), start + int(ends[best])


def _split_at_plateaus(prediction: np.ndarray, start: int, end: int, min_change: float) -> list[tuple[int, int]]:
    """Return the interval split recursively at each plateau that leaves at least `min_change` on both sides."""
    min_progress = min_change / _compute_absolute_change(prediction, start, end)
    progress = (prediction[start : end + 1] - prediction[start]) / (prediction[end] - prediction[start])
    # The deficit grows wherever the slope is that of a plateau, so the best plateau is where it grows the most.
    deficit = MAX_PLATEAU_SLOPE_RATIO * np.linspace(0, 1, len(progress)) - progress
    start_deficit = np.where(progress >= min_progress, deficit, np.inf)
    growth = np.where(progress <= 1 - min_progress, deficit, -np.inf) - np.minimum.accumulate(start_deficit)
    plateau_end = int(growth.argmax())
    plateau_start = int(start_deficit[: plateau_end + 1].argmin())
    if growth[plateau_end] <= 0 or plateau_end - plateau_start < max(MIN_PLATEAU_STEPS, (end - start) / 4):
        return [(start, end)]
    sides = (start, start + plateau_start), (start + plateau_end, end)
    return [episode for side in sides for episode in _split_at_plateaus(prediction, *side, min_change)]
