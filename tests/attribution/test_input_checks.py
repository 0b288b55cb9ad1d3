"""The check that a batch is in the units of the training data."""

import pytest
import torch

from fitlight import FitlightError
from tests.support.helpers import make_binary_fit, make_explainer, make_random_generator, make_recurrent_model


@pytest.fixture
def x():
    return torch.randn(30, 10, 4)


@pytest.fixture
def explainer(x):
    return make_explainer("occlusion", make_recurrent_model(), x.clone())


@pytest.mark.parametrize("series_count", [1, 30])
def test_all_features_in_other_units_are_refused(series_count, x):
    explainer = make_binary_fit(make_recurrent_model(), make_random_generator(x))
    with pytest.raises(FitlightError, match=r"other units.* its x0 is near [78]\d.* trained on .* 3 more features"):
        explainer.attribute(80 + 15 * x[:series_count], measured="all")


def test_one_feature_in_other_units_is_refused(explainer, x):
    x[..., 2] += 60
    with pytest.raises(FitlightError, match="its x2 is near"):
        explainer.attribute(x, measured="all")


@pytest.mark.parametrize("series_count", [3, 30])
def test_extreme_values_in_a_few_series_are_accepted(series_count, explainer, x):
    x[:3, :, 2] += 60
    assert explainer.attribute(x[:series_count], measured="all").any()
