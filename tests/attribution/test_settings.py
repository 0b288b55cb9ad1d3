"""Each method accepts only its own settings, and validates their values."""

import pytest
import torch

from fitlight import FitlightError
from tests.support.helpers import make_explainer, make_recurrent_model

UNKNOWN_SETTINGS = [
    ("gradshap", "n_samples"),
    ("fit_shapley", "reference"),
    ("fo", "subsets"),
    ("fit_delayed", "share"),
]


@pytest.mark.parametrize(("method_name", "setting"), UNKNOWN_SETTINGS)
def test_constructor_rejects_unknown_setting(method_name, setting):
    with pytest.raises(TypeError, match=setting):
        make_explainer(method_name, make_recurrent_model(), torch.randn(4, 3, 4), **{setting: 1})


@pytest.mark.parametrize(("method_name", "setting"), UNKNOWN_SETTINGS)
def test_attribute_rejects_unknown_setting(method_name, setting):
    x = torch.randn(4, 3, 4)
    with pytest.raises(FitlightError, match=f"{setting} is not a setting of {method_name}"):
        make_explainer(method_name, make_recurrent_model(), x).attribute(x, measured="all", **{setting: 1})


@pytest.mark.parametrize(
    ("method_name", "setting", "value"),
    [
        ("fit_forecast", "lasting", "flase"),
        ("fit_forecast", "horizon", 0),
        ("fit", "n_samples", 2.5),
        ("fit", "share", 0),
        ("fit", "memory_mb", float("inf")),
        ("dynamask", "area", "0.1"),
        ("dynamask", "smoothness", -1),
        ("winit", "rollout", "mean"),
    ],
)
def test_constructor_rejects_value_of_wrong_type_or_range(method_name, setting, value):
    with pytest.raises(FitlightError, match=f"{setting} must be"):
        make_explainer(method_name, make_recurrent_model(), torch.randn(4, 3, 4), **{setting: value})
