"""CUDA results match CPU results under torch's default settings."""

import pytest
import torch
import xarray
from torch import nn

import fitlight
from fitlight.__main__ import main
from tests.support import model_zoo
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_explainer,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("rnn_class", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_fit_scores_match_cpu(rnn_class, is_opaque):
    x, measured = make_sparse_series(9, 12)
    x[..., 1] = (x[..., 1] > 0).float()
    model = make_recurrent_model(rnn_class, num_layers=2)
    generator = make_random_generator(x, context=[3])
    arguments = {"measured": measured, "lengths": torch.randint(1, 13, [9]), "subsets": [[0, 1]]}
    expected = make_binary_fit(model, generator).explain(x, **arguments)
    model.cuda()
    actual = make_binary_fit((lambda x: model(x)) if is_opaque else model, generator).explain(x.cuda(), **arguments)
    for name in ("scores", "subset_scores", "direction"):
        assert getattr(actual, name).is_cuda
        assert_close(getattr(actual, name).cpu(), getattr(expected, name))


@pytest.mark.parametrize("model_name", model_zoo.RECURRENT_MODELS | model_zoo.CAUSAL_MODELS)
def test_traced_model_scores_match_cpu(model_name):
    x, measured = make_sparse_series(5, 12)
    model = (model_zoo.RECURRENT_MODELS | model_zoo.CAUSAL_MODELS)[model_name]()
    generator = make_random_generator()
    expected = make_binary_fit(model, generator).attribute(x, measured=measured)
    explainer = make_binary_fit(model.cuda(), generator)
    assert_close(explainer.attribute(x.cuda(), measured=measured).cpu(), expected, 1e-4)
    assert explainer.path.startswith("linear"), explainer.path


@pytest.mark.parametrize("method_name", [name for name in fitlight.METHODS if name != "retain"])
def test_method_scores_and_why_attributions_match_cpu(method_name):
    x, measured = make_sparse_series(9, 12)
    model = make_recurrent_model(nn.LSTM)
    settings = {"epochs": 3} if method_name == "dynamask" else {}
    expected = make_explainer(method_name, model, x, **settings).explain(x, measured=measured, why=True)
    actual = make_explainer(method_name, model.cuda(), x, **settings).explain(x.cuda(), measured=measured, why=True)
    assert_close(actual.scores.cpu(), expected.scores, 1e-4)
    assert_close(actual.others["level_value"].cpu(), expected.others["level_value"], 5e-3)


def test_model_on_unscaled_inputs_passes_validation():
    x = 80 + 15 * torch.randn(6, 30, 4)
    model = fitlight.Recurrent(nn.GRU(4, 64, batch_first=True), nn.Linear(64, 1))
    explainer = fitlight.FITForecast(model, make_random_generator(x), task="binary", output="logits")
    expected = explainer.attribute(x, measured="all")
    model.cuda()
    assert_close(explainer.with_settings(seed=0).attribute(x, measured="all"), expected, 1e-4)


def test_fit_generator_trains_on_cuda_tensors_without_warning():
    generator = fitlight.fit_generator(torch.randn(200, 20, 3, device="cuda"), measured="all", max_epochs=5)
    assert generator.warning() is None


def test_predict_command_matches_cpu():
    command = ["predict", "--config", "fit_state.yaml", "--figures", "0"]
    data_options = ["--data.n_series", "30", "--data.n_steps", "10"]
    for accelerator in ("cuda", "cpu"):
        main([*command, *data_options, "--trainer.accelerator", accelerator, "--output", f"{accelerator}.h5"])
    with xarray.open_dataset("cuda.h5") as actual, xarray.open_dataset("cpu.h5") as expected:
        xarray.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
