"""The Spike simulator and its delayed variant."""

import numpy as np
import pytest

from fitlight import FitlightError
from fitlight.data import Spike
from tests.support.source_arrays import read_simulation

STEPS = np.arange(80)


@pytest.fixture(scope="module", params=[0, 2])
def delay(request):
    return request.param


@pytest.fixture(scope="module")
def simulation(delay):
    return read_simulation(Spike(delay=delay))


@pytest.fixture(scope="module")
def background():
    return read_simulation(Spike(size=0)).values


@pytest.fixture(scope="module")
def is_spike(simulation, background):
    return simulation.values - background > 1


@pytest.fixture(scope="module")
def first_spike_step(is_spike):
    """Return the step of feature 0's first spike, or 1000 without one, shaped [series, 1]."""
    return np.where(is_spike[..., 0].any(1), is_spike[..., 0].argmax(1), 1000)[:, None]


def test_default_shape(simulation):
    assert simulation.values.shape == (3000, 80, 3)


def test_spike_counts_match_chance_and_rate(is_spike):
    assert is_spike.any(1).mean() == pytest.approx(0.3 * (1 - np.exp(-3)), abs=0.015)
    assert is_spike.sum(1).mean() == pytest.approx(0.9, abs=0.05)


def test_truth_marks_only_first_spike_of_feature_0(simulation, first_spike_step):
    assert not simulation.truth[..., 1:].any()
    assert (simulation.truth[..., 0] == (first_spike_step == STEPS)).all()


def test_active_truth_starts_at_first_spike(simulation, first_spike_step):
    assert (simulation.truth_active[..., 0] == (first_spike_step <= STEPS)).all()


def test_label_is_positive_from_delay_after_first_spike(simulation, first_spike_step, delay):
    assert (simulation.labels == (first_spike_step + delay <= STEPS)).all()


def test_detrended_background_has_stationary_mean():
    values = read_simulation(Spike(size=0, smooth=False)).values
    detrended = values[:, 20:] - STEPS[20:, None] * [0.003, 0.065, 0]
    noise_mean = 1.5 * 0.25**2
    expected = [(noise_mean + 0.5) / 0.5, (noise_mean + 0.5) / 0.5, (noise_mean + 0.1) / 0.7]
    assert detrended.mean((0, 1)) == pytest.approx(expected, abs=0.005)


def test_divergent_recursion_from_paper_raises():
    with pytest.raises(FitlightError, match="exceeds 1e30"):
        Spike(feedback=0.5, noise="normal").read()
