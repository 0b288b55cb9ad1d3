"""When `TracedExecutor` traces a model, and when it falls back to whole prefixes."""

import logging

import pytest
import torch

import fitlight
from fitlight.attribution import scoring
from fitlight.attribution.executors import prefix
from tests.support import model_zoo
from tests.support.helpers import assert_close
from tests.support.tracing import BINARY_LOGITS, TRACEABLE_MODELS, make_occlusion_pair, make_ragged_batch


@pytest.mark.parametrize("reason", model_zoo.UNTRACEABLE_MODELS)
def test_untraceable_model_falls_back_to_whole_prefixes_with_reason(reason):
    x, batch_options = make_ragged_batch()
    explainer, reference = make_occlusion_pair(model_zoo.UNTRACEABLE_MODELS[reason](), x, **batch_options)
    assert_close(explainer.attribute(x, **batch_options), reference.attribute(x, **batch_options), 0)
    assert explainer.path.startswith("quadratic")
    assert reason in explainer.path


@pytest.mark.parametrize("model_name", ["paper's GRU", "encoder", "attention, bmm", "TCN", "convolution and LSTM"])
def test_model_call_count_does_not_grow_with_series_length(model_name):
    model = TRACEABLE_MODELS[model_name]()
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    call_counts = {}
    for step_count in (20, 60):
        calls.clear()
        x = torch.randn(2, step_count, 4)
        fitlight.Occlusion(model, fitlight.Background(x, measured="all"), **BINARY_LOGITS).attribute(x, measured="all")
        call_counts[step_count] = len(calls)
    assert call_counts[60] <= call_counts[20] + 2 < 30


@pytest.mark.parametrize("model_name", ["paper's GRU", "TCN"])
def test_scores_follow_updated_weights(model_name):
    x, batch_options = make_ragged_batch()
    model = TRACEABLE_MODELS[model_name]()
    traced, reference = make_occlusion_pair(model, x, **batch_options)
    old_scores = traced.attribute(x, **batch_options)
    for weight in model.parameters():
        weight.data = weight.data * 1.5
    new_scores = traced.attribute(x, **batch_options)
    assert_close(new_scores, reference.attribute(x, **batch_options))
    assert (new_scores - old_scores).nan_to_num().abs().max() > 1e-3


def test_length_dependent_model_falls_back_with_warning(caplog):
    model = model_zoo.make_gru_model(lambda net, x: net.out(net.rnn(x if x.shape[1] <= 14 else 3 * x)[0][:, -1]))
    x = torch.randn(2, 20, 4)
    traced, reference = make_occlusion_pair(model, x, measured="all")
    traced.attribute(x[:, :12], measured="all")
    assert_close(traced.attribute(x, measured="all"), reference.attribute(x, measured="all"))
    assert "Series of 20 steps are run as whole prefixes" in caplog.text


@pytest.fixture
def explain_twice_with_duration_warning(caplog, monkeypatch):
    """Return a function that explains a model twice with the duration thresholds at 0, and returns the warnings."""
    monkeypatch.setattr(prefix, "MIN_TIMED_JOB_STEPS", 0)
    monkeypatch.setattr(prefix, "TIMING_BATCH_STEPS", 100)
    monkeypatch.setattr(scoring, "MIN_WARNING_SECONDS", 0)

    def explain_twice(model):
        x, batch_options = make_ragged_batch()
        explainer = fitlight.Occlusion(model, fitlight.Background(x, **batch_options), **BINARY_LOGITS)
        with caplog.at_level(logging.WARNING, "fitlight"):
            explainer.attribute(x, **batch_options)
            explainer.attribute(x, **batch_options)
        return caplog.messages

    return explain_twice


def test_slow_fallback_warns_once_with_duration_and_reason(explain_twice_with_duration_warning):
    (message,) = explain_twice_with_duration_warning(model_zoo.UNTRACEABLE_MODELS["bidirectional"]())
    assert "These 5 series will take roughly" in message
    assert "bidirectional" in message


def test_traced_model_gets_no_duration_warning(explain_twice_with_duration_warning):
    assert explain_twice_with_duration_warning(model_zoo.TCN()) == []
