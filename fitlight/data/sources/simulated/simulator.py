"""The base class of the simulators, and the label sampling that State and Switch share."""

from typing import Any, NamedTuple

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Feature, Schema
from fitlight.data.cohort import Cohort, check_cohort_size
from fitlight.data.module import SeriesDataModule

FEATURE_COUNT = 3


class Simulation(NamedTuple):
    """A simulator's output. `labels` is shaped [series, time], and the other fields [series, time, feature]."""

    values: np.ndarray
    labels: np.ndarray
    truth: np.ndarray
    truth_active: np.ndarray


class Simulator(SeriesDataModule):
    """A simulated data set with three fully observed features and a label per step."""

    has_real_ids = False

    def __init__(self, n_series: int, n_steps: int, seed: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if min(n_series, n_steps) < 1:
            raise FitlightError(f"`n_series` and `n_steps` must be at least 1, got {n_series=} and {n_steps=}")
        check_cohort_size(np.broadcast_to(n_steps, n_series), FEATURE_COUNT)
        self.shape = (n_series, n_steps)
        self.seed = seed

    def simulate(self, rng: np.random.Generator) -> Simulation:
        """Return the values, labels and ground truths of all series, using only `rng` for randomness."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        return {"shape": self.shape, "seed": self.seed}

    def read(self) -> Cohort:
        values, labels, truth, truth_active = self.simulate(np.random.default_rng(self.seed))
        return Cohort(
            Schema(tuple(Feature(f"x{index}") for index in range(FEATURE_COUNT)), outputs=("label",)),
            ids=np.arange(self.shape[0]).astype(str),
            lengths=np.full(*self.shape),
            values=values.reshape(-1, FEATURE_COUNT).astype(np.float32),
            labels=labels.reshape(-1, 1).astype(np.float32),
            truth=truth.reshape(-1, FEATURE_COUNT),
            truth_active=truth_active.reshape(-1, FEATURE_COUNT),
        )


def sample_labels(active_feature: np.ndarray, values: np.ndarray, gain: float, rng: np.random.Generator) -> Simulation:
    """Return `values` with both ground truths and labels drawn from sigmoid(`gain` × the active feature's value).

    `active_feature` holds feature indices, shaped [series, time]. `truth_active` marks that feature at every step, and
    `truth` marks it at the first step and wherever it changes.
    """
    is_active = active_feature[..., None] == np.arange(FEATURE_COUNT)
    labels = rng.random(active_feature.shape) < 1 / (
        1 + np.exp(-gain * values[is_active].reshape(active_feature.shape))
    )
    return Simulation(values, labels, is_active & (np.diff(active_feature, prepend=-1) != 0)[..., None], is_active)
