"""DeltaSHAP, against an enumeration of all permutations."""

from functools import partial
from itertools import permutations

import pytest
import torch

from tests.support.helpers import assert_close, make_explainer, make_recurrent_model, make_sparse_series


@pytest.fixture(scope="module")
def deltashap_case():
    """Return a function that computes scores with given settings, and the exact Shapley values."""
    torch.manual_seed(0)
    x, measured = make_sparse_series(3, 4)
    model = make_recurrent_model()
    expected = torch.zeros_like(x)
    with torch.no_grad():
        for t in range(1, 4):
            for order in permutations(range(4)):
                prefix = torch.cat([x[:, :t], x[:, t - 1 : t]], 1)
                for feature in order:
                    previous_prediction = model(prefix).sigmoid()
                    prefix[:, t, feature] = x[:, t, feature]
                    expected[:, t, feature] += (model(prefix).sigmoid() - previous_prediction)[:, 0] / 24
    return partial(make_explainer("deltashap", model, x).attribute, x, measured=measured), expected


def test_scores_converge_to_exact_shapley_values(deltashap_case):
    compute_scores, expected = deltashap_case
    assert_close(compute_scores(permutations=4000), expected, 5e-3)


def test_scores_are_complete(deltashap_case):
    compute_scores, expected = deltashap_case
    assert_close(compute_scores().sum(-1), expected.sum(-1))


def test_oriented_scores_sum_to_absolute_change(deltashap_case):
    compute_scores, expected = deltashap_case
    assert_close(compute_scores(oriented=True).sum(-1), expected.sum(-1).abs())
