"""FIT over a horizon of forecast steps, on one random walk and one white-noise feature."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

import fitlight
from tests.support.helpers import assert_close
from tests.support.reference_methods import BINARY_LOGITS


@pytest.fixture(scope="module")
def explained_impulse(tmp_path_factory):
    torch.manual_seed(0)
    training_x = torch.stack([0.3 * torch.randn(600, 12).cumsum(1), torch.randn(600, 12)], -1)
    with contextlib.chdir(tmp_path_factory.mktemp("forecast")):
        generator = fitlight.fit_generator(training_x, measured="all", max_epochs=8, components=1, hidden_size=8)
    x = torch.zeros(1, 10, 2)
    x[0, 5] = 1.5
    explainer = fitlight.FITForecast(lambda x: x[:, -1].sum(-1), generator, **BINARY_LOGITS)
    return SimpleNamespace(x=x, explainer=explainer, result=explainer.explain(x, measured="all"))


def test_persistent_change_outscores_transient_change(explained_impulse):
    result = explained_impulse.result
    persistent_score, transient_score = result.scores[0, 5]
    assert result.lag_scores[0, 5, 1, 0] > 0.1
    assert persistent_score > 10 * abs(transient_score)


def test_scores_are_causal(explained_impulse):
    prefix_scores = explained_impulse.explainer.attribute(explained_impulse.x[:, :6], measured="all")
    assert_close(prefix_scores, explained_impulse.result.scores[:, :6])
