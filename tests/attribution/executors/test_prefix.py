"""Functions of a prefix: their output layouts, and the validation that refuses them."""

import pytest
import torch
from torch import nn

import fitlight
from fitlight import FitlightError
from tests.support import model_zoo
from tests.support.helpers import assert_close, make_binary_fit, make_random_generator, make_sparse_series
from tests.support.user_models import (
    REGRESSION_TASK,
    AttentionModel,
    assert_matches_algorithm_1,
    attribute_random_batch,
    explain_with_occlusion,
)

DEPENDENT_SERIES_MESSAGE = "depends on the others in its batch"
SMALL_BATCH_SHAPES = [(1, 7), (1, 1), (3, 1)]


@pytest.mark.parametrize(
    "reshape_output",
    [lambda y: y, lambda y: y[..., 0], torch.squeeze, lambda y: y[:, -1]],
    ids=["per_step", "no_output_axis", "squeezed", "last_step"],
)
def test_transformer_matches_algorithm_1_in_every_output_layout(reshape_output):
    model = AttentionModel().eval()
    assert_matches_algorithm_1(lambda x: reshape_output(model(x)), lambda x: model(x)[:, -1])


def test_non_causal_model_is_refused():
    with pytest.raises(FitlightError, match=r"looks ahead.*by_prefix"):
        attribute_random_batch(AttentionModel(is_causal=False).eval())


def test_non_causal_model_matches_algorithm_1_by_prefix():
    model = AttentionModel(is_causal=False).eval()
    assert_matches_algorithm_1(model, lambda x: model(x)[:, -1], by_prefix=True)


@pytest.mark.parametrize("step_count", [1, 2, 3, 10])
def test_horizon_axis_as_long_as_the_series_is_not_a_time_axis(step_count):
    x = torch.randn(8, step_count, 4)
    net = nn.Sequential(nn.Linear(4, 2 * step_count), nn.Unflatten(1, (step_count, 2)))
    explanation = explain_with_occlusion(lambda x: net(x[:, -1]), x, **REGRESSION_TASK)
    assert_close(explanation.prediction[:, -1], net(x[:, -1]).flatten(1))


def test_mask_argument_gives_the_same_scores_as_mask_columns():
    x, measured = make_sparse_series()
    generator = make_random_generator()
    model = fitlight.Recurrent(nn.GRU(8, 5, batch_first=True), nn.Linear(5, 1))
    expected = make_binary_fit(model, generator, reads_mask=True).attribute(x, measured=measured)
    explainer = make_binary_fit(lambda x, mask: model(torch.cat([x, mask], -1)), generator, reads_mask="argument")
    assert_close(explainer.attribute(x, measured=measured), expected, 1e-6)


def test_mask_argument_is_held_as_observed():
    x, measured = make_sparse_series()
    explainer = make_binary_fit(lambda x, mask: mask[:, -1].sum(-1), make_random_generator(), reads_mask="argument")
    assert explainer.attribute(x, measured=measured).abs().max() < 1e-6


def test_nondeterministic_model_is_refused():
    with pytest.raises(FitlightError, match="is dropout on"):
        attribute_random_batch(lambda x: nn.functional.dropout(x).sum((1, 2)))


@pytest.mark.parametrize("batch_shape", [(3, 7), *SMALL_BATCH_SHAPES])
def test_model_that_mixes_series_is_refused(batch_shape):
    explainer = make_binary_fit(lambda x: x[:, -1, 0].cumsum(0), make_random_generator())
    with pytest.raises(FitlightError, match=DEPENDENT_SERIES_MESSAGE):
        explainer.attribute(torch.randn(*batch_shape, 4), measured="all")


@pytest.mark.parametrize("batch_shape", SMALL_BATCH_SHAPES)
def test_model_is_validated_again_after_an_inconclusive_batch(batch_shape):
    explainer = make_binary_fit(lambda x: x[:, -1, 0] - x[:, -1, 0].mean(), make_random_generator())
    explainer.attribute(torch.zeros(*batch_shape, 4), measured="all")  # Identical series cannot reveal the fault.
    with pytest.raises(FitlightError, match=DEPENDENT_SERIES_MESSAGE):
        explainer.attribute(torch.randn(3, 7, 4), measured="all")


def test_time_major_model_is_refused_for_a_single_series():
    model = model_zoo.make_gru_model(lambda module, x: module.out(module.rnn(x)[0]), batch_first=False)
    with pytest.raises(FitlightError, match=DEPENDENT_SERIES_MESSAGE):
        explain_with_occlusion(model, torch.randn(1, 10, 4))
