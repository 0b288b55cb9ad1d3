"""FIT's scores of feature subsets, and the smallest set that explains a step."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)
from tests.support.oracle import run_algorithm_1
from tests.support.reference_methods import list_steps, list_subsets, make_standard_normal_generator


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 5), st.floats(0, 1), st.integers(0, 99), st.data())
def test_subset_scores_match_oracle_for_any_shape_mask_and_lengths(
    series_count, step_count, feature_count, density, seed, data
):
    torch.manual_seed(seed)
    subset_strategy = st.frozensets(st.integers(0, feature_count - 1), min_size=1)
    subsets = [sorted(subset) for subset in data.draw(st.lists(subset_strategy, min_size=1, max_size=3, unique=True))]
    x, measured = make_sparse_series(series_count, step_count, feature_count, density)
    lengths = torch.randint(1, step_count + 1, [series_count])
    model = make_recurrent_model(feature_count=feature_count)
    generator = make_random_generator(feature_count=feature_count)
    explainer = make_binary_fit(model, generator, n_samples=3)
    scores = explainer.attribute(x, measured=measured, lengths=lengths, subsets=subsets)
    assert_close(scores, run_algorithm_1(model, generator, x, measured, lengths, subsets, n_samples=3)[0])


@pytest.mark.parametrize("reference", ["expected", "previous"])
def test_smallest_set_matches_exhaustive_search(reference):
    x, measured = make_sparse_series(3, 5, measured_fraction=0.8)
    explainer = make_binary_fit(make_recurrent_model(), make_random_generator(), reference=reference)
    subsets = list_subsets(4)
    scores = explainer.attribute(x, measured=measured, subsets=subsets)
    smallest_set = explainer.explain(x, measured=measured, share=0.9).smallest_set
    assert {1, 2} <= set(smallest_set.sum(-1).flatten().tolist())
    for i, t in list_steps([5] * 3):
        total = scores[i, t, -1]
        candidates = [
            (len(subset), -score, subset)
            for subset, score in zip(subsets, scores[i, t], strict=True)
            if score >= 0.9 * total > 0
        ]
        assert smallest_set[i, t].nonzero()[:, 0].tolist() == (min(candidates)[2] if candidates else [])


def test_greedy_search_finds_smallest_set_among_many_features():
    explainer = make_binary_fit(lambda x: x[:, -1, [2, 7, 11]].sum(-1), make_standard_normal_generator(12), share=0.99)
    result = explainer.explain(torch.ones(1, 2, 12), measured="all")
    assert result.smallest_set[0, 1].nonzero()[:, 0].tolist() == [2, 7, 11]
