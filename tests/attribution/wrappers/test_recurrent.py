"""Models that are wrapped in a `Recurrent`."""

import torch
from torch import nn

from fitlight import Recurrent
from tests.support import model_zoo
from tests.support.helpers import assert_close, make_binary_fit, make_random_generator, make_sparse_series
from tests.support.user_models import explain_with_occlusion


def test_check_against_accepts_a_model_with_a_lengths_argument():
    x = torch.randn(8, 10, 4)
    net = model_zoo.PackedLSTM(uses_final_state=True)
    prediction = explain_with_occlusion(Recurrent(net.rnn, net.out, check_against=net), x).prediction[:, -1]
    assert_close(prediction, net(x, [10] * 8).sigmoid())


def test_reads_mask_appends_the_mask_to_the_values():
    x, measured = make_sparse_series()
    model = Recurrent(nn.GRU(8, 5, batch_first=True), nn.Linear(5, 1))
    explanation = make_binary_fit(model, make_random_generator(), reads_mask=True).explain(x, measured=measured)
    hidden, _ = model.rnn(torch.cat([x, measured], -1))
    assert_close(explanation.prediction, model.head(hidden).sigmoid().detach())
