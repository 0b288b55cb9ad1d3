"""The paper's Algorithm 1, implemented literally: one series, step, subset and draw at a time, on whole prefixes."""

import copy

import torch

from fitlight.attribution.backends.eager.conditioning import draw_points
from fitlight.attribution.draws import Draws
from tests.support.gaussian_mixtures import condition_mixture


def generate_counterfactuals(forecaster, x, measured, step, observed_features, n_samples, seed):
    """Yield the counterfactual values of `step`, given `observed_features`. Only `draw_points` is code under test."""
    dynamic_columns = forecaster.statistics.dynamic
    prefix = x[None, : step + 1].double().clone()
    if step or not forecaster.is_point:
        prefix[0, step, dynamic_columns] = 123.0  # The forecaster must not read the step that it predicts.
    gaussians = forecaster(forecaster.encode(prefix, measured[None, : step + 1])[:, step])
    if forecaster.is_point:
        points = gaussians.mean[0]
    else:
        members = [dynamic_columns.index(feature) for feature in observed_features] or [0]
        is_member = [bool(observed_features)] * len(members)
        mixture = condition_mixture(gaussians, x[None, step, dynamic_columns].double(), members, is_member)
        points = draw_points(mixture, torch.tensor([step]), Draws(n_samples, seed))[0]
    for point in points:
        values = x[step].clone()
        for value, feature in zip(point, dynamic_columns, strict=True):
            if measured[step, feature] and feature not in observed_features:
                values[feature] = value
        yield values


def to_distribution(output, task):
    """Convert a model `output` to [term, class] probabilities, or for regression to [target, (mean, variance)]."""
    output = output.double()
    if task == "regression":
        return torch.stack([output, torch.ones_like(output)], -1)
    if task == "multiclass":
        return output.softmax(-1)[None]
    return torch.stack([output.sigmoid(), (-output).sigmoid()], -1)


def average_distributions(distributions, task):
    """Return the mixture of `distributions`, or for regression the Gaussian with its mean and variance."""
    mean = distributions.mean(0)
    if task == "regression":
        mean[:, 1] += distributions[..., 0].square().mean(0) - mean[:, 0] ** 2
    return mean


def compute_kl(p, q, task):
    """Return KL(p ‖ q), summed over the terms."""
    if task == "regression":
        p_normal = torch.distributions.Normal(p[:, 0], p[:, 1].sqrt())
        q_normal = torch.distributions.Normal(q[:, 0], q[:, 1].sqrt())
        return torch.distributions.kl_divergence(p_normal, q_normal).sum()
    return (p * (p / q).log()).sum()


@torch.no_grad()
def run_algorithm_1(
    model, generator, x, measured, lengths, subsets, task="binary", reference="expected", n_samples=10, seed=0
):
    """Return FIT's scores, shaped [series, time, subset], and directions, shaped [series, time, subset, output]."""
    forecaster = copy.deepcopy(generator.forecaster).double()
    dynamic_columns = forecaster.statistics.dynamic
    output_count = model(x[:1]).shape[1]
    scores = torch.full((*x.shape[:2], len(subsets)), torch.nan)
    directions = scores[..., None].repeat(1, 1, 1, output_count)

    def predict_prefix(prefix):
        return to_distribution(model(prefix[None])[0], task)

    def predict_partial(series, step, observed_features):
        samples = generate_counterfactuals(
            forecaster, x[series], measured[series], step, observed_features, n_samples, seed
        )
        predictions = [predict_prefix(torch.cat([x[series, :step], values[None]])) for values in samples]
        return average_distributions(torch.stack(predictions), task)

    for series, length in enumerate(lengths):
        for step in range(length):
            p = predict_prefix(x[series, : step + 1])
            q_empty = predict_partial(series, step, [])
            for subset_index, subset in enumerate(subsets):
                entry = series, step, subset_index
                scores[entry] = directions[entry] = 0
                observed_features = [
                    feature for feature in subset if measured[series, step, feature] and feature in dynamic_columns
                ]
                if observed_features:
                    q = predict_partial(series, step, observed_features)
                    directions[entry] = (q - q_empty)[0] if task == "multiclass" else (q - q_empty)[:, 0]
                    if reference == "expected":
                        scores[entry] = compute_kl(p, q_empty, task) - compute_kl(p, q, task)
                    elif step > 0:
                        scores[entry] = compute_kl(p, predict_prefix(x[series, :step]), task) - compute_kl(p, q, task)
    return scores, directions
