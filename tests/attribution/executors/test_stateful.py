"""Models that implement the `Stateful` protocol."""

import pytest
import torch
from torch import nn

from fitlight import FitlightError
from fitlight.nn.stateful_network import StatefulNetwork
from fitlight.nn.tcn import TCN
from tests.support.user_models import DecayingSum, assert_matches_algorithm_1, attribute_random_batch


class ExternalStateModel(DecayingSum):
    """A model that keeps a counter outside its state."""

    def step(self, x, state):
        self.call_count = getattr(self, "call_count", 0) + 1
        return x.sum(-1) + self.call_count, state


class AttributeStateModel:
    """A model that keeps its sum in an attribute, which `initial_state` resets."""

    def initial_state(self, count):
        self.total = torch.zeros(count)
        return []

    def step(self, x, state):
        self.total = self.total + x.sum(-1)
        return self.total, state


class OneWrongStepModel(DecayingSum):
    """A model whose `step` differs from `__call__` only at the third step."""

    def step(self, x, state):
        output, state = super().step(x, state)
        return output + (state["history"][1] == 3), state


class LayerMajorStateModel(DecayingSum):
    """A model whose state has the series on its second axis."""

    def initial_state(self, count):
        return torch.zeros(1, count, 5)


@pytest.mark.parametrize("memory_mb", [512, 0.01])
def test_model_with_growing_in_place_state_matches_algorithm_1(memory_mb):
    assert_matches_algorithm_1(DecayingSum(), DecayingSum(), memory_mb=memory_mb)


@pytest.mark.parametrize("memory_mb", [512, 0.01])
def test_stepped_tcn_matches_algorithm_1(memory_mb):
    model = StatefulNetwork(TCN(4, 6, 2), nn.Linear(6, 1))
    assert_matches_algorithm_1(model, model, memory_mb=memory_mb)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DecayingSum(decay=0.5), "`step` differs from its forward pass"),
        (ExternalStateModel(), "keep no state between calls"),
        (AttributeStateModel(), "keep all memory in the state"),
        (OneWrongStepModel(), "`step` differs from its forward pass"),
        (LayerMajorStateModel(), "series on its first axis"),
    ],
)
def test_model_that_violates_the_protocol_is_refused(model, message):
    with pytest.raises(FitlightError, match=message):
        attribute_random_batch(model)
