"""Calling a user's model, finding its prediction, and diagnosing its failures."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import fitlight
from fitlight import FitlightError, Window
from fitlight.attribution.inference.caller import compute_max_difference
from fitlight.runs.user_model import UserModel
from tests.support import model_zoo
from tests.support.helpers import assert_close
from tests.support.user_models import BINARY_TASK, attribute_random_batch, explain_with_occlusion

NamedOutputs = namedtuple("NamedOutputs", ["embedding", "logits"])


class UnresolvedAnnotationModel(nn.Module):
    """A model whose annotations use a name that is undefined at run time."""

    def __init__(self, width: OnlyForTypeCheckers):  # noqa: F821
        super().__init__()
        self.head = nn.Linear(width, 1)

    def forward(self, x: OnlyForTypeCheckers):  # noqa: F821
        return self.head(x[:, -1])


@pytest.fixture
def x():
    return torch.randn(8, 10, 4)


@pytest.mark.parametrize(
    "pack_outputs",
    [
        lambda logits, h: {"logits": logits},
        lambda logits, h: {"risk": logits, "loss": logits.sum(), "name": "risk"},
        lambda logits, h: OrderedDict(loss=None, hidden_states=h[-1], logits=logits),
        lambda logits, h: (logits, h),  # With three layers, h has as many rows as the probe has series.
        lambda logits, h: [logits.sum(), logits, (h, h)],
        lambda logits, h: (logits, list(h)),
        lambda logits, h: NamedOutputs(h[-1], logits),
    ],
)
@pytest.mark.parametrize("is_windowed", [False, True])
def test_unambiguous_prediction_is_selected_from_a_container(pack_outputs, is_windowed, x):
    def run_model(module, x):
        outputs, h = module.rnn(x)
        return pack_outputs(module.out(outputs[:, -1]), h)

    model = model_zoo.make_gru_model(run_model, num_layers=3)
    expected = model.out(model.rnn(x)[0]).sigmoid()
    prediction = explain_with_occlusion(Window(model, 10) if is_windowed else model, x).prediction
    unpadded_steps = slice(-1 if is_windowed else 0, None)
    assert_close(prediction[:, unpadded_steps], expected[:, unpadded_steps])


def test_ambiguous_prediction_is_refused(x):
    with pytest.raises(FitlightError, match=r"'death': \[3, 1\], 'sepsis': \[3, 1\].*Adapter"):
        explain_with_occlusion(lambda x: {"death": x[:, -1, :1], "sepsis": x[:, -1, 1:2]}, x)


@pytest.mark.parametrize(
    "pack_outputs",
    [
        lambda mean, hidden: {"regression_outputs": (mean, mean.exp()), "features": hidden},
        lambda mean, hidden: ((mean, mean.exp()), hidden),
        lambda mean, hidden: (torch.distributions.Normal(mean, 1), hidden),
        lambda mean, hidden: {"heads": {"lactate": mean}, "features": hidden},
        lambda mean, hidden: {"loss": mean.sum(), "last_hidden_state": hidden},
    ],
)
def test_hidden_state_is_never_the_prediction(pack_outputs, x):
    with pytest.raises(FitlightError, match="without one evident prediction"):
        explain_with_occlusion(lambda x: pack_outputs(x[:, -1, 0], x[:, -1]), x, task="regression", output="values")


def test_unresolved_annotations_are_accepted(x):
    net = UnresolvedAnnotationModel(4)
    torch.save(net.state_dict(), "weights.pt")
    config = UserModel(class_path=f"{__name__}.UnresolvedAnnotationModel", arguments={"width": 4})
    loaded_model = config._instantiate_model("weights.pt")
    assert_close(explain_with_occlusion(loaded_model, x).prediction[:, -1], net(x).sigmoid())


@pytest.mark.parametrize(
    ("model", "message", "absent_words"),
    [
        (nn.Linear(7, 1), "cannot be multiplied", ["Window", "transpose"]),
        (lambda x, statics: x, "missing 1 required positional argument: 'statics'", ["Window", "transpose"]),
        (nn.Sequential(nn.Flatten(), nn.Linear(24, 1)), "It accepts 6 steps, so wrap it in a Window", ["transpose"]),
        (nn.Conv1d(4, 1, 1), r"It accepts \[series, feature, time\]", ["Window"]),
    ],
)
def test_model_error_gives_only_applicable_advice(model, message, absent_words, x):
    with pytest.raises(FitlightError, match=message) as error_info:
        explain_with_occlusion(model, x)
    assert not any(word in str(error_info.value) for word in absent_words)


def test_model_that_accepts_only_the_full_length_gets_window_advice():
    with pytest.raises(FitlightError, match=r"failed on an input of shape .* accepts 7 steps.* Window"):
        attribute_random_batch(lambda x: x.flatten(1) @ torch.ones(28))


def test_index_error_suggests_declaring_a_categorical_feature():
    x = torch.cat([torch.randn(30, 8, 2), 2.0 * torch.randint(24, (30, 8, 1))], -1)
    embedding = nn.Embedding(47, 1)
    background = fitlight.Background(x, measured="all")
    explainer = fitlight.FO(lambda x: embedding(x[:, -1, 2].long()), background, **BINARY_TASK)
    with pytest.raises(FitlightError, match="declare that feature `categorical`"):
        explainer.attribute(x, measured="all")


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(("relative_error", "is_reported"), [(0.02, True), (1e-5, False)])
def test_difference_is_judged_on_the_scale_of_its_own_output(scale, relative_error, is_reported, x):
    expected = x * torch.tensor([scale, 1e8, 1, 1e-8])
    outputs = expected * torch.tensor([1 + relative_error, 1, 1, 1])
    assert bool(compute_max_difference(outputs, expected)) == is_reported


def test_nan_does_not_hide_a_difference():
    expected = torch.tensor([[torch.nan], [1.0]])
    assert compute_max_difference(expected.clone(), expected) == 0
    assert compute_max_difference(expected + 1, expected) == 1
    assert compute_max_difference(expected.nan_to_num(), expected) == torch.inf


@pytest.mark.parametrize("is_windowed", [False, True])
def test_float64_input_reaches_the_model_unrounded(is_windowed):
    x = np.array([36.7, 37.6, 37.6 + 1e-9])[None, :, None].repeat(4, 0)
    adapter = fitlight.Adapter(None, lambda _, x, measured: np.where(x[:, -1, 0] > 37.6, 0.3, 0.1), numpy=True)
    explanation = explain_with_occlusion(Window(adapter, 2) if is_windowed else adapter, x, output="probabilities")
    assert explanation.prediction[0, :, 0].tolist() == pytest.approx([0.1, 0.1, 0.3])


class SteppedCell:
    """A `Stateful` object that hides a float32 module."""

    def __init__(self):
        self.cell = nn.GRUCell(4, 3)

    def initial_state(self, count):
        return torch.zeros(count, 3)

    def step(self, x, state):
        state = self.cell(x, state)
        return state.sum(1), state


@pytest.mark.parametrize(
    "wrap_module",
    [
        lambda net: net,
        lambda net: lambda x: net(x),
        lambda net: lambda x: net(x.sub_(1)),
        lambda net: Window(lambda x: net(torch.from_numpy(x)), 2, numpy=True),
        lambda _: SteppedCell(),
    ],
    ids=["module", "function", "in_place", "numpy_window", "stateful"],
)
def test_float32_model_accepts_float64_inputs_and_backgrounds(wrap_module, x):
    model = wrap_module(model_zoo.make_gru_model(lambda module, x: module.out(module.rnn(x)[0])))

    def attribute_change(background, inputs):
        why = fitlight.Why(model, fitlight.Background(background, measured="all"), **BINARY_TASK)
        return why.explain(inputs[:2], measured="all", start=7).value

    doubles = x.double().numpy()
    expected = attribute_change(x, x)
    assert_close(attribute_change(doubles, doubles), expected)
    assert_close(attribute_change(doubles, x), expected)
