"""Properties of FIT's scores that hold for any implementation."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

import fitlight
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_fixed_generator,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)
from tests.support.reference_methods import make_standard_normal_generator


def test_scores_match_paper_toy_example():
    """Check appendix A.2: y = 2 x1 + 0 x2 + noise. x1 goes from 0 to 1, and explains the whole shift C = 2² / 2."""
    x = torch.tensor([[[0.0, 0.3], [1.0, -2.0]]])
    generator = fitlight.fit_generator(x, measured="all", kind="carry_forward")
    explainer = fitlight.FIT(
        lambda x: 2 * x[:, -1, 0], generator, task="regression", output="values", reference="previous"
    )
    result = explainer.explain(x, measured="all")
    assert result.scores.tolist() == [[[0, 0], [2, 0]]]
    assert result.shift.tolist() == [[0, 2]]


def test_subset_of_all_features_scores_whole_shift():
    x, measured = make_sparse_series()
    measured[..., 0] = True
    explainer = make_binary_fit(
        make_recurrent_model(), make_random_generator(), reference="previous", subsets={"all": [0, 1, 2, 3]}
    )
    result = explainer.explain(x, measured=measured)
    current = result.prediction[:, 1:, 0].double()
    previous = result.prediction[:, :-1, 0].double()
    expected_shift = current * (current / previous).log() + (1 - current) * ((1 - current) / (1 - previous)).log()
    assert expected_shift.max() > 0.01
    assert_close(result.shift[:, 1:], expected_shift)
    assert_close(result.subset_scores[..., 0], result.shift, 0)


def test_ignored_independent_feature_scores_near_zero_with_trained_generator():
    x = torch.randn(1000, 12, 3)
    generator = fitlight.fit_generator(x, measured="all", max_epochs=12, hidden_size=8, learning_rate=0.02)
    explainer = make_binary_fit(lambda x: 2 * x[:, -1, 0] - x[:, :, 1].mean(1), generator)
    scores = explainer.attribute(x[:40], measured="all")
    assert scores[..., 2].abs().mean() < 0.05 * scores[..., 0].mean()


def explain_drift(reference):
    """Explain a model that accumulates the unmeasured feature 0, and ignores the measured feature 1."""
    x = torch.randn(2, 4, 2)
    explainer = make_binary_fit(lambda x: x[:, :, 0].sum(1), make_standard_normal_generator(2), reference=reference)
    return explainer.explain(x, measured=torch.tensor([False, True]).expand(2, 4, 2))


def test_expected_reference_attributes_drift_to_no_feature():
    assert explain_drift("expected").scores.abs().max() < 1e-6


def test_previous_reference_attributes_drift_to_ignored_feature():
    result = explain_drift("previous")
    assert result.shift[:, 1:].min() > 0
    assert_close(result.scores[..., 1], result.shift)


def test_mixture_scores_converge_to_closed_form():
    """Use a probit model, for which E Φ(w·x) = Φ(w·μ / √(1 + wᵀΣw)). x0 is informative about the component."""
    means = torch.tensor([[-1.5, -1.0], [1.5, 2.0]])
    weights = torch.tensor([0.8, 0.2])
    generator = make_fixed_generator(means, torch.zeros(2, 0, 2), torch.ones(2, 2), weights.tolist())
    x = torch.tensor([[[1.0, 1.2]]])
    normal = Normal(0, 1)
    explainer = fitlight.FIT(lambda x: normal.cdf(x[:, -1, 1]), generator, task="binary", output="probabilities")
    result = explainer.explain(x, measured="all", n_samples=20_000)
    component_risks = normal.cdf(means[:, 1] / math.sqrt(2))
    conditional = (weights.log() + normal.log_prob(1 - means[:, 0])).softmax(0) @ component_risks
    prediction = normal.cdf(x[0, 0, 1])
    expected = weights @ component_risks
    score = prediction * (conditional / expected).log() + (1 - prediction) * ((1 - conditional) / (1 - expected)).log()
    assert_close(result.expected_prediction[0, 0, 0], expected, 2e-3)
    assert_close(result.direction[0, 0, :, 0], torch.stack([conditional, prediction]) - expected, 2e-3)
    assert_close(result.scores[0, 0, 0], score, 5e-3)


@pytest.mark.parametrize("generator_kind", ["mixture", "latent", "carry_forward", "mean"])
def test_scores_are_causal(generator_kind):
    x, measured = make_sparse_series()
    other_x, other_measured = make_sparse_series()
    other_x[:, :3] = x[:, :3]
    other_measured[:, :3] = measured[:, :3]
    explainer = make_binary_fit(make_recurrent_model(), make_random_generator(kind=generator_kind))
    scores = explainer.attribute(x, measured=measured)
    other_scores = explainer.attribute(other_x, measured=other_measured)
    assert_close(other_scores[:, :3], scores[:, :3])
    assert_close(explainer.attribute(x[:, :3], measured=measured[:, :3]), scores[:, :3])
    assert (other_scores[:, 3:] - scores[:, 3:]).abs().max() > 1e-3


def explain_saturated_logits(task, logit, generator_kind):
    """Explain a model whose logit alternates between −`logit` and +`logit`."""

    def predict_logits(x):
        return x[:, -1, :1] * torch.tensor([1, 0]) if task == "multiclass" else x[:, -1, :1]

    explainer = fitlight.FIT(
        predict_logits, make_random_generator(feature_count=2, kind=generator_kind), task=task, output="logits"
    )
    return explainer.explain(torch.tensor([[[-logit, 0.0], [logit, 1.0], [-logit, 2.0]]]), measured="all")


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("logit", [50.0, 5000.0])
def test_saturated_logits_give_exact_scores(task, logit):
    # From logit −s to +s, the KL divergence is s tanh(s / 2), which rounds to s.
    scores = explain_saturated_logits(task, logit, "carry_forward").scores
    assert_close(scores[0], torch.tensor([[0, 0], [logit, 0], [logit, 0]]))


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("logit", [50.0, 5000.0])
def test_saturated_logits_give_finite_sampled_scores(task, logit):
    result = explain_saturated_logits(task, logit, "mixture")
    assert result.scores.isfinite().all()
    assert result.direction.isfinite().all()


def test_probabilities_of_zero_and_one_are_clamped():
    generator = make_random_generator(feature_count=1, kind="carry_forward")
    explainer = fitlight.FIT(lambda x: x[:, -1], generator, task="binary", output="probabilities")
    scores = explainer.attribute(torch.tensor([[[0.0], [1.0]]]), measured="all")
    assert_close(scores[0, 1, 0], torch.tensor(-math.log(1e-7)), 1e-4)


@pytest.mark.parametrize(("task", "output_count"), [("binary", 1), ("multiclass", 3), ("multilabel", 3)])
def test_probabilities_and_logits_give_equal_scores(task, output_count):
    x, measured = make_sparse_series()
    model = make_recurrent_model(output_count=output_count)
    generator = make_random_generator()

    def predict_probabilities(x):
        return model(x).softmax(-1) if task == "multiclass" else model(x).sigmoid()

    explainer = fitlight.FIT(predict_probabilities, generator, task=task, output="probabilities")
    result = explainer.explain(x, measured=measured)
    expected = fitlight.FIT(model, generator, task=task, output="logits").attribute(x, measured=measured)
    assert_close(result.scores, expected)
    if task == "multilabel":
        assert_close(result.output_scores.sum(-1), result.scores)


def test_regression_scores_use_predicted_variance():
    generator = make_random_generator(feature_count=2, kind="carry_forward")
    explainer = fitlight.FIT(lambda x: x[:, -1], generator, task="regression", output="values", variance="predicted")
    scores = explainer.attribute(torch.tensor([[[0.0, 1.0], [3.0, 4.0]]]), measured="all")
    prediction = Normal(3, 2)
    losses = torch.stack([kl_divergence(prediction, conditional) for conditional in (Normal(3, 1), Normal(0, 2))])
    assert_close(scores[0, 1], kl_divergence(prediction, Normal(0, 1)) - losses)


def test_normalize_applies_the_authors_sigmoid():
    x, measured = make_sparse_series()
    explainer = make_binary_fit(make_recurrent_model(), make_random_generator())
    scores = explainer.attribute(x, measured=measured)
    assert_close(explainer.attribute(x, measured=measured, normalize=True), 2 / (1 + (-5 * scores).exp()) - 1)


@pytest.fixture(scope="module")
def single_step():
    """One explained step, where feature 1 is unmeasured and features 2 and 3 are context, and the model's inputs."""
    torch.manual_seed(0)
    x, measured = make_sparse_series(1, 1)
    measured[0, 0] = torch.tensor([True, False, True, True])
    model_inputs = []

    def predict_logits(x):
        model_inputs.append(x[:, 0].clone())
        return x[:, -1].sum(-1)

    explainer = make_binary_fit(predict_logits, make_random_generator(context=[3]), context=["x2"])
    result = explainer.explain(x, measured=measured, n_samples=10)
    return SimpleNamespace(values=x[0, 0], result=result, model_inputs=torch.cat(model_inputs))


def test_unmeasured_values_and_context_are_never_resampled(single_step):
    assert (single_step.model_inputs[:, 1:] == single_step.values[1:]).all()
    assert len(single_step.model_inputs[:, 0].unique()) == 1 + 10  # The observed value, and the draws of q_∅.


def test_unmeasured_values_and_context_score_zero(single_step):
    result = single_step.result
    assert result.scores[0, 0, 0] > 0
    assert not result.scores[..., 1:].any()
    assert not result.direction[..., 1:, :].any()


@pytest.mark.parametrize("generator_kind", ["mixture", "latent", "mean"])
def test_counterfactuals_keep_discrete_features_valid(generator_kind):
    one_hot = F.one_hot(torch.randint(3, (30, 6))).float()
    continuous = torch.randn(30, 6, 1)
    binary = torch.randint(2, (30, 6, 1)) * 1.7 - 0.4
    x = torch.cat([continuous, binary, torch.randint(4, (30, 6, 1)), one_hot], -1)
    recorded_inputs = []

    def predict_logits(window):
        recorded_inputs.append(window[:, -1].clone())
        return window[:, -1, 0]

    explainer = make_binary_fit(fitlight.Window(predict_logits, 1), make_random_generator(x, kind=generator_kind))
    explainer.explain(x[:5], measured="all", subsets=[[3, 4]])
    model_inputs = torch.cat(recorded_inputs)
    for column in range(1, 6):
        assert model_inputs[:, column].unique().tolist() == x[..., column].unique().tolist()
    assert (model_inputs[:, 3:].sum(-1) == 1).all()
    assert not torch.isin(model_inputs[:, 0], continuous).all()


@pytest.fixture(scope="module")
def scored_batch():
    """Series of unequal lengths with one binary feature, their explainer and their scores."""
    torch.manual_seed(0)
    x, measured = make_sparse_series(23, 9)
    x[..., 1] = (x[..., 1] > 0).float()
    lengths = torch.randint(1, 10, [23])
    explainer = make_binary_fit(make_recurrent_model(), make_random_generator(x))
    return x, measured, lengths, explainer, explainer.attribute(x, measured=measured, lengths=lengths)


def test_scores_are_independent_of_series_order_and_padding(scored_batch):
    x, measured, lengths, explainer, expected = scored_batch
    order = torch.randperm(23)
    padded = x.where((torch.arange(9) < lengths[:, None])[..., None], torch.nan)
    scores = explainer.attribute(padded[order], measured=measured[order], lengths=lengths[order], memory_mb=0.3)
    assert_close(scores, expected[order])


def test_scores_are_independent_of_other_series(scored_batch):
    x, measured, lengths, explainer, expected = scored_batch
    for i, length in enumerate(lengths):
        scores = explainer.attribute(x[i, None, :length], measured=measured[i, None, :length])
        assert_close(scores[0], expected[i, :length])
        assert expected[i, length:].isnan().all()


def test_scores_depend_on_seed(scored_batch):
    x, measured, lengths, explainer, scores = scored_batch
    assert not torch.allclose(
        explainer.attribute(x, measured=measured, lengths=lengths, seed=1), scores, equal_nan=True
    )
