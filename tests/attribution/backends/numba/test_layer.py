"""The Numba layer's results and memory accesses, over random sizes."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fitlight
from fitlight.attribution.backends.numba import layer
from tests.support.helpers import assert_close, make_numba_pass, make_paper_head
from tests.support.numba_checks import add_guard_pages, assert_loops_match_torch

RNN_FACTORIES = {"GRU": nn.GRU, "LSTM": nn.LSTM, "tanh": nn.RNN, "relu": partial(nn.RNN, nonlinearity="relu")}
HEAD_FACTORIES = {
    "paper": make_paper_head,
    "linear": nn.Linear,
    "deep": lambda hidden_size, output_count: nn.Sequential(
        nn.Linear(hidden_size, 5), nn.ReLU(inplace=True), nn.Linear(5, output_count)
    ),
}


@pytest.mark.parametrize("rnn_name", RNN_FACTORIES)
@given(
    hidden_size=st.sampled_from([1, 7, 16, 17, 40]),
    series_count=st.sampled_from([1, 2, 6, 7, 53]),
    draw_count=st.sampled_from([1, 3, 41]),
    dynamic_columns=st.sampled_from([[], [2], [0, 3], [0, 1, 2, 3]]),
    head_name=st.sampled_from(list(HEAD_FACTORIES)),
    layer_count=st.integers(1, 2),
    has_bias=st.booleans(),
    has_encoder=st.booleans(),
)
def test_loops_match_torch_at_any_size(
    rnn_name, hidden_size, series_count, draw_count, dynamic_columns, head_name, layer_count, has_bias, has_encoder
):
    torch.manual_seed(0)
    input_size = 5 if has_encoder else 4
    rnn = RNN_FACTORIES[rnn_name](input_size, hidden_size, num_layers=layer_count, bias=has_bias, batch_first=True)
    initial_state = tuple(torch.randn(layer_count, hidden_size) for _ in range(2 if rnn_name == "LSTM" else 1))
    head = HEAD_FACTORIES[head_name](hidden_size, 3)
    model = fitlight.Recurrent(rnn, head, nn.Linear(4, 5) if has_encoder else None, initial_state).eval()
    assert_loops_match_torch(model, torch.randn(series_count, 3, 4), dynamic_columns, draw_count)


@pytest.mark.parametrize("align_to_end", [False, True])
@pytest.mark.parametrize("rnn_name", RNN_FACTORIES)
@given(
    hidden_size=st.integers(1, 50),
    series_count=st.integers(1, 60),
    step_count=st.integers(1, 4),
    column_count=st.integers(1, 9),
    draw_count=st.integers(1, 55),
    data=st.data(),
)
def test_loops_stay_within_array_bounds(
    rnn_name, align_to_end, hidden_size, series_count, step_count, column_count, draw_count, data
):
    torch.manual_seed(0)
    dynamic_columns = sorted(data.draw(st.sets(st.integers(0, column_count - 1))))
    head = HEAD_FACTORIES[data.draw(st.sampled_from(list(HEAD_FACTORIES)))](hidden_size, data.draw(st.integers(1, 7)))
    rnn = RNN_FACTORIES[rnn_name](column_count, hidden_size, num_layers=data.draw(st.integers(1, 2)))
    model = fitlight.Recurrent(rnn, head).eval()
    x = torch.randn(series_count, step_count, column_count)
    values = torch.randn(series_count * step_count, draw_count, len(dynamic_columns))
    steps, series = torch.ones(step_count, series_count).nonzero().T

    def run_loops():
        cached_pass = make_numba_pass(model, x, dynamic_columns)
        rollout_outputs = cached_pass.run_rollout(series, steps, x[series][:, None])
        return cached_pass.outputs, cached_pass.evaluate_step(series, steps, values), rollout_outputs

    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        expected = run_loops()
        patch.setattr(layer, "call_loop", add_guard_pages(layer.call_loop, align_to_end))
        assert_close(run_loops(), expected, 0)
