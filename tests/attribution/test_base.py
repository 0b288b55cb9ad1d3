"""How a method takes a user's recurrent model: validation of the wrapper, and absence of side effects."""

import pytest
import torch
from torch import nn

import fitlight
from fitlight import FitlightError
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)


class UserModel(nn.Module):
    def __init__(self, batch_first=True, returns_every_step=False):
        super().__init__()
        self.encoder = nn.Linear(4, 4)
        self.rnn = nn.GRU(4, 6, batch_first=batch_first)
        self.head = nn.Linear(6, 1)
        self.dropout = nn.Dropout()
        self.returns_every_step = returns_every_step

    def forward(self, x):
        states = self.dropout(self.rnn(self.encoder(x))[0])
        return self.head(states if self.returns_every_step else states.select(int(self.rnn.batch_first), -1))


@pytest.fixture(scope="module")
def generator():
    torch.manual_seed(0)
    return make_random_generator()


@pytest.mark.parametrize("returns_every_step", [False, True])
@pytest.mark.parametrize("batch_first", [True, False])
class TestCheckAgainst:
    @pytest.fixture
    def model(self, batch_first, returns_every_step):
        return UserModel(batch_first, returns_every_step)

    def test_equivalent_wrapper_is_accepted(self, model, generator):
        x, measured = make_sparse_series()
        wrapper = fitlight.Recurrent(model.rnn, model.head, encoder=model.encoder, check_against=model)
        assert make_binary_fit(wrapper, generator).attribute(x, measured=measured).shape == x.shape

    def test_missing_encoder_is_rejected_on_construction(self, model):
        with pytest.raises(FitlightError, match="differs from check_against"):
            fitlight.Recurrent(model.rnn, model.head, check_against=model)

    def test_different_encoder_is_rejected_on_first_batch(self, model, generator):
        x, measured = make_sparse_series()
        wrapper = fitlight.Recurrent(model.rnn, model.head, encoder=nn.Linear(4, 4), check_against=model)
        with pytest.raises(FitlightError, match="differs from check_against"):
            make_binary_fit(wrapper, generator).attribute(x, measured=measured)


def test_check_against_detects_quickly_decaying_initial_state():
    rnn = nn.GRU(4, 6, batch_first=True)
    head = nn.Linear(6, 1)
    initial_state = torch.ones(1, 1, 6)
    rnn.weight_hh_l0.data *= 0.1
    rnn.bias_ih_l0.data[6:12] = -3

    def run_model(x):
        return head(rnn(x, initial_state.repeat(1, len(x), 1))[0][:, -1])

    fitlight.Recurrent(rnn, head, initial_state=initial_state, check_against=run_model)
    with pytest.raises(FitlightError, match="initial_state"):
        fitlight.Recurrent(rnn, head, check_against=run_model)


def test_rnn_subclass_that_overrides_forward_is_rejected(generator):
    class DoublingGRU(nn.GRU):
        def forward(self, x, hidden):
            return super().forward(2 * x, hidden)

    with pytest.raises(FitlightError, match="own forward pass"):
        make_binary_fit(make_recurrent_model(DoublingGRU), generator).attribute(torch.randn(2, 3, 4), measured="all")


def test_bidirectional_rnn_is_rejected():
    with pytest.raises(FitlightError, match="bidirectional"):
        make_recurrent_model(bidirectional=True)


def test_lstm_initial_state_without_cell_state_is_rejected():
    with pytest.raises(FitlightError, match="initial_state"):
        fitlight.Recurrent(nn.LSTM(4, 6), nn.Identity(), initial_state=torch.zeros(1, 6))


@pytest.mark.usefixtures("two_threads")
def test_attribute_does_not_modify_models_inputs_or_torch_state():
    x, measured = make_sparse_series(40)
    model = UserModel(returns_every_step=True)
    model.encoder.eval()
    generator = make_random_generator(context=[0])
    original_x = x.clone()
    original_measured = measured.clone()
    thread_count = torch.get_num_threads()
    rng_state = torch.get_rng_state()

    expected = make_binary_fit(model, generator).attribute(x, measured=measured)
    wrapper = fitlight.Recurrent(model.rnn, model.head, model.encoder)
    scores = make_binary_fit(wrapper, generator, memory_mb=1).attribute(x, measured=measured)

    assert_close(scores, expected, 1e-6)
    assert not scores.requires_grad
    assert (model.training, model.dropout.training, model.encoder.training) == (True, True, False)
    assert next(generator.parameters()).dtype == torch.float32
    assert x.equal(original_x)
    assert measured.equal(original_measured)
    assert torch.get_num_threads() == thread_count
    assert torch.get_rng_state().equal(rng_state)
