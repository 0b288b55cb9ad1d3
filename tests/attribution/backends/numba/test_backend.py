"""The scores of the Numba backend, and its fallback to the eager one."""

import pytest
import torch
from torch import nn

import fitlight
from fitlight.attribution.backends.numba.loops import compile_step_loop, compile_unroll_loop
from fitlight.attribution.engine import scheduler
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_explainer,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)
from tests.support.oracle import run_algorithm_1


@pytest.mark.parametrize("rnn_class", [nn.GRU, nn.LSTM])
def test_compiled_scores_match_oracle(rnn_class):
    x, measured = make_sparse_series()
    model = make_recurrent_model(rnn_class, num_layers=2)
    generator = make_random_generator()
    expected, _ = run_algorithm_1(model, generator, x, measured, [6] * 4, [[0], [1], [2], [3]])
    explainer = make_binary_fit(model, generator, n_samples=10)
    assert_close(explainer.attribute(x, measured=measured, compile=True), expected)


@pytest.mark.parametrize("name", [name for name in fitlight.METHODS if name not in ("retain", "dynamask", "blind")])
def test_compiled_chunks_match_eager_scores_without_recompilation(name, monkeypatch):
    x, measured = make_sparse_series(12, 8)
    lengths = [8] * 8 + [3] * 4
    explainer = make_explainer(name, make_recurrent_model(), x, context=[1])
    expected = explainer.attribute(x, measured=measured, lengths=lengths)
    monkeypatch.setattr(scheduler, "MIN_CHUNK_STEPS", 1)
    assert_close(explainer.attribute(x, measured=measured, lengths=lengths, compile=True), expected, 2e-5)
    assert len(compile_step_loop("GRU").signatures) == 1
    assert len(compile_unroll_loop("GRU").signatures) == 1


@pytest.mark.parametrize(
    "create_model",
    [lambda: make_recurrent_model().double(), lambda: make_recurrent_model(nn.LSTM, proj_size=3)],
    ids=["float64", "projection"],
)
def test_unsupported_model_falls_back_to_eager_backend(create_model):
    explainer = make_binary_fit(create_model(), make_random_generator())
    x = torch.randn(3, 5, 4)
    assert explainer.attribute(x, measured="all", compile=True).equal(explainer.attribute(x, measured="all"))
