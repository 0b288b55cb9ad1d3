"""The comparison of a model's predictions with saved ones."""

import pytest
import torch
from torch import nn

import fitlight
from fitlight import FitlightError
from tests.support import model_zoo
from tests.support.helpers import make_explainer
from tests.support.user_models import REGRESSION_TASK

SERIES_LENGTHS = torch.tensor([10, 4] * 4)


@pytest.fixture(scope="module")
def tcn_case():
    """Return an explainer of a TCN, its inputs, and its [series, time, output] logits."""
    torch.manual_seed(0)
    x = torch.randn(8, 10, 4)
    net = model_zoo.TCN().eval()
    return make_explainer("occlusion", net, x), x, net(x)


@pytest.mark.parametrize(
    "convert_logits",
    [
        lambda logits: logits,
        lambda logits: logits.sigmoid()[..., 0],
        lambda logits: logits[range(8), SERIES_LENGTHS - 1],
        lambda logits: logits[range(8), SERIES_LENGTHS - 1, 0],
    ],
    ids=["logits", "probabilities", "last_step", "last_step_without_output_axis"],
)
def test_matching_predictions_are_accepted_in_every_layout(convert_logits, tcn_case):
    explainer, x, logits = tcn_case
    assert explainer.check_predictions(x, convert_logits(logits), measured="all", lengths=SERIES_LENGTHS) < 1e-5


def test_mismatch_error_names_the_series_and_step(tcn_case):
    explainer, x, logits = tcn_case
    with pytest.raises(FitlightError, match=r"does not reproduce .* for series \d at step \d .* feature order"):
        explainer.check_predictions(x.flip(2), logits, measured="all", lengths=SERIES_LENGTHS)


def test_output_axis_as_long_as_the_series_is_not_a_time_axis():
    x = torch.randn(8, 10, 4)
    net = nn.Linear(4, 10)
    explainer = fitlight.Occlusion(net, fitlight.Background(x, measured="all"), **REGRESSION_TASK)
    assert explainer.check_predictions(x, net(x[:, -1]), measured="all") < 1e-5


@pytest.mark.parametrize(
    "convert_logits",
    [lambda y: y, lambda y: y.softmax(-1), lambda y: y.softmax(-1)[..., 1], lambda y: y[:, -1].diff()],
    ids=["logits", "both_probabilities", "positive_probability", "last_log_odds"],
)
def test_predictions_of_two_logits_are_accepted_in_every_form(convert_logits):
    x = torch.randn(8, 10, 4)
    net = nn.Linear(4, 2)
    assert make_explainer("occlusion", net, x).check_predictions(x, convert_logits(net(x)), measured="all") < 1e-5


def test_negative_class_of_two_logits_is_not_their_prediction():
    x = torch.randn(8, 10, 4)
    net = nn.Linear(4, 2)
    with pytest.raises(FitlightError, match="does not reproduce"):
        make_explainer("occlusion", net, x).check_predictions(x, net(x).softmax(-1)[..., 0], measured="all")
