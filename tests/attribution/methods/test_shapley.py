"""Shapley values of FIT's score, against an enumeration of all permutations."""

from itertools import permutations
from math import factorial
from types import SimpleNamespace

import pytest
import torch

import fitlight
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)
from tests.support.reference_methods import BINARY_LOGITS, list_subsets, make_standard_normal_generator


@pytest.fixture(scope="module")
def shapley_case():
    torch.manual_seed(0)
    x, measured = make_sparse_series(3, 4, measured_fraction=0.8)
    model = make_recurrent_model()
    generator = make_random_generator()
    subsets = list_subsets(4)
    subset_scores = make_binary_fit(model, generator).attribute(x, measured=measured, subsets=subsets)
    expected = torch.zeros_like(x)
    for order in permutations(range(4)):
        previous_score = 0
        for index, feature in enumerate(order):
            score = subset_scores[..., subsets.index(sorted(order[: index + 1]))]
            expected[..., feature] += (score - previous_score) / factorial(4)
            previous_score = score
    explainer = fitlight.FITShapley(model, generator, **BINARY_LOGITS)
    return SimpleNamespace(x=x, measured=measured, explainer=explainer, expected=expected, total=subset_scores[..., -1])


def test_values_are_exact_for_few_features(shapley_case):
    scores = shapley_case.explainer.attribute(shapley_case.x, measured=shapley_case.measured)
    assert_close(scores, shapley_case.expected)


def test_sampled_values_are_complete(shapley_case):
    # With one permutation, only steps with at most two measurements are exact.
    result = shapley_case.explainer.explain(shapley_case.x, measured=shapley_case.measured, permutations=1)
    assert not torch.allclose(result.scores, shapley_case.expected, atol=1e-4)
    assert_close(result.scores.sum(-1), shapley_case.total)
    assert_close(result.direction.sum(2), result.prediction - result.expected_prediction)


def test_sampled_values_approximate_exact_values():
    x = torch.randn(2, 2, 9)
    explainer = fitlight.FITShapley(
        make_recurrent_model(feature_count=9), make_random_generator(feature_count=9), **BINARY_LOGITS, n_samples=4
    )
    exact = explainer.attribute(x, measured="all", permutations=30)
    sampled = explainer.attribute(x, measured="all", permutations=24)
    assert 0 < (sampled - exact).norm() < 0.35 * exact.norm()


def test_conjunction_is_split_equally_between_its_features():
    def predict_logits(x):
        return 20 * ((x[:, -1, 0] > 1) & (x[:, -1, 1] > 1)).float() - 10

    explainer = fitlight.FITShapley(predict_logits, make_standard_normal_generator(3), **BINARY_LOGITS, n_samples=2000)
    result = explainer.explain(torch.tensor([[[2.0, 2.0, 2.0]]]), measured="all")
    total = -result.expected_prediction.log().item()
    assert_close(result.scores[0, 0], torch.tensor([total / 2, total / 2, 0]), 0.15)
