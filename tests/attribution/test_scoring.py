"""The contract that every scoring method satisfies."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fitlight
from fitlight.nn.stateful_network import StatefulNetwork
from fitlight.nn.tcn import TCN
from tests.support.helpers import assert_close, make_explainer, make_recurrent_model, make_sparse_series

MODEL_AGNOSTIC_METHODS = [name for name in fitlight.METHODS if name != "retain"]


def get_tolerance(name):
    return 1e-3 if name == "dynamask" else 1e-5


@pytest.fixture(scope="module", params=MODEL_AGNOSTIC_METHODS)
def scored_batch(request):
    """Series of unequal lengths, scored in two threads with column 3 as context."""
    torch.manual_seed(0)
    x, measured = make_sparse_series(5, 7)
    explainer = make_explainer(request.param, make_recurrent_model(), x, context=[3])
    lengths = torch.tensor([7, 3, 1, 7, 5])
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        scores = explainer.attribute(x, measured=measured, lengths=lengths)
    finally:
        torch.set_num_threads(thread_count)
    valid = torch.arange(7) < lengths[:, None]
    return SimpleNamespace(explainer=explainer, x=x, measured=measured, lengths=lengths, valid=valid, scores=scores)


def test_scores_are_nan_exactly_in_padding(scored_batch):
    assert scored_batch.scores[~scored_batch.valid].isnan().all()
    assert scored_batch.scores[scored_batch.valid].isfinite().all()


def test_only_measurements_outside_context_are_scored(scored_batch):
    scores, valid = scored_batch.scores, scored_batch.valid
    assert scores[valid].any()
    assert not scores[valid[..., None] & ~scored_batch.measured].any()
    assert not scores[valid][:, 3].any()


@pytest.mark.usefixtures("two_threads")
def test_scores_are_independent_of_batch_and_memory_budget(scored_batch):
    explainer = scored_batch.explainer
    for i, length in enumerate(scored_batch.lengths):
        scores = explainer.attribute(
            scored_batch.x[None, i, :length], measured=scored_batch.measured[None, i, :length], memory_mb=0.01
        )
        assert_close(scores[0], scored_batch.scores[i, :length], get_tolerance(explainer.name))


@pytest.mark.parametrize("name", MODEL_AGNOSTIC_METHODS)
def test_scores_are_independent_of_executor(name):
    x, measured = make_sparse_series(3, 5)
    tcn = StatefulNetwork(TCN(4, 6, 1), nn.Linear(6, 1)).eval()
    for model in (make_recurrent_model(nn.LSTM, batch_first=False), tcn):
        opaque_model = nn.Sequential(model)  # Unlike a function, it exposes the submodules to DeepLift.
        scores = make_explainer(name, model, x).attribute(x, measured=measured)
        expected = make_explainer(name, opaque_model, x).attribute(x, measured=measured)
        assert_close(scores, expected, get_tolerance(name))


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
@pytest.mark.parametrize("name", MODEL_AGNOSTIC_METHODS)
def test_method_supports_task(name, task):
    x, measured = make_sparse_series(3, 4)
    output = "values" if task == "regression" else "logits"
    explainer = make_explainer(name, make_recurrent_model(output_count=3), x, task=task, output=output)
    result = explainer.explain(x, measured=measured)
    assert result.scores.isfinite().all()
    assert result.scores.any()
    if task == "multilabel":
        assert result.output_scores.shape == (3, 4, 4, 3)
        assert_close(result.output_scores.sum(-1), result.scores)
