"""The paper's State simulator: a two-state hidden Markov model whose state selects the active feature."""

from typing import Any

import numpy as np

from fitlight.data.sources.simulated.simulator import FEATURE_COUNT, Simulation, Simulator, sample_labels

MEANS = np.array([[0.1, 1.6, 0.5], [-0.1, -0.4, -1.5]])
COVARIANCES = np.array([[[0.8, 0, 0], [0, 0.8, 0.01], [0, 0.01, 0.8]], [[0.8, 0, 0.01], [0, 0.8, 0], [0.01, 0, 0.8]]])
ACTIVE_FEATURE = np.array([1, 2])


class State(Simulator):
    """Series labelled by feature 1 in state 0 and feature 2 in state 1, with the defaults of the paper's tables."""

    name = "state"

    def __init__(
        self,
        n_series: int = 1000,
        n_steps: int = 200,
        seed: int = 0,
        enter: float = 0.05,
        stay: float = 0.95,
        fatigue: float = 0.002,
        gain: float = 2.0,
        **kwargs: Any,
    ) -> None:
        """Configure the simulation.

        Args:
            n_series: The number of series, over all splits.
            n_steps: The number of steps in each series.
            seed: The random seed of the simulation.
            enter: The probability of a transition from state 0 to state 1.
            stay: The probability of remaining in state 1, immediately after a transition.
            fatigue: The decrease of `stay` with each step since the last transition.
            gain: The label is 1 with probability sigmoid(gain × the active feature).
        """
        super().__init__(n_series, n_steps, seed, **kwargs)
        self.transition_parameters = (enter, stay, fatigue)
        self.gain = gain

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "chain": self.transition_parameters, "gain": self.gain}

    def simulate(self, rng: np.random.Generator) -> Simulation:
        series_count, step_count = self.shape
        enter_probability, stay_probability, decay = self.transition_parameters
        state: np.ndarray = np.empty(self.shape, np.int64)
        state[:, 0] = rng.random(series_count) < 0.5
        dwell_steps = np.zeros(series_count)
        for t in range(1, step_count):
            state[:, t] = rng.random(series_count) < np.where(
                state[:, t - 1], stay_probability - decay * dwell_steps, enter_probability
            )
            dwell_steps = np.where(state[:, t] == state[:, t - 1], dwell_steps + 1, 0)
        noise = np.linalg.cholesky(COVARIANCES)[state] @ rng.standard_normal((*self.shape, FEATURE_COUNT, 1))
        return sample_labels(ACTIVE_FEATURE[state], MEANS[state] + noise[..., 0], self.gain, rng)
