"""The attributions of a series are independent of its batch, of later steps, and of the device."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.fake_cuda import CUDA, FakeCudaMode
from tests.support.helpers import assert_close, make_sparse_series
from tests.support.why import make_mask_reading_model, make_why


@pytest.fixture(scope="module")
def case(request):
    torch.manual_seed(0)
    x, measured = make_sparse_series(12, 9)
    model = make_mask_reading_model(request.param)
    x[..., 1] = (x[..., 1] > 0).float()
    why = make_why(model, x, measured, reads_mask=True, memory_mb=64)
    ends = torch.randint(3, 9, [12])
    parts = why.explain(x, measured=measured, start=1, end=ends)
    return SimpleNamespace(x=x, measured=measured, model=model, why=why, ends=ends, parts=parts)


@pytest.mark.parametrize("case", ["recurrent", "stateful", "numpy"], indirect=True)
def test_parts_are_independent_of_batch_and_later_steps(case):
    for row in (0, 5):
        prefix = row, None, slice(case.ends[row] + 1)
        parts = case.why.with_settings(memory_mb=0.01).explain(case.x[prefix], measured=case.measured[prefix], start=1)
        assert_close(parts.value, case.parts.value[prefix])
        assert_close(parts.measuring, case.parts.measuring[prefix])


@pytest.mark.parametrize("case", ["recurrent", "stateful"], indirect=True)
def test_parts_are_independent_of_device(case):
    with FakeCudaMode():
        case.model.to(CUDA)
        parts = case.why.with_settings(seed=0).explain(case.x.to(CUDA), measured=case.measured, start=1, end=case.ends)
        case.model.cpu()
    assert_close(parts.value, case.parts.value)
