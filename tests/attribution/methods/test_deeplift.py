"""DeepLift inside recurrent networks and through products."""

import pytest
import torch
from torch import nn

import fitlight
from tests.support.helpers import assert_close


class LastOutput(nn.Module):
    """A sharp recurrent model with a linear head, on which gradient × input is far from complete."""

    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn
        self.head = nn.Linear((rnn.proj_size or rnn.hidden_size) * (1 + rnn.bidirectional), 1)
        for parameter in self.parameters():
            parameter.data *= 4

    def forward(self, x):
        if self.rnn.batch_first:
            return self.head(self.rnn(x)[0][:, -1])
        return self.head(self.rnn(x.transpose(0, 1))[0][-1])


def explain_last_step(model, x, **settings):
    """Return the last step's scores, and the change of its risk from the mean baseline by the model itself."""
    explainer = fitlight.DeepLift(
        model, fitlight.Background(x, measured="all"), task="binary", output="logits", **settings
    )
    baseline = x.clone()
    baseline[:, -1] = x.mean((0, 1))
    with torch.no_grad():
        change = (model(x).sigmoid() - model(baseline).sigmoid()).flatten()
    return explainer.attribute(x, measured="all")[:, -1], change


@pytest.mark.parametrize("by_prefix", [False, True])
@pytest.mark.parametrize(
    ("rnn_class", "settings"),
    [
        (nn.GRU, {"batch_first": True}),
        (nn.GRU, {"num_layers": 2, "bias": False}),
        (nn.LSTM, {"num_layers": 2, "batch_first": True}),
        (nn.LSTM, {"proj_size": 3}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.RNN, {}),
    ],
)
def test_scores_of_a_recurrent_model_are_complete(rnn_class, settings, by_prefix):
    scores, change = explain_last_step(
        LastOutput(rnn_class(3, 6, **settings)), torch.randn(8, 5, 3), by_prefix=by_prefix
    )
    assert change.abs().max() > 0.01
    assert_close(scores.sum(1), change, 1e-4)


def test_factors_of_a_product_get_their_shapley_values():
    background = fitlight.Background(torch.tensor([[[1.0, 1.0]], [[-1.0, 3.0]]]), measured="all")
    explainer = fitlight.DeepLift(lambda x: x[:, -1, 0] * x[:, -1, 1], background, task="regression", output="values")
    scores = explainer.attribute(torch.tensor([[[2.0, 3.0]]]), measured="all")
    assert_close(scores[0, 0], torch.tensor([5.0, 1.0]))


def test_bidirectional_model_is_rejected():
    with pytest.raises(fitlight.FitlightError, match="deeplift's scores miss the change"):
        explain_last_step(LastOutput(nn.GRU(3, 6, bidirectional=True)), torch.randn(8, 5, 3), by_prefix=True)
