"""Cascading randomisation."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

from fitlight.core.series import Series
from fitlight.evaluation.randomisation import run_cascading_randomisation
from tests.support.helpers import make_explainer, make_recurrent_model


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    x = torch.randn(30, 8, 4)
    model = make_recurrent_model()
    original_model = deepcopy(model)
    correlations = run_cascading_randomisation(make_explainer("occlusion", model, x), Series.from_arrays(x, "all"))
    return SimpleNamespace(x=x, model=model, original_model=original_model, correlations=correlations)


def test_layers_are_randomised_from_the_output_back(case):
    assert list(case.correlations) == ["head.3", "head.0", "rnn.hh_l0", "rnn.ih_l0"]


def test_model_dependent_scores_decorrelate(case):
    assert max(case.correlations.values()) < 0.9


def test_original_model_is_not_modified(case):
    for actual, expected in zip(case.model.parameters(), case.original_model.parameters(), strict=True):
        assert torch.equal(actual, expected)


def test_model_independent_scores_stay_correlated(case):
    explainer = make_explainer("change", case.model, case.x)
    correlations = run_cascading_randomisation(explainer, Series.from_arrays(case.x, "all"))
    assert list(correlations.values()) == pytest.approx([1] * 4)
