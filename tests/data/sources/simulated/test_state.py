"""The State simulator against its definition."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fitlight.data import State

SHAPE = (1000, 200, 3)


@pytest.fixture(scope="module")
def sample():
    cohort = State().cohort
    active = cohort.truth_active.reshape(SHAPE)
    truth = cohort.truth.reshape(SHAPE)
    return SimpleNamespace(
        x=cohort.values.reshape(SHAPE),
        labels=cohort.labels[:, 0],
        active=active,
        truth=truth,
        state=active[..., 2],
        is_transition=truth.any(-1),
    )


def test_exactly_one_of_last_two_features_is_active(sample):
    assert (sample.active.sum(-1) == 1).all()
    assert not sample.active[..., 0].any()


def test_ground_truth_marks_active_feature_at_first_step_and_transitions(sample):
    assert (sample.truth <= sample.active).all()
    assert sample.is_transition[:, 0].all()
    assert (sample.is_transition[:, 1:] == (sample.state[:, 1:] != sample.state[:, :-1])).all()


def test_emission_moments_depend_on_state(sample):
    np.testing.assert_allclose(sample.x[~sample.state].mean(0), [0.1, 1.6, 0.5], atol=0.015)
    np.testing.assert_allclose(sample.x[sample.state].mean(0), [-0.1, -0.4, -1.5], atol=0.015)
    np.testing.assert_allclose(sample.x[sample.state].var(0), 0.8, atol=0.015)


def test_probability_of_entering_state_one(sample):
    assert sample.state[:, 1:][~sample.state[:, :-1]].mean() == pytest.approx(0.05, abs=0.003)


def test_probability_of_remaining_in_state_one_decays_with_dwell_time(sample):
    steps = np.arange(SHAPE[1])
    dwell_times = steps - np.maximum.accumulate(np.where(sample.is_transition, steps, 0), 1)
    for dwell_mask in (dwell_times < 5, dwell_times > 20):
        mask = (sample.state & dwell_mask)[:, :-1]
        expected = 0.95 - dwell_times[:, :-1][mask].mean() / 500
        assert sample.state[:, 1:][mask].mean() == pytest.approx(expected, abs=0.006)


def test_label_probability_is_sigmoid_of_active_feature(sample):
    probabilities = torch.sigmoid(torch.tensor(2 * sample.x[sample.active])).numpy()
    for mask in (probabilities < 0.3, probabilities > 0.7):
        assert sample.labels[mask].mean() == pytest.approx(probabilities[mask].mean(), abs=0.005)
