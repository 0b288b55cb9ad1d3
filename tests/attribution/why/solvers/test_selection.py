"""Selecting a solver by the `solver` setting."""

import pytest
import torch

import fitlight
from fitlight.attribution.why.solvers import selection
from fitlight.attribution.why.solvers.sampled_shapley import ShapleySolver
from fitlight.core.errors import NotApplicableError
from tests.support.helpers import assert_close
from tests.support.why import make_why


def compute_logit(x):
    return x[:, -1, 0] * x[:, -1, 1].tanh()


def make_numpy_model():
    return fitlight.Window(lambda window: window[:, -1, 0], 1, numpy=True)


def test_auto_selects_gradients_for_a_differentiable_model():
    x = torch.randn(6, 3, 2)
    expected = make_why(compute_logit, x, solver="gradients").explain(x, measured="all", start=0).value
    assert torch.equal(make_why(compute_logit, x).explain(x, measured="all", start=0).value, expected)


def test_gradient_solver_is_rejected_for_a_model_without_gradients():
    x = torch.randn(6, 3, 2)
    with pytest.raises(NotApplicableError, match="solver='gradients' does not apply"):
        make_why(make_numpy_model(), x, solver="gradients").explain(x, measured="all")


def test_unknown_solver_is_rejected():
    with pytest.raises(fitlight.FitlightError, match=r"solver must be .*'lime'"):
        make_why(compute_logit, torch.randn(6, 3, 2), solver="lime")


@pytest.mark.parametrize("make_model", [make_numpy_model, lambda: compute_logit], ids=["window", "function"])
def test_registered_solver_receives_the_model_and_is_used(make_model, monkeypatch):
    models = []

    class ConstantSolver(ShapleySolver):
        name = "constant"

        @classmethod
        def from_context(cls, context):
            models.append(context.model)
            return cls(context.players)

        def attribute_change(self, intervals, baseline, observed, source_lags, sampling):
            return (baseline != observed)[..., None].double()

    monkeypatch.setattr(selection, "SOLVERS", (ConstantSolver, *selection.SOLVERS))
    x = torch.randn(6, 3, 2)
    model = make_model()
    parts = make_why(model, x).explain(x, measured="all", start=1)
    (received_model,) = models
    assert received_model is model
    assert_close(parts.value[:, 2], torch.ones(6, 2, 1))
