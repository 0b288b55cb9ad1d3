"""The gradient methods, against Captum called on each prefix."""

import numpy as np
import pytest
import torch
from captum import attr
from torch import nn

import fitlight
from fitlight.attribution.draws import draw_stratified
from tests.support.helpers import assert_close, make_recurrent_model
from tests.support.reference_methods import BINARY_LOGITS, LastStepModel, list_steps


@pytest.mark.parametrize("rnn_class", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("name", ["ig", "deeplift_outside_rnn", "gradshap"])
def test_scores_match_captum_on_each_prefix(name, rnn_class, inputs):
    x, measured, background = inputs
    model = make_recurrent_model(rnn_class, num_layers=2)
    with torch.inference_mode():  # Lightning predicts in inference mode.
        scores = fitlight.METHODS[name](model, background, **BINARY_LOGITS).attribute(x, measured=measured)
    assert scores.abs().max() > 0.01
    assert all(parameter.grad is None for parameter in model.parameters())
    sampled_baselines = background.get_quantiles(draw_stratified(0, range(5), 25, 4))
    for i, t in list_steps([5] * 3):
        step_model = LastStepModel(model, x[None, i, :t])
        step = x[None, i, t].clone().requires_grad_()
        baselines = sampled_baselines[t] if name == "gradshap" else background.series.values.mean((0, 1))
        baselines = baselines.where(measured[i, t], step).detach()
        np.random.seed(np.random.SeedSequence(0).generate_state(1))
        if name == "gradshap":
            expected = attr.GradientShap(step_model).attribute(step, baselines, n_samples=25)
        elif name == "ig":
            expected = attr.IntegratedGradients(step_model).attribute(step, baselines, n_steps=25)
        else:
            expected = attr.DeepLift(step_model).attribute(step, baselines)
        assert_close(scores[i, t], expected[0].detach())


def test_multiclass_ig_is_complete_for_predicted_class(inputs):
    x, _, background = inputs
    model = make_recurrent_model(output_count=3)
    explainer = fitlight.IntegratedGradients(model, background, task="multiclass", output="logits", path_steps=400)
    baseline = x.clone()
    baseline[:, -1] = background.series.values.mean((0, 1))
    prediction = model(x).softmax(-1).detach()
    change = prediction - model(baseline).softmax(-1).detach()
    assert_close(explainer.attribute(x, measured="all")[:, -1].sum(-1), change[range(3), prediction.argmax(-1)], 3e-3)


def test_non_differentiable_model_is_rejected(inputs):
    x, _, background = inputs
    explainer = fitlight.IntegratedGradients(lambda x: x[:, -1, :1].detach().numpy(), background, **BINARY_LOGITS)
    with pytest.raises(fitlight.FitlightError, match="ig could not differentiate the model"):
        explainer.attribute(x, measured="all")


def test_gradshap_preserves_global_random_state(inputs):
    x, _, background = inputs
    explainer = fitlight.GradientSHAP(make_recurrent_model(), background, **BINARY_LOGITS)
    numpy_state = np.random.get_state()[1].copy()
    torch_state = torch.get_rng_state()
    explainer.attribute(x, measured="all")
    assert (np.random.get_state()[1] == numpy_state).all()
    assert (torch.get_rng_state() == torch_state).all()
