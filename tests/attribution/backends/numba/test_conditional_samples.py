"""The memory accesses of compiled sampling, over random sizes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fitlight
from fitlight.attribution.backends.numba import backend, conditional_samples, layer
from tests.support.helpers import assert_close, make_binary_fit, make_random_generator, make_sparse_series
from tests.support.numba_checks import add_guard_pages


@pytest.mark.parametrize("is_factored", [False, True])
@given(
    align_to_end=st.booleans(),
    hidden_size=st.integers(1, 30),
    feature_count=st.integers(1, 16),
    component_count=st.integers(1, 5),
    rank=st.integers(0, 4),
    draw_count=st.integers(0, 40),
)
def test_sampling_loops_stay_within_array_bounds(
    is_factored, align_to_end, hidden_size, feature_count, component_count, rank, draw_count
):
    torch.manual_seed(0)
    x, measured = make_sparse_series(3, 3, feature_count, measured_fraction=0.8)
    model = fitlight.Recurrent(nn.GRU(feature_count, hidden_size), nn.Linear(hidden_size, 1))
    generator = make_random_generator(feature_count=feature_count, components=component_count, rank=rank)
    explainer = make_binary_fit(model, generator, n_samples=draw_count or None)
    expected = explainer.attribute(x, measured=measured, compile=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "MIN_FACTORED_EVALUATIONS", -torch.inf if is_factored else torch.inf)
        for module in (layer, conditional_samples):
            patch.setattr(module, "call_loop", add_guard_pages(module.call_loop, align_to_end))
        assert_close(explainer.attribute(x, measured=measured, compile=True), expected)
