"""FIT's scores on every execution path, compared with the literal algorithm on the same draws."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fitlight
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_paper_head,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)
from tests.support.oracle import run_algorithm_1

LENGTHS = [5, 1, 3]
SUBSETS = [[0, 2], [1, 2, 3], [0, 1, 2, 3]]


def assert_matches_oracle(model, generator, task="binary", wrapped_model=None, **options):
    """Compare FIT's scores and directions for `wrapped_model`, or else `model`, with the oracle's for `model`."""
    x, measured = make_sparse_series(3, 5)
    options.setdefault("n_samples", 10)
    output = "values" if task == "regression" else "logits"
    explainer = fitlight.FIT(wrapped_model or model, generator, task=task, output=output, subsets=SUBSETS, **options)
    result = explainer.explain(x, measured=measured, lengths=LENGTHS)
    options.pop("memory_mb", None)
    expected_scores, expected_directions = run_algorithm_1(
        model, generator, x, measured, LENGTHS, [[0], [1], [2], [3], *SUBSETS], task, **options
    )
    assert expected_directions.nan_to_num().abs().max() > 0.001
    tolerance = float((1e-3 * expected_scores.nan_to_num().abs().max()).clamp(1e-6, 1e-5))
    assert_close(result.scores, expected_scores[..., :4], tolerance)
    assert_close(result.subset_scores, expected_scores[..., 4:], tolerance)
    assert_close(result.direction, expected_directions[:, :, :4])


@pytest.mark.parametrize("reference", ["expected", "previous"])
@pytest.mark.parametrize(
    ("rnn_class", "settings"),
    [
        (nn.GRU, {}),
        (nn.LSTM, {}),
        (nn.GRU, {"num_layers": 3, "dropout": 0.5}),
        (nn.LSTM, {"num_layers": 2, "batch_first": False}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 3}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_architecture_matches_oracle(rnn_class, settings, reference):
    assert_matches_oracle(make_recurrent_model(rnn_class, **settings), make_random_generator(), reference=reference)


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_task_matches_oracle(task):
    assert_matches_oracle(make_recurrent_model(output_count=3), make_random_generator(), task)


@pytest.mark.parametrize("generator_kind", ["latent", "carry_forward", "mean"])
def test_generator_kind_matches_oracle(generator_kind):
    assert_matches_oracle(make_recurrent_model(), make_random_generator(kind=generator_kind))


@pytest.mark.parametrize("n_samples", [1, 3, 16])
def test_draw_count_matches_oracle(n_samples):
    assert_matches_oracle(make_recurrent_model(), make_random_generator(), n_samples=n_samples, seed=7)


@pytest.mark.parametrize("context", [(), (1,)])
def test_model_with_encoder_and_initial_state_matches_oracle(context):
    initial_state = torch.randn(2, 1, 7), torch.randn(2, 7)
    head = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1))
    model = fitlight.Recurrent(nn.LSTM(6, 7, 2), head, nn.Sequential(nn.Linear(4, 6), nn.Tanh()), initial_state)
    for weight in model.parameters():
        nn.init.normal_(weight)
    assert_matches_oracle(model, make_random_generator(context=context))


@pytest.mark.parametrize("context", [(), (1,)])
def test_generator_context_matches_oracle(context):
    assert_matches_oracle(make_recurrent_model(), make_random_generator(context=context))


def test_head_with_positive_batch_norm_scales_matches_oracle():
    head = make_paper_head(7, 1)
    head[0].weight.data.abs_()
    assert_matches_oracle(fitlight.Recurrent(nn.GRU(4, 7), head).eval(), make_random_generator())


@pytest.mark.parametrize("memory_mb", [512, 0.02, 0.0001])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_memory_budget_matches_oracle(is_opaque, memory_mb):
    model = make_recurrent_model()
    wrapped_model = (lambda prefix: model(prefix).numpy()[:, 0]) if is_opaque else model
    assert_matches_oracle(model, make_random_generator(), wrapped_model=wrapped_model, memory_mb=memory_mb)


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.floats(0, 1), st.integers(0, 99))
def test_random_shapes_masks_and_lengths_match_oracle(series_count, step_count, feature_count, measured_fraction, seed):
    torch.manual_seed(seed)
    x, measured = make_sparse_series(series_count, step_count, feature_count, measured_fraction)
    lengths = torch.randint(1, step_count + 1, [series_count])
    model = make_recurrent_model(feature_count=feature_count)
    generator = make_random_generator(feature_count=feature_count)
    singletons = [[feature] for feature in range(feature_count)]
    expected, _ = run_algorithm_1(model, generator, x, measured, lengths, singletons, n_samples=4)
    explainer = make_binary_fit(model, generator, n_samples=4)
    assert_close(explainer.attribute(x, measured=measured, lengths=lengths), expected)
