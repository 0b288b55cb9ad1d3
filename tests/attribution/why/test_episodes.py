"""Segmenting a prediction into episodes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fitlight.attribution.why.episodes import find_episodes

PREDICTIONS = st.lists(st.floats(0, 1), min_size=1, max_size=60).map(np.array)
MIN_CHANGES = st.floats(0.05, 0.5)


@given(PREDICTIONS, MIN_CHANGES)
def test_episodes_are_ordered_and_disjoint(prediction, min_change):
    steps = [step for episode in find_episodes(prediction, min_change) for step in episode]
    assert steps == sorted(steps)


@given(PREDICTIONS, MIN_CHANGES)
def test_episodes_cover_only_changes_that_reach_min_change(prediction, min_change):
    episodes = find_episodes(prediction, min_change)
    assert bool(episodes) == (np.ptp(prediction) >= min_change)
    assert all(abs(prediction[end] - prediction[start]) >= 0.74 * min_change for start, end in episodes)


def test_episodes_exclude_plateaus_and_ignore_small_reversals():
    prediction = np.interp(
        np.arange(40), [0, 8, 12, 24, 27, 28, 30, 35, 39], [0.1, 0.1, 0.4, 0.42, 0.7, 0.65, 0.9, 0.9, 0.3]
    )
    assert find_episodes(prediction, 0.2) == [(9, 12), (24, 30), (35, 39)]


def test_episode_excludes_drift_after_a_jump():
    assert find_episodes(np.interp(np.arange(40), [0, 5, 7, 39], [0.1, 0.1, 0.75, 0.9]), 0.2) == [(5, 7)]
