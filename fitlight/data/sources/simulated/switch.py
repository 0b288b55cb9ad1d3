"""The paper's Switch-Feature simulator: three states, one active feature each, and Gaussian process noise."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.core.series import Series
from fitlight.data.sources.simulated.simulator import FEATURE_COUNT, Simulation, Simulator, sample_labels

TRANSITION_MATRIX = np.array([[0.95, 0.02, 0.03], [0.02, 0.95, 0.03], [0.03, 0.02, 0.95]])
MEANS = np.array([[0.8, -0.5, -0.2], [0, -1.0, 0], [-0.2, -0.2, 0.8]])
NOISE_VARIANCE = 0.1


class Switch(Simulator):
    """Series labelled by feature d in state d. The defaults are those of the paper's tables."""

    name = "switch"

    def __init__(
        self,
        n_series: int = 1000,
        n_steps: int = 100,
        seed: int = 0,
        length_scale: float = 0.2,
        gain: float = 3.0,
        **kwargs: Any,
    ) -> None:
        """Configure the simulation.

        Args:
            n_series: The number of series, over all splits.
            n_steps: The number of steps in each series.
            seed: The random seed of the simulation.
            length_scale: The length scale of the noise's RBF kernel, in steps. That of exp(−0.2 d²) is 1.58.
            gain: The label is 1 with probability sigmoid(gain × the active feature).
        """
        super().__init__(n_series, n_steps, seed, **kwargs)
        if length_scale <= 0:
            raise FitlightError(f"`length_scale` must be positive, got {length_scale}")
        self.length_scale = length_scale
        self.gain = gain

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "length_scale": self.length_scale, "gain": self.gain}

    def simulate(self, rng: np.random.Generator) -> Simulation:
        series_count, step_count = self.shape
        state: np.ndarray = np.empty(self.shape, np.int64)
        state[:, 0] = rng.integers(FEATURE_COUNT, size=series_count)
        thresholds = TRANSITION_MATRIX.cumsum(1)[:, :-1]
        for t in range(1, step_count):
            state[:, t] = (rng.random((series_count, 1)) >= thresholds[state[:, t - 1]]).sum(1)
        # Each run of one state gets an independent Gaussian process. Runs are indexed in the flattened array.
        run_starts = np.flatnonzero(np.diff(state, prepend=-1))
        run_lengths = np.diff(run_starts, append=state.size)
        noise = rng.standard_normal((state.size, FEATURE_COUNT))
        lags = np.arange(run_lengths.max())
        kernel = np.exp(-0.5 * ((lags[:, None] - lags) / self.length_scale) ** 2)
        cholesky = np.linalg.cholesky(NOISE_VARIANCE * kernel + 1e-9 * np.eye(len(lags)))
        for length in np.unique(run_lengths):
            indices = run_starts[run_lengths == length, None] + lags[:length]
            noise[indices] = cholesky[:length, :length] @ noise[indices]
        return sample_labels(state, MEANS[state] + noise.reshape(*self.shape, FEATURE_COUNT), self.gain, rng)

    def get_ground_truths(self, batch: Series) -> dict[str, Tensor]:
        """Return the ground truths, with that of the authors' simulator as `authors`.

        It also marks the last feature at every change of state after the first step.
        """
        ground_truths = super().get_ground_truths(batch)
        authors_mask = ground_truths["changes"].clone()
        authors_mask[:, 1:, -1] = torch.any(authors_mask[:, 1:], -1)
        return {**ground_truths, "authors": authors_mask}
