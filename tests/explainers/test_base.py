"""`attribute` and `explain` on tensors: accepted inputs and their validation."""

import pytest
import torch

import fitlight
from fitlight import FitlightError
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)

X = torch.linspace(-1, 1, 24).view(2, 3, 4)


@pytest.fixture(scope="module")
def generator():
    torch.manual_seed(0)
    return make_random_generator()


def test_numpy_arrays_give_same_scores_as_tensors(generator):
    x, measured = make_sparse_series()
    model = make_recurrent_model()
    expected = make_binary_fit(model, generator).attribute(x, measured=measured)
    actual = make_binary_fit(model, generator).attribute(x.double().numpy(), measured=measured.numpy())
    assert_close(actual, expected, 0)


def test_float64_model_gives_same_scores_as_float32(generator):
    x, measured = make_sparse_series()
    model = make_recurrent_model()
    expected = make_binary_fit(model, generator).attribute(x, measured=measured)
    assert_close(make_binary_fit(model.double(), generator).attribute(x, measured=measured), expected)


@pytest.fixture(scope="module")
def named_explainer(generator):
    torch.manual_seed(0)
    return make_binary_fit(make_recurrent_model(), generator, feature_names=list("abcd"))


@pytest.fixture(scope="module")
def subset_result(named_explainer):
    return named_explainer.explain(X, measured="all", subsets=[["c"], ["a", 3]])


def test_subsets_are_named_after_their_features(subset_result):
    assert subset_result.subset == ["c", "a+d"]


def test_singleton_subset_score_equals_feature_score(subset_result):
    assert_close(subset_result.subset_scores[..., 0], subset_result.scores[..., 2], 1e-6)


def test_attribute_returns_scores_of_named_subset(named_explainer, subset_result):
    scores = named_explainer.attribute(X, measured="all", subsets={"pair": ["d", "a"]})
    assert_close(scores[..., 0], subset_result.subset_scores[..., 1], 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[0]}, r"\[series, time, feature\]"),
        ({"x": X[..., :3]}, "3 features, but the generator was trained on 4"),
        ({"x": X.where(X < 0.99, torch.nan)}, "nan at series 1, step 2, feature 3"),
        ({"x": X.where(X > -0.99, torch.inf)}, "inf at series 0, step 0, feature 0"),
        ({"measured": "some"}, "measured must be"),
        ({"measured": torch.ones_like(X)}, "must be boolean"),
        ({"measured": X[:1] > 0}, "shaped like x"),
        ({"lengths": [3, 4]}, "from 1 to 3"),
        ({"lengths": [3]}, "each of the 2 series"),
        ({"subsets": [["pulse"]]}, "'pulse', which is not one of the features"),
        ({"subsets": [0, 1]}, "must list columns"),
        ({"subsets": [[]]}, "empty"),
        ({"context": X}, "must list columns"),
        ({"feature_names": ["a"]}, "needs 4 different names"),
        ({"n_samples": 0}, "n_samples"),
        ({"reference": "last"}, "reference"),
    ],
)
def test_invalid_argument_is_rejected(generator, arguments, message):
    with pytest.raises(FitlightError, match=message):
        make_binary_fit(make_recurrent_model(), generator).attribute(**{"x": X, "measured": "all", **arguments})


@pytest.mark.parametrize(
    ("model", "task", "output", "message"),
    [
        (lambda x: x[:, -1, :1].log(), "binary", "logits", "NaN or infinity"),
        # This model is finite on X, and infinite only on counterfactual samples.
        (lambda x: (x[:, -1].abs().amax(-1) <= 1).log(), "binary", "logits", "NaN or infinity"),
        (lambda x: x[:, -1], "binary", "logits", "needs one output, but the model gives 4"),
        (lambda x: x[:, -1, :1], "multiclass", "logits", "an output per class"),
        (lambda x: x[:, -1, :1], "binary", "probabilities", "not probabilities"),
        (lambda x: x[:, -1].sigmoid(), "multiclass", "probabilities", "do not add up to 1"),
        (lambda x: x.flatten(1), "multilabel", "logits", "changes with the length"),
        (lambda x: x.sum(), "binary", "logits", r"must return \[2, outputs\]"),
        (lambda x: (x, x), "binary", "logits", "without one evident prediction"),
        (lambda x: x, "regression", "logits", "output must be values"),
        (lambda x: x, "survival", "logits", "task must be one of"),
        (make_recurrent_model(feature_count=5), "binary", "logits", "reads 5 features, but gets 4"),
    ],
)
def test_invalid_model_is_rejected(generator, model, task, output, message):
    with pytest.raises(FitlightError, match=message):
        fitlight.FIT(model, generator, task=task, output=output).attribute(X, measured="all")


def test_task_and_output_are_required(generator):
    with pytest.raises(TypeError, match="'task' and 'output'"):
        fitlight.FIT(make_recurrent_model(), generator)


def test_measured_is_required_for_tensors(generator):
    with pytest.raises(TypeError, match="measured"):
        make_binary_fit(make_recurrent_model(), generator).attribute(X)


def test_feature_names_must_match_generator():
    generator = fitlight.fit_generator(X, measured="all", feature_names=list("abcd"), kind="mean")
    with pytest.raises(FitlightError, match="other features, or in another order"):
        make_binary_fit(make_recurrent_model(), generator).attribute(X, measured="all", feature_names=list("bacd"))
