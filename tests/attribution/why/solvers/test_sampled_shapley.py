"""Shapley values against an enumeration of all permutations, and against integrated gradients."""

from itertools import permutations

import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier

import fitlight
from tests.support.helpers import assert_close
from tests.support.why import make_why, sum_parts


def enumerate_shapley_values(predict, x):
    """Return the [series, feature] Shapley values of the change from holding step 0 to observing all of `x`."""
    orders = list(permutations(range(x.shape[2])))
    values = torch.zeros(len(x), x.shape[2])
    for order in orders:
        inputs = x[:, [0] * x.shape[1]]
        for feature in order:
            before = predict(inputs)
            inputs[..., feature] = x[..., feature]
            values[:, feature] += (predict(inputs) - before) / len(orders)
    return values


@pytest.fixture(scope="module")
def tree_case():
    """Return trees that read 5 features at step 1 and the first 3 at step 2, with their x and their parts."""
    torch.manual_seed(0)
    x = torch.randn(400, 3, 5)
    flat = x[:, 1:].flatten(1)
    trees = GradientBoostingClassifier(n_estimators=20).fit(flat[:, :8], (flat[:, 0] * flat[:, 6] + flat[:, 2] > 0))
    model = fitlight.Window(lambda window: trees.predict_proba(window[:, :8]), 2, flatten=True, numpy=True)
    return model, x[:6], make_why(model, x, output="probabilities").explain(x[:6], measured="all", start=0)


def test_features_of_trees_get_exact_shapley_values(tree_case):
    model, x, parts = tree_case
    assert_close(parts.value.sum(1)[..., 0], enumerate_shapley_values(lambda x: model(x)[:, 1], x))


def test_shapley_value_goes_to_the_steps_that_the_model_reads(tree_case):
    _, _, parts = tree_case
    assert not parts.value[:, 2, 3:].any()
    assert parts.value[:, 1, 0].abs().sum() > 5 * parts.value[:, 2, 0].abs().sum()


@pytest.fixture(scope="module")
def wide_case():
    """Return the weights, x and parts of a linear NumPy model that reads 25 of 30 features."""
    torch.manual_seed(0)
    x = torch.randn(20, 3, 30)
    weights = torch.randn(30) * (torch.arange(30) < 25) / 4
    model = fitlight.Window(lambda window: window[:, -1] @ weights.numpy(), 1, numpy=True)
    return weights, x, make_why(model, x).explain(x, measured="all", start=0)


def test_sampled_values_are_complete(wide_case):
    _, _, parts = wide_case
    assert_close(sum_parts(parts), parts.after - parts.before)


def test_sampled_values_are_zero_for_ignored_features(wide_case):
    _, _, parts = wide_case
    assert not parts.value[:, :, 25:].any()


def test_sampled_values_approximate_integrated_gradients(wide_case):
    weights, x, parts = wide_case
    expected = make_why(lambda x: x[:, -1] @ weights, x).explain(x, measured="all", start=0).value
    assert (parts.value - expected).norm() < 0.25 * expected.norm()


def compute_smooth_logit(x):
    return x[:, -1, 0] * x[:, -2:, 1].sum(1) + x[:, -1, 2].square() * x[:, -1, 0].tanh()


@pytest.fixture(scope="module")
def smooth_case():
    """Return the x of a differentiable model, and its parts with `solver="shapley"`."""
    torch.manual_seed(0)
    x = torch.randn(10, 3, 3)
    return x, make_why(compute_smooth_logit, x, solver="shapley").explain(x, measured="all", start=0)


def test_shapley_solver_is_complete_on_a_differentiable_model(smooth_case):
    x, parts = smooth_case
    assert_close(parts.value.sum((1, 2, 3)) + parts.rest[:, 0], parts.after[:, 0] - parts.before[:, 0])
    assert_close(
        parts.value.sum((1, 2, 3)), compute_smooth_logit(x).sigmoid() - compute_smooth_logit(x[:, [0, 0, 0]]).sigmoid()
    )


def test_shapley_solver_is_exact_on_a_differentiable_model(smooth_case):
    x, parts = smooth_case
    expected = enumerate_shapley_values(lambda x: compute_smooth_logit(x).sigmoid(), x)
    assert_close(parts.value.sum(1)[..., 0], expected)
    integrated_gradients = make_why(compute_smooth_logit, x).explain(x, measured="all", start=0).value
    assert (integrated_gradients.sum(1)[..., 0] - expected).abs().max() > 0.01
