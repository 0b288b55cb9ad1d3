"""Torch's precision flags during and after a call of a model."""

import pytest
import torch

from fitlight.attribution.inference.inference_context import inference_context

BACKENDS = torch.backends
OPERATIONS = [
    *(BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.cuda.matmul),
    *(BACKENDS.mkldnn.conv, BACKENDS.mkldnn.rnn, BACKENDS.mkldnn.matmul),
]


@pytest.fixture(autouse=True)
def restore_precision_flags():
    state = BACKENDS._get_fp32_precision_state()
    yield
    BACKENDS._set_fp32_precision_state(state)


def read_inherited_flags():
    """Return all flags, stored and resolved, under each value of the root flag."""
    original = BACKENDS.fp32_precision
    flags = []
    for precision in ("none", "ieee", "tf32", original):
        BACKENDS.fp32_precision = precision
        flags.append((BACKENDS._get_fp32_precision_state(), [operation.fp32_precision for operation in OPERATIONS]))
    return flags


@pytest.fixture(
    params=[
        lambda: None,
        lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS, "fp32_precision", "bf16"),
        lambda: setattr(BACKENDS.cudnn, "fp32_precision", "ieee"),
        lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
        lambda: (setattr(BACKENDS.cudnn, "allow_tf32", False), setattr(BACKENDS, "fp32_precision", "tf32")),
        lambda: setattr(BACKENDS.mkldnn.rnn, "fp32_precision", "bf16"),
        lambda: torch.set_float32_matmul_precision("medium"),
    ]
)
def user_flags(request):
    request.param()
    return read_inherited_flags()


def test_precision_flags_and_their_inheritance_are_restored(user_flags):
    with inference_context(None):
        pass
    assert read_inherited_flags() == user_flags


def test_every_operation_runs_in_full_precision(user_flags):
    with inference_context(None):
        assert {operation.fp32_precision for operation in OPERATIONS} == {"ieee"}


def test_inheritance_is_restored_on_a_torch_that_cannot_read_stored_flags(monkeypatch):
    BACKENDS.cudnn.allow_tf32 = True  # Such a torch stores these two flags by default.
    BACKENDS.fp32_precision = "tf32"
    expected = read_inherited_flags()
    with monkeypatch.context() as patch:
        patch.delattr(BACKENDS.m, "_get_fp32_precision_state")
        with inference_context(None):
            pass
    assert read_inherited_flags() == expected
