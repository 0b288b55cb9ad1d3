"""The Switch-Feature simulator."""

import numpy as np
import pytest

from fitlight.data import Switch
from tests.support.source_arrays import read_simulation


@pytest.fixture(scope="module")
def simulation():
    return read_simulation(Switch())


@pytest.fixture(scope="module")
def state(simulation):
    return simulation.truth_active.argmax(-1)


def test_exactly_one_feature_is_active(simulation):
    assert (simulation.truth_active.sum(-1) == 1).all()


def test_truth_marks_state_changes(simulation, state):
    assert (simulation.truth.any(-1) == (np.diff(state, prepend=-1) != 0)).all()


def test_transition_frequencies_match_matrix(state):
    counts = np.histogram2d(state[:, :-1].ravel(), state[:, 1:].ravel(), 3)[0]
    expected = np.array([[0.95, 0.02, 0.03], [0.02, 0.95, 0.03], [0.03, 0.02, 0.95]])
    assert counts / counts.sum(1, keepdims=True) == pytest.approx(expected, abs=0.004)


def test_values_have_state_mean_and_variance(simulation, state):
    assert simulation.values[state == 0].mean(0) == pytest.approx([0.8, -0.5, -0.2], abs=0.01)
    assert simulation.values[state == 1].var(0) == pytest.approx([0.1] * 3, abs=0.005)


def test_label_rate_matches_sigmoid_of_active_feature(simulation):
    probabilities = 1 / (1 + np.exp(-3 * simulation.values[simulation.truth_active]))
    assert simulation.labels.mean() == pytest.approx(probabilities.mean(), abs=0.005)


@pytest.mark.parametrize(("length_scale", "expected_correlation"), [(0.2, 0), (1.58, np.exp(-0.2))])
def test_noise_is_correlated_only_within_a_state_run(length_scale, expected_correlation):
    simulation = read_simulation(Switch(length_scale=length_scale))
    is_change = simulation.truth.any(-1)[:, 1:]
    noise = simulation.values[..., 0] - np.array([0.8, 0, -0.2])[simulation.truth_active.argmax(-1)]
    lag_products = noise[:, 1:] * noise[:, :-1] / 0.1
    assert lag_products[~is_change].mean() == pytest.approx(expected_correlation, abs=0.03)
    assert abs(lag_products[is_change].mean()) < 0.05


def test_authors_ground_truth_adds_last_feature_after_first_step():
    data = Switch(20, 50)
    ground_truths = data.get_ground_truths(next(data.batches("all")))
    added = ground_truths["authors"] & ~ground_truths["changes"]
    assert not added[:, 0].any()
    assert not added[..., :2].any()
    assert (ground_truths["authors"][:, 1:, 2] == ground_truths["changes"][:, 1:].any(-1)).all()
