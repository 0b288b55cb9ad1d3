"""Unwrapping a model, and selecting its executor."""

import pytest
from sklearn.linear_model import LogisticRegression
from torch import nn

from fitlight import FitlightError
from fitlight.attribution.executors.selection import unwrap_model
from tests.support.user_models import attribute_random_batch


class Provider(nn.Module):
    """A `NetworkProvider` whose network reads the mask."""

    def __init__(self):
        super().__init__()
        self.network = nn.Linear(8, 1)

    def get_explainable_network(self):
        return self.network, True


class CompiledModuleStub:
    """A proxy that forwards attributes as the result of `torch.compile` does, without importing the compiler."""

    def __init__(self, module):
        self._orig_mod = module

    def __getattr__(self, name):
        return getattr(self._orig_mod, name)


@pytest.mark.parametrize("wrap_model", [lambda model: model, CompiledModuleStub], ids=["plain", "compiled"])
def test_network_provider_is_unwrapped(wrap_model):
    provider = Provider()
    assert unwrap_model(wrap_model(provider), False) == (provider.network, True)


def test_model_that_is_neither_callable_nor_stateful_is_refused():
    with pytest.raises(FitlightError, match="must be callable"):
        attribute_random_batch(LogisticRegression())
