"""The counterfactual inputs of `Why`: discrete features, context, the observation mask and the baseline."""

import pytest
import torch
from torch import nn

import fitlight
from tests.support.helpers import assert_close, make_sparse_series
from tests.support.why import REGRESSION, make_why


@pytest.mark.parametrize("level_count", [4, 40])
@pytest.mark.parametrize("start", [None, 1])
def test_model_receives_only_valid_codes_and_one_hot_rows(level_count, start):
    x = torch.randn(60, 4, 5)
    embedding = nn.Embedding(level_count, 1)
    x[..., 1] = torch.randint(level_count, (60, 4))
    x[..., 2:] = torch.eye(3)[torch.randint(3, (60, 4))]

    def model(x):
        assert (x[..., 1:] == x[..., 1:].round()).all()
        assert (x[..., 2:].sum(-1) == 1).all()
        return x[:, -1, 0] + embedding(x[:, -1, 1].long())[:, 0] + 2 * x[:, -1, 4]

    why = make_why(model, x, **REGRESSION)
    parts = why.explain(x, measured="all", start=start)
    before = why.baseline.values.expand(60, -1) if start is None else x[:, start]
    assert_close(parts.value[:, -1, 1], (embedding(x[:, -1, 1].long()) - embedding(before[:, 1].long())).detach())
    assert_close(parts.value[:, -1, 2:, 0], 2 * (x[:, -1, 4] - before[:, 4])[:, None] * x[:, -1, 2:])


def attribute_context(start):
    """Return x, in which column 2 is static and column 3 is changing context, and its `value` attributions."""
    x, measured = make_sparse_series(40, 6)
    x[..., 2] = torch.randn(40, 1)
    x[..., 3] = torch.arange(6.0) * torch.rand(40, 1)
    measured[..., 2:] = False
    why = make_why(lambda x: 2 * x[:, -1, 2] + x[:, -1, 3], x, measured, [2, 3], **REGRESSION)
    return x, why.explain(x, measured=measured, start=start).value[..., 0]


def test_static_feature_is_attributed_at_step_0():
    x, value = attribute_context(start=None)
    assert_close(value[:, 0, 2], 2 * (x[:, 0, 2] - x[:, 0, 2].mean()))
    assert not value[:, 1:, 2].any()


def test_only_changing_context_is_attributed_within_an_interval():
    x, value = attribute_context(start=2)
    assert not value[..., :3].any()
    assert_close(value[:, -1, 3], x[:, -1, 3] - x[:, 2, 3])


@pytest.mark.parametrize("mask_use", ["argument", "boolean", "zero fill"])
def test_effect_of_being_measured_is_attributed_to_measuring(mask_use):
    is_zero_filled = mask_use == "zero fill"
    x, measured = make_sparse_series(200, 8, measured_fraction=0.1)
    x = (x + 5) * measured if is_zero_filled else x
    measured[0, [2, 6, 7], 1] = torch.tensor([True, False, True])
    x[0, 2:, 1] = 5.0 * (measured[0, 2:, 1] if is_zero_filled else 1)
    model = {
        "argument": lambda x, mask: 8 * mask[:, -1, 1] - 4,
        "boolean": lambda x, mask: 8.0 * mask.bool()[:, -1, 1] - 4 + 0.01 * mask[:, -1, 0],
        "zero fill": lambda x: 8 * x[:, -1, 1].tanh() - 4,
    }[mask_use]
    why = make_why(model, x, measured, reads_mask=False if is_zero_filled else "argument")
    parts = why.explain(x[:1], measured=measured[:1], start=6)
    assert parts.measuring[0, 7, 1] > 0.7
    assert not parts.value.any()
    assert parts.named[0, :, 0].tolist() == [0, 2, 0, 0]
    assert "x1 measured once (usually 0.1" in parts.story() or "x1 measured once (usually 0.09" in parts.story()


def test_explicit_baseline_overrides_the_background():
    x = torch.randn(5, 4, 2)
    background = fitlight.Background(x, measured="all", typical=[2.0, -1.0], usual_rate=[0.5, 1.0])
    why = fitlight.Why(lambda x: x[:, -1, 0] + 3 * x[:, -1, 1], background, **REGRESSION)
    parts = why.explain(x, measured="all")
    assert parts.before.flatten().tolist() == pytest.approx([-1] * 5, abs=1e-5)
    assert parts.rate.tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"typical": [0.0]}, "each of the 2 features"), ({"usual_rate": [0.5, 2]}, "between 0 and 1")],
)
def test_invalid_explicit_baseline_is_rejected(arguments, message):
    with pytest.raises(fitlight.FitlightError, match=message):
        fitlight.Background(torch.randn(5, 4, 2), measured="all", **arguments)
