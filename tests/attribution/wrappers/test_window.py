"""Models that are wrapped in a `Window`."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from fitlight import Window
from tests.support import model_zoo
from tests.support.helpers import assert_close, make_binary_fit, make_random_generator
from tests.support.user_models import REGRESSION_TASK, assert_matches_algorithm_1, explain_with_occlusion


@pytest.fixture
def x():
    return torch.randn(8, 10, 4)


@pytest.mark.parametrize("pad", ["first", -1.0])
def test_scikit_learn_model_on_flat_numpy_windows_matches_algorithm_1(pad):
    windows = np.random.default_rng(0).normal(size=(200, 12))
    classifier = LogisticRegression().fit(windows, windows[:, [1, 6, 8]].sum(1) > 0)
    input_formats = set()

    def compute_reference_logits(x):
        padding = x[:, [0, 0]] if pad == "first" else torch.full_like(x[:, [0, 0]], pad)
        rows = torch.cat([padding, x], 1)[:, -3:].flatten(1).numpy()
        return torch.tensor(classifier.decision_function(rows))[:, None]

    def predict_probabilities(rows):
        input_formats.add((type(rows), rows.shape[1:]))
        return classifier.predict_proba(rows)

    model = Window(predict_probabilities, 3, pad, flatten=True, numpy=True)
    assert_matches_algorithm_1(model, compute_reference_logits, output="probabilities")
    assert input_formats == {(np.ndarray, (12,))}


def test_window_receives_at_most_size_steps_after_validation():
    window = Window(lambda x: x.sum((1, 2)), 3)
    explainer = make_binary_fit(window, make_random_generator())
    x = torch.randn(2, 40, 4)
    explainer.attribute(x, measured="all")
    input_lengths = []
    window.register_forward_pre_hook(lambda _, inputs: input_lengths.append(inputs[0].shape[1]))
    explainer.attribute(x, measured="all")
    assert max(input_lengths) == 3


def test_constant_padding_is_unmeasured_in_the_mask_argument():
    calls = []

    def record_inputs(x, mask):
        calls.append((x.flatten().tolist(), mask.flatten().tolist()))
        return x[:, -1]

    Window(record_inputs, 3, pad=-9)(torch.ones(1, 1, 1), torch.ones(1, 1, 1))
    assert calls[-1] == ([-9, -9, 1], [0, 0, 1])


@pytest.mark.parametrize("output_shape", [(6, 3), (4, 1), (6, 1), (1, 6), (2, 6, 2)])
def test_every_horizon_and_channel_of_a_forecast_is_explained(output_shape, x):
    net = nn.Sequential(nn.Flatten(), nn.Linear(24, np.prod(output_shape)), nn.Unflatten(1, output_shape))
    explanation = explain_with_occlusion(Window(net, 6), x, **REGRESSION_TASK)
    assert_close(explanation.prediction[:, -1], net(x[:, -6:]).flatten(1))
    assert_close(explanation.output_scores[:, -1], ((x[:, -1] - x[:, -2])[..., None] * net[1].weight[:, -4:].T).abs())


def test_last_output_of_a_per_step_model_is_used(x):
    net = model_zoo.TCN().eval()
    assert_close(explain_with_occlusion(Window(net, 6), x).prediction[:, -1], net(x[:, -6:])[:, -1].sigmoid())
