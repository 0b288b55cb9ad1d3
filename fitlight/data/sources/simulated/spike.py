"""The paper's Spike simulator, and WinIT's delayed variant of it."""

from typing import Any, Literal

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.data.sources.simulated.simulator import FEATURE_COUNT, Simulation, Simulator

# The per-feature coefficients of the background signal.
LAG_WEIGHT = np.array([0.5, 0.5, 0.3])
NOISE_WEIGHT = 1.5
OFFSET = np.array([0.5, 0.5, 0.1])
TREND_PER_STEP = np.array([0.003, 0.065, 0])


class Spike(Simulator):
    """Series whose label is 1 from the first spike of feature 0. The defaults are those of the paper's tables."""

    def __init__(
        self,
        n_series: int = 3000,
        n_steps: int = 80,
        seed: int = 0,
        delay: int = 0,
        chance: float = 0.3,
        rate: float = 3.0,
        size: float = 1.5,
        feedback: float = 0.0,
        noise: Literal["uniform", "normal"] = "uniform",
        smooth: bool = True,
        compress_tails: bool = False,
        **kwargs: Any,
    ) -> None:
        """Configure the simulation.

        Args:
            n_series: The number of series, over all splits.
            n_steps: The number of steps in each series.
            seed: The random seed of the simulation.
            delay: The number of steps between the spike and the first positive label. The ground truth marks the spike.
            chance: The probability that a feature of a series has spikes.
            rate: The mean of the Poisson distribution of their count.
            size: The amplitude of a spike.
            feedback: The weight of x(t) (x(t) + x(t − 1)) in the recursion.
            noise: The noise that drives the recursion: uniform on (0, 0.5), or normal with variance 0.03.
            smooth: Whether each series is divided by its range and low-pass filtered before the spikes are added.
            compress_tails: Whether long-tailed features get a logarithm-like transform, which flattens spikes.
        """
        super().__init__(n_series, n_steps, seed, compress_tails=compress_tails, **kwargs)
        if min(delay, rate) < 0 or not 0 <= chance <= 1:
            raise FitlightError(
                f"`delay` and `rate` must be at least 0 and `chance` in [0, 1], got {delay=}, {rate=} and {chance=}"
            )
        self.name = "spike_delayed" if delay else "spike"
        self.delay = delay
        self.spike_parameters = (chance, rate, size)
        self.background_parameters = (feedback, noise, smooth)

    def settings(self) -> dict[str, Any]:
        return {
            **super().settings(),
            "delay": self.delay,
            "spikes": self.spike_parameters,
            "base": self.background_parameters,
        }

    def simulate(self, rng: np.random.Generator) -> Simulation:
        series_count, step_count = self.shape
        probability, rate, amplitude = self.spike_parameters
        count_shape = (series_count, 1, FEATURE_COUNT)
        spike_counts = rng.poisson(rate, count_shape) * (rng.random(count_shape) < probability)
        is_spike = rng.random((series_count, step_count, FEATURE_COUNT)).argsort(1) < spike_counts
        # Only the spikes of feature 0 affect the label.
        cumulative_spikes = is_spike.cumsum(1) * (np.arange(FEATURE_COUNT) == 0)
        labels = np.pad(cumulative_spikes[..., 0] > 0, [(0, 0), (min(self.delay, step_count), 0)])[:, :step_count]
        return Simulation(
            values=self._simulate_background(rng) + amplitude * is_spike,
            labels=labels,
            truth=is_spike & (cumulative_spikes == 1),
            truth_active=cumulative_spikes > 0,
        )

    def _simulate_background(self, rng: np.random.Generator) -> np.ndarray:
        """Return a second-order NARMA process plus a linear trend, shaped [series, time, feature]."""
        from scipy.signal import butter, lfilter  # Deferred, because the import takes half a second.

        series_count, step_count = self.shape
        feedback, distribution, smooth = self.background_parameters
        noise_shape = (step_count + 1, series_count, FEATURE_COUNT)
        noise = rng.uniform(0, 0.5, noise_shape) if distribution == "uniform" else rng.normal(0, 0.03**0.5, noise_shape)
        x = np.zeros((step_count + 2, series_count, FEATURE_COUNT))
        for t in range(step_count):
            x[t + 2] = (
                (LAG_WEIGHT + feedback * (x[t + 1] + x[t])) * x[t + 1] + NOISE_WEIGHT * noise[t] * noise[t + 1] + OFFSET
            )
            if np.abs(x[t + 2]).max() > 1e30:
                raise FitlightError(f"the recursion diverges with {feedback=}: it exceeds 1e30 at step {t}")
        values = (x[2:] + TREND_PER_STEP * np.arange(step_count)[:, None, None]).transpose(1, 0, 2)
        if not smooth or step_count == 1:
            return values
        return lfilter(*butter(6, 6.8, fs=30), values / np.ptp(values, axis=1, keepdims=True), axis=1)
