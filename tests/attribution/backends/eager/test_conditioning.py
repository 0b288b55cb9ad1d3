"""Conditional mixtures and their samples, compared with the closed forms."""

import pytest
import torch

from fitlight.attribution.backends.eager.conditioning import draw_points
from fitlight.attribution.draws import Draws
from tests.support.gaussian_mixtures import SUBSET_CASES, condition_in_closed_form, condition_mixture, make_mixture
from tests.support.helpers import assert_close

for_each_subset = pytest.mark.parametrize(("members", "is_member"), SUBSET_CASES)
for_each_rank = pytest.mark.parametrize("rank", [0, 2, 4])


def make_conditional_case(members, is_member, **mixture_settings):
    """Return a random `ConditionalMixture`, and its components' expected weights, means and covariances."""
    gaussians, x = make_mixture(**mixture_settings)
    mixture = condition_mixture(gaussians, x, members, is_member)
    return mixture, *condition_in_closed_form(gaussians, x, members, is_member)


@for_each_rank
@for_each_subset
def test_posterior_weights_match_closed_form(members, is_member, rank):
    mixture, weights, _, _ = make_conditional_case(members, is_member, rank=rank)
    assert_close(mixture.weights[0], weights, 1e-12)


@for_each_rank
@for_each_subset
def test_mixture_mean_matches_closed_form(members, is_member, rank):
    mixture, weights, means, _ = make_conditional_case(members, is_member, rank=rank)
    assert_close(mixture.compute_mean()[0], weights @ means, 1e-12)


@for_each_rank
@for_each_subset
def test_transformed_noise_has_component_moments(members, is_member, rank):
    mixture, _, means, covariances = make_conditional_case(members, is_member, rank=rank)
    # A sample is affine in its noise: zero noise gives the mean, and the unit vectors give a root of the covariance.
    noise = torch.cat([torch.zeros(1, 4), torch.eye(4)])[None].double()
    for component in range(3):
        points = mixture.transform_noise(noise, torch.full((1, 5), component))[0]
        root = points[1:] - points[0]
        assert_close(points[0], means[component], 1e-12)
        assert_close(root.T @ root, covariances[component], 1e-12)


@for_each_subset
def test_sample_mean_is_exact_for_any_draw_count(members, is_member):
    mixture, weights, means, _ = make_conditional_case(members, is_member)
    for draw_count in (1, 2, 5, 10, 40_000):
        points = draw_points(mixture, torch.tensor([3]), Draws(draw_count, 0))[0]
        assert_close(points.mean(0), weights @ means, 1e-10)


@for_each_subset
def test_sample_covariance_converges(members, is_member):
    mixture, weights, means, covariances = make_conditional_case(members, is_member)
    offsets = means - weights @ means
    expected = torch.einsum("k,kij->ij", weights, covariances + offsets[:, :, None] * offsets[:, None])
    points = draw_points(mixture, torch.tensor([3]), Draws(40_000, 0))[0]
    assert_close(points.T.cov(), expected, 0.02 * float(expected.max()))


def test_ten_draws_of_one_low_dimensional_gaussian_have_exact_covariance():
    mixture, _, _, covariances = make_conditional_case([1], [True], component_count=1)
    points = draw_points(mixture, torch.tensor([0]), Draws(10, 0))[0]
    assert_close(points.T.cov(correction=0), covariances[0], 1e-10)
