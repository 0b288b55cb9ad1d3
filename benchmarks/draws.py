"""The sampling error of FIT's draws, relative to that of ten independent draws."""

import torch
from common import patch_function

from fitlight.attribution.backends.eager import backend
from fitlight.attribution.backends.eager.conditioning import ConditionalMixture, draw_points
from fitlight.attribution.draws import Draws

SEEDS = range(5)


def draw_independent_points(conditional: ConditionalMixture, steps, draws: Draws):
    """Return plain Monte Carlo samples shaped [entry, draw, feature], each with a random component and noise."""
    noise = torch.randn(len(steps), draws.count, conditional.gaussians.mean.shape[2])
    return conditional.transform_noise(noise, torch.multinomial(conditional.weights, draws.count, replacement=True))


def compute_error_ratios(explainer, x, measured, draw_counts, reference_draws=10_000):
    """Print and return the scores' RMSE over that of ten independent draws, for each of `draw_counts`."""

    def compute_rmse(n_samples, **settings):
        scores = [explainer.attribute(x, measured=measured, n_samples=n_samples, seed=s, **settings) for s in SEEDS]
        return float((torch.stack(scores) - reference).square().nanmean().sqrt())

    with patch_function(backend, draw_points, draw_independent_points):
        reference = explainer.attribute(x, measured=measured, n_samples=reference_draws, compile=False)
        independent_rmse = compute_rmse(10, compile=False)
    ratios = {count: compute_rmse(count) / independent_rmse for count in draw_counts}
    summary = ", ".join(f"{count or 'default'} draws {ratio:.2f}" for count, ratio in ratios.items())
    print("RMSE over that of ten independent draws:", summary)
    return ratios
