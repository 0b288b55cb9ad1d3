"""The checks that apply to every model type."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from fitlight import FitlightError, Recurrent, Window
from fitlight.attribution.executors.selection import create_executor
from fitlight.core.series import Series
from tests.support import model_zoo
from tests.support.user_models import explain_with_occlusion

PROBABILITY_MODELS = [
    (lambda: Window(lambda x: (2 * x[:, -1, :1]).sigmoid(), 1), "binary", "sigmoid"),
    (lambda: Recurrent(nn.GRU(4, 5), nn.Sequential(nn.Linear(5, 2), nn.Sigmoid())), "multilabel", "sigmoid"),
    (lambda: lambda x: x.softmax(-1)[:, -1, 1], "binary", "softmax"),
    (lambda: lambda x: x[:, -1].softmax(-1).numpy(), "multiclass", "softmax"),
]


@pytest.fixture
def x():
    return torch.randn(8, 10, 4)


@pytest.mark.parametrize(("create_model", "task", "activation"), PROBABILITY_MODELS)
def test_probabilities_declared_as_logits_are_refused(create_model, task, activation, x):
    with pytest.raises(FitlightError, match=f'ends in a {activation}.*output="probabilities"'):
        explain_with_occlusion(create_model(), x, task=task)


@pytest.mark.parametrize(("create_model", "task"), [case[:2] for case in PROBABILITY_MODELS])
def test_probabilities_declared_as_probabilities_are_accepted(create_model, task, x):
    assert explain_with_occlusion(create_model(), x, task=task, output="probabilities").scores.any()


def test_logits_between_0_and_1_are_accepted(x):
    assert explain_with_occlusion(lambda x: 0.2 + 0.5 * x[:, -1, 0].sigmoid(), x).scores.any()


def test_log_softmax_is_accepted_as_logits(x):
    assert explain_with_occlusion(lambda x: x[:, -1].log_softmax(-1), x, task="multiclass").scores.any()


@pytest.mark.parametrize("series_count", [1, 8])
def test_hidden_module_in_training_mode_is_refused_and_restored(series_count, x):
    net = model_zoo.ConvLSTM()
    original_state = copy.deepcopy(net.state_dict())
    with pytest.raises(FitlightError, match="BatchNorm1d is in training mode"):
        explain_with_occlusion(lambda x: net(x), x[:series_count])
    assert net.training
    assert all(value.equal(original_state[name]) for name, value in net.state_dict().items())


class StaleStateLSTM(nn.Module):
    """An LSTM that starts from the final state of its previous call, if the batch size is the same."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 2, batch_first=True)
        self.state = None

    def forward(self, x):
        outputs, self.state = self.lstm(x, self.state if self.state and self.state[0].shape[1] == len(x) else None)
        return outputs[:, -1]


def create_previous_input_model():
    """Return a model that adds a value from its previous call."""
    history = [0.0]

    def predict(x):
        history.append(float(x[-1, -1, 0]))
        return x[:, -1, 0] + history[-2]

    return predict


def shift_by_batch_mean(y):
    return y + 5e-4 * y.mean(0)


def validate_model(model):
    return create_executor(model, Series.from_arrays(torch.randn(4, 24, 4), "all"), False, False, True)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (StaleStateLSTM, "earlier calls"),
        (create_previous_input_model, "earlier calls"),
        (lambda: lambda x: nn.functional.dropout(x[:, -1], 0.01), "is dropout on"),
        (lambda: lambda x: x[:, -1, 0].numpy() + 1e-3 * np.random.randn(len(x)), "is dropout on"),
        (lambda: Recurrent(nn.GRU(4, 5), lambda h: nn.functional.dropout(h, 0.01)), "is dropout on"),
        (lambda: lambda x: shift_by_batch_mean(x[:, -1, 0]), "others in its batch"),
        (lambda: Window(lambda x: shift_by_batch_mean(x.sum((1, 2))), 3), "others in its batch"),
        (lambda: Recurrent(nn.GRU(4, 5), shift_by_batch_mean), "others in its batch"),
        (lambda: lambda x: x[:, -1, 0] / len(x), "others in its batch"),
        (lambda: lambda x: torch.stack([4e4 + x[:, -1, 0], 1e-4 * x[:, -1, 1].cumsum(0)], 1), "others in its batch"),
        (lambda: lambda x: x + (torch.arange(x.shape[1]) == 3)[:, None] * x[:, -1:], "looks ahead"),
        (lambda: lambda x: 1 / (1 + np.exp(-x.numpy()[:, -1, 0])), "not logits"),
        (lambda: Window(lambda x: np.where(x[:, 0] > 2, 0.3, 0.1), 2, flatten=True, numpy=True), "not logits"),
    ],
)
def test_faulty_model_is_refused_for_its_cause_at_every_seed(create_model, message):
    for seed in range(10):
        torch.manual_seed(seed)
        with pytest.raises(FitlightError, match=message):
            validate_model(create_model())


@pytest.mark.parametrize(
    "model",
    [
        lambda x: 0.5 + 0.01 * x.numpy()[:, -1, 0],
        lambda x: (0.5 + 0.1 * x[:, -1, 0].tanh()).numpy(),
        lambda x: x[:, -1, 0] + 0 * torch.rand(1),
        lambda x: (x[:, -1] - x.max()).log_softmax(-1),
    ],
    ids=["small_numpy_logits", "exported_torch_logits", "unused_random_numbers", "batch_dependent_rounding"],
)
def test_valid_model_is_accepted_at_every_seed(model):
    for seed in range(10):
        torch.manual_seed(seed)
        assert validate_model(model).model is model
