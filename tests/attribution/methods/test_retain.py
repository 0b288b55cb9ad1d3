"""RETAIN's attributions, against the formulas of its paper."""

from types import SimpleNamespace

import pytest
import torch

import fitlight
from fitlight.data import State
from tests.support.helpers import assert_close, make_recurrent_model
from tests.support.reference_methods import BINARY_LOGITS, list_steps


@pytest.fixture(scope="module")
def explained_retain():
    torch.manual_seed(0)
    data = State(12, 6)
    retain = fitlight.Retain.for_data(data)
    batch = next(data.batches("all"))
    explainer = fitlight.RetainAttention(retain, fitlight.Background(batch.values, measured="all"), **BINARY_LOGITS)
    return SimpleNamespace(retain=retain, batch=batch, result=explainer.explain(batch.values, measured="all"))


@torch.no_grad()
def test_predictions_and_scores_match_attention_formulas(explained_retain):
    network = explained_retain.retain.network
    x = explained_retain.batch.values
    result = explained_retain.result
    for i, t in list_steps([6] * 12):
        embeddings = network.embed(x[i, : t + 1].flip(0))
        alpha = network.alpha(network.when(embeddings)[0]).softmax(0)
        beta = network.beta(network.what(embeddings)[0]).tanh()
        assert_close(result.prediction[i, t], network.output((alpha * beta * embeddings).sum(0)).sigmoid())
        for feature in range(3):
            coefficient = alpha[0, 0] * network.output.weight[0] @ (beta[0] * network.embed.weight[:, feature])
            assert_close(result.scores[i, t, feature], coefficient * x[i, t, feature])


@torch.no_grad()
def test_predictions_match_training_logits(explained_retain):
    step_mask = torch.rand(12, 6) < 0.5
    logits = explained_retain.retain.eval().compute_logits(explained_retain.batch, step_mask)
    assert_close(logits.sigmoid(), explained_retain.result.prediction[step_mask])


def test_other_models_are_rejected(inputs):
    _, _, background = inputs
    with pytest.raises(fitlight.FitlightError, match="explains no other black box"):
        fitlight.RetainAttention(make_recurrent_model(), background, **BINARY_LOGITS)
