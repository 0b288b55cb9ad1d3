"""Counterfactual sampling with each backend."""

import pytest
import torch
from torch import nn

from fitlight.attribution.backends.numba import backend as numba_backend
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)


@pytest.mark.parametrize("n_samples", [None, 1, 2, 7, 10, 70])
@pytest.mark.parametrize(
    ("rnn_class", "feature_count", "generator_settings"),
    [(nn.GRU, 14, {}), (nn.LSTM, 3, {"rank": 0, "components": 3}), (nn.RNN, 5, {"components": 1})],
)
@pytest.mark.parametrize("is_factored", [False, True])
def test_compiled_and_eager_draws_give_equal_scores(
    is_factored, rnn_class, feature_count, generator_settings, n_samples, monkeypatch
):
    monkeypatch.setattr(numba_backend, "MIN_FACTORED_EVALUATIONS", -torch.inf if is_factored else torch.inf)
    x, measured = make_sparse_series(5, 4, feature_count, measured_fraction=0.9)
    model = make_recurrent_model(rnn_class, feature_count, num_layers=2 if rnn_class is nn.LSTM else 1)
    generator = make_random_generator(feature_count=feature_count, **generator_settings)
    explainer = make_binary_fit(model, generator, n_samples=n_samples, context=[1])
    compiled = explainer.explain(x, measured=measured, lengths=[4, 1, 3, 4, 2], compile=True)
    eager = explainer.explain(x, measured=measured, lengths=[4, 1, 3, 4, 2], compile=False)
    assert_close(compiled.scores, eager.scores, 2e-5)
    assert_close(compiled.direction, eager.direction, 2e-5)
