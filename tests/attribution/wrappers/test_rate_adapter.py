"""When `Why` passes an `Adapter` measurement rates in place of the boolean mask."""

import pytest
import torch

import fitlight
from fitlight import Adapter
from tests.support import model_zoo
from tests.support.helpers import assert_close, make_sparse_series
from tests.support.user_models import BINARY_TASK


@pytest.mark.parametrize("by_prefix", [False, True])
def test_adapter_that_forwards_the_mask_matches_a_model_that_reads_mask_columns(by_prefix):
    x, measured = make_sparse_series(20, 10)
    net = model_zoo.PlainGRU(8)
    options = {"background": fitlight.Background(x, measured=measured), "by_prefix": by_prefix, **BINARY_TASK}
    adapter = Adapter(net, lambda net, x, measured: net(torch.cat([x, ~measured[..., :]], -1)))
    reference = model_zoo.FunctionalModule(
        lambda module, x: module.net(torch.cat([x[..., :4], 1 - x[..., 4:]], -1)), net=net
    )
    actual = fitlight.Why(adapter, **options).explain(x, measured=measured, start=2)
    expected = fitlight.Why(reference, reads_mask=True, **options).explain(x, measured=measured, start=2)
    assert_close(actual.measuring, expected.measuring)


def test_adapter_that_computes_with_the_mask_receives_booleans():
    mask_dtypes = []

    def penalise_last_measured_step(net, x, measured):
        mask_dtypes.append(measured.dtype)
        last_measured_step = (measured * torch.arange(x.shape[1])[:, None]).cummax(1).values
        assert (last_measured_step % 1 == 0).all()
        return (x - 0.1 * last_measured_step).sum(-1)

    x, measured = make_sparse_series(20, 10)
    background = fitlight.Background(x, measured=measured)
    why = fitlight.Why(Adapter(None, penalise_last_measured_step), background, **BINARY_TASK, by_prefix=True)
    assert why.explain(x, measured=measured, start=2).measuring.any()
    assert mask_dtypes[-1] == torch.bool
