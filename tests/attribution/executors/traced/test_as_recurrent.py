"""The paper's GRU is converted to a `Recurrent` that gets all of the compiled backend's optimizations."""

import pytest
import torch

import fitlight
from fitlight.attribution.backends.heads import FoldedHead
from fitlight.attribution.backends.numba.backend import NUMBA
from fitlight.attribution.executors.recurrent import RecurrentPass, UnpackedWeights
from fitlight.attribution.inference.inference_context import inference_context
from tests.support import model_zoo
from tests.support.helpers import make_random_generator
from tests.support.tracing import BINARY_LOGITS, create_cached_pass


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    model = model_zoo.PlainGRU()
    explainer = fitlight.FIT(model, make_random_generator(), compile=True, **BINARY_LOGITS)
    with inference_context(model):
        cached_pass = create_cached_pass(explainer, torch.randn(5, 12, 4))
    assert isinstance(cached_pass, RecurrentPass)
    return cached_pass.weights


def test_rnn_uses_compiled_backend(weights: UnpackedWeights):
    assert weights.backend is NUMBA


def test_identity_encoder_is_dropped(weights: UnpackedWeights):
    assert weights.model.encoder is None


def test_head_is_folded(weights: UnpackedWeights):
    assert isinstance(weights.layers[0].head, FoldedHead)
