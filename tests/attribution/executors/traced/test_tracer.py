"""The tracer sees the operations of scripted, exported and wrapped modules."""

import pytest
import torch
from torch import nn

import fitlight
from tests.support import model_zoo
from tests.support.helpers import assert_close
from tests.support.tracing import BINARY_LOGITS, make_ragged_batch


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrapper", ["scripted", "frozen", "exported", "compiled", "parallel"])
def test_wrapped_module_is_traced_like_the_original(wrapper):
    if wrapper in ("scripted", "frozen") and not hasattr(torch.jit, "script"):
        pytest.skip("this version of torch has no TorchScript")
    x, batch_options = make_ragged_batch()
    net = model_zoo.Decoder("fused").eval() if wrapper == "exported" else model_zoo.ConvLSTM().eval()
    dynamic_dims = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    model = {
        "scripted": lambda: torch.jit.script(net),
        "frozen": lambda: torch.jit.freeze(torch.jit.script(net)),
        "exported": lambda: torch.export.export(net, (x,), dynamic_shapes=(dynamic_dims,)).module(),
        "compiled": lambda: torch.compile(net, backend=lambda *_: pytest.fail("the compiler backend was called")),
        "parallel": lambda: nn.DataParallel(net),
    }[wrapper]()
    background = fitlight.Background(x, **batch_options)
    explainer = fitlight.Occlusion(model, background, **BINARY_LOGITS)
    expected = fitlight.Occlusion(net, background, **BINARY_LOGITS, by_prefix=True).attribute(x, **batch_options)
    assert_close(explainer.attribute(x, **batch_options), expected)
    assert explainer.path.startswith("linear"), explainer.path
