"""Behaviour that the simulators share."""

import numpy as np
import pytest

from fitlight.data import Spike, Switch

pytestmark = pytest.mark.parametrize("simulator_class", [Spike, Switch])


def test_same_seed_gives_same_values(simulator_class):
    assert (simulator_class(9, 9).cohort.values == simulator_class(9, 9).cohort.values).all()


def test_different_seed_gives_different_values(simulator_class):
    assert (simulator_class(9, 9).cohort.values != simulator_class(9, 9, seed=1).cohort.values).any()


def test_single_step_series_is_finite(simulator_class):
    assert np.isfinite(simulator_class(1, 1).cohort.values).all()
