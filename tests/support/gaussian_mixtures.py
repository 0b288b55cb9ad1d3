"""Random Gaussian mixtures of one row, and the closed forms of their conditional distributions."""

import numpy as np
import torch
from scipy.stats import multivariate_normal

from fitlight.attribution.backends.eager.conditioning import ConditionalMixture
from fitlight.attribution.backends.protocol import Conditions
from fitlight.nn.gaussians import Gaussians

SUBSET_CASES = [([2], [True]), ([0], [False]), ([0, 3], [True, True]), ([1, 2, 0, 0], [True, False, True, False])]
"""(members, is_member) of one feature, the empty subset, two features, and two features with padding."""


def make_mixture(rank=2, component_count=3):
    """Return a random mixture over 4 features, and random observed values shaped [1, 4]."""
    shapes = [(), (4,), (rank, 4), (4,)]
    logits, mean, factor, scale = (torch.randn(1, component_count, *shape, dtype=torch.float64) for shape in shapes)
    return Gaussians(logits.log_softmax(-1), mean, factor, scale.abs() + 0.3), torch.randn(1, 4, dtype=torch.float64)


def iterate_components(gaussians):
    """Yield each component's weight, mean and covariance, as NumPy values."""
    parameters = [parameter[0].numpy() for parameter in vars(gaussians).values()]
    for log_weight, mean, factor, scale in zip(*parameters, strict=True):
        yield np.exp(log_weight), mean, factor.T @ factor + np.diag(scale**2)


def condition_in_closed_form(gaussians, x, members, is_member):
    """Return the components' weights, means and covariances, given the `members` of `x` where `is_member` is true."""
    observed = np.array(members)[is_member].tolist()
    values = x[0].numpy()
    components = []
    for weight, mean, covariance in iterate_components(gaussians):
        if observed:
            block = covariance[np.ix_(observed, observed)]
            gain = covariance[:, observed] @ np.linalg.inv(block)
            weight *= multivariate_normal(mean[observed], block).pdf(values[observed])
            mean = mean + gain @ (values - mean)[observed]
            covariance = covariance - gain @ covariance[observed]
        components.append((weight, mean, covariance))
    weights, means, covariances = (torch.tensor(np.array(field)) for field in zip(*components, strict=True))
    return weights / weights.sum(), means, covariances


def condition_mixture(gaussians, x, members, is_member):
    """Return the `ConditionalMixture` of one entry."""
    member_index = torch.tensor([members])
    member_mask = torch.tensor([is_member])
    feature_mask = torch.isin(torch.arange(x.shape[1]), member_index[member_mask])[None]
    conditions = Conditions(torch.tensor([0]), member_index, member_mask, feature_mask)
    return ConditionalMixture(gaussians, x, conditions, x.dtype)
