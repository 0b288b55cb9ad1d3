"""`fitlight.evaluate` on a data set and on tensors."""

import numpy as np
import pytest
import torch

import fitlight
from tests.support.frames import get_fit_explainer, get_unscaled_data

SETTINGS = {"start": 1, "k": [1], "resamples": 20}


@pytest.fixture(scope="module")
def evaluation():
    torch.manual_seed(0)
    return fitlight.evaluate(get_fit_explainer(), get_unscaled_data(), against=["random"], **SETTINGS)


@pytest.fixture(scope="module")
def metrics(evaluation):
    return evaluation.to_frame().set_index(["method", "metric"])["value"]


def test_fit_outperforms_random_control(metrics):
    assert metrics["fit", "top_1/auroc"] > metrics["random", "top_1/auroc"]


def test_repr_includes_method_column(evaluation):
    assert "| fit " in repr(evaluation)


def test_tensors_and_data_set_give_equal_metrics(metrics):
    tensors = get_unscaled_data().tensors("test")
    tensor_evaluation = fitlight.evaluate(
        get_fit_explainer(),
        tensors.values,
        measured=tensors.measured,
        lengths=tensors.lengths,
        labels=tensors.labels[:, 0, 0],
        **SETTINGS,
    )
    np.testing.assert_allclose(tensor_evaluation.to_frame()["value"], metrics["fit"], atol=1e-6)
