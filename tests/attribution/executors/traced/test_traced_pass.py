"""Every method gives the same results for a traced model as for whole prefixes."""

import logging
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch

import fitlight
from fitlight.core.series import Series
from tests.support import model_zoo
from tests.support.helpers import assert_close, make_random_generator
from tests.support.tracing import TRACEABLE_MODELS, make_explainer_pair, make_ragged_batch


@pytest.fixture(scope="module", params=TRACEABLE_MODELS)
def fit_runs(request):
    """Run `FIT` and `FITDelayed` on one model, traced and on whole prefixes, and capture the log."""
    torch.manual_seed(0)
    x, batch_options = make_ragged_batch()
    model = TRACEABLE_MODELS[request.param]()
    generator = make_random_generator()
    pairs = [
        make_explainer_pair(fitlight.FIT, model, generator),
        make_explainer_pair(fitlight.FITDelayed, model, generator, horizon=3, n_samples=2),
    ]
    handler = BufferingHandler(capacity=1000)
    logging.getLogger().addHandler(handler)
    try:
        results = [[explainer.explain(x, **batch_options) for explainer in pair] for pair in pairs]
    finally:
        logging.getLogger().removeHandler(handler)
    return SimpleNamespace(model_name=request.param, x=x, pairs=pairs, results=results, log_records=handler.buffer)


def test_fit_results_match_whole_prefixes(fit_runs):
    for actual, expected in fit_runs.results:
        assert_close(actual.prediction, expected.prediction)
        assert_close(actual.direction, expected.direction)
        assert_close(actual.scores, expected.scores, 5e-5)


def test_path_is_linear_unless_by_prefix_is_set(fit_runs):
    for traced, reference in fit_runs.pairs:
        assert traced.path.startswith("linear"), traced.path
        assert reference.path.startswith("quadratic")


def test_traceable_model_logs_no_warning(fit_runs):
    assert not fit_runs.log_records


def test_only_single_rnn_models_are_converted_to_recurrent(fit_runs):
    traced, _ = fit_runs.pairs[-1]
    executor = traced.get_executor(Series.from_arrays(fit_runs.x, "all"))
    assert executor.is_recurrent == (fit_runs.model_name in model_zoo.RECURRENT_MODELS)


@pytest.mark.parametrize("model_name", TRACEABLE_MODELS)
def test_integrated_gradients_match_whole_prefixes(model_name):
    x, batch_options = make_ragged_batch()
    model = TRACEABLE_MODELS[model_name]()
    background = fitlight.Background(x, **batch_options)
    traced, reference = make_explainer_pair(fitlight.IntegratedGradients, model, background, path_steps=3)
    assert_close(traced.attribute(x, **batch_options), reference.attribute(x, **batch_options))


@pytest.mark.parametrize("model_name", TRACEABLE_MODELS)
def test_why_matches_whole_prefixes(model_name):
    x, batch_options = make_ragged_batch()
    model = TRACEABLE_MODELS[model_name]()
    traced, reference = make_explainer_pair(fitlight.Why, model, fitlight.Background(x, **batch_options))
    measured = batch_options["measured"][:3]
    for start in (None, [3, 0, 6]):
        actual = traced.explain(x[:3], measured=measured, start=start)
        expected = reference.explain(x[:3], measured=measured, start=start)
        # Forward-filled values tie, and a maximum may assign its gradient to any of them.
        assert_close(actual.value, expected.value, 0.02 if "max" in model_name else 1e-3)
        assert_close(actual.rest, expected.rest)


@pytest.mark.parametrize("model_name", ["encoder, mean", "TCN", "GRU, statics", "differences"])
@pytest.mark.parametrize("method", ["fit_shapley", "fit_forecast", "afo", "lime", "winit", "deltashap", "dynamask"])
def test_other_methods_match_whole_prefixes(method, model_name):
    x, batch_options = make_ragged_batch()
    explainer_class = fitlight.METHODS[method]
    uses_generator = "generator" in explainer_class.__dataclass_fields__
    source = make_random_generator() if uses_generator else fitlight.Background(x, **batch_options)
    settings = {"epochs": 2} if method == "dynamask" else {}
    traced, reference = make_explainer_pair(explainer_class, TRACEABLE_MODELS[model_name](), source, **settings)
    assert_close(traced.attribute(x, **batch_options), reference.attribute(x, **batch_options), 2e-4)


@pytest.mark.parametrize("model_name", ["paper's GRU", "convolution and LSTM", "GRU, delayed"])
def test_compiled_rnn_matches_whole_prefixes(model_name):
    x, batch_options = make_ragged_batch()
    model = TRACEABLE_MODELS[model_name]()
    traced, reference = make_explainer_pair(fitlight.FIT, model, make_random_generator(), compile=True)
    assert_close(traced.attribute(x, **batch_options), reference.attribute(x, **batch_options))
