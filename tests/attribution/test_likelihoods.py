"""The log likelihood of a Gaussian mixture with unmeasured features."""

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

import fitlight
from fitlight.nn.gaussians import Gaussians
from tests.support.gaussian_mixtures import iterate_components, make_mixture
from tests.support.helpers import assert_close


@pytest.mark.parametrize("measured", [[0, 1, 2, 3], [1, 3], [2]])
def test_log_prob_marginalises_unmeasured_features(measured):
    gaussians, x = make_mixture()
    density = sum(
        weight * multivariate_normal(mean[measured], covariance[np.ix_(measured, measured)]).pdf(x[0, measured])
        for weight, mean, covariance in iterate_components(gaussians)
    )
    mask = torch.isin(torch.arange(4), torch.tensor(measured))[None]
    assert_close(gaussians.log_prob(x.where(mask, 1e6), mask)[0], torch.tensor(np.log(density)), 1e-10)


def test_log_prob_gradient_matches_finite_differences():
    gaussians, x = make_mixture()
    mask = torch.tensor([[True, False, True, True]])
    parameters = [parameter.requires_grad_() for parameter in vars(gaussians).values()]
    assert torch.autograd.gradcheck(lambda *inputs: Gaussians(*inputs).log_prob(x, mask), parameters)


def test_two_logits_are_explained_as_the_positive_class():
    x = torch.randn(8, 5, 4)
    net = torch.nn.Linear(4, 2)
    background = fitlight.Background(x, measured="all")
    actual, expected = (
        fitlight.Why(model, background, task="binary", output="logits").explain(x, measured="all", start=2)
        for model in (net, lambda x: net(x).diff())
    )
    assert_close(actual.after, net(x)[:, -1].softmax(-1)[:, 1:])
    assert_close(actual.value, expected.value)
