"""Methods identify forward-filled values by the fill limit, not by equality with the latest measurement."""

from pathlib import Path

import pytest
import torch

import fitlight
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.core.imputation import UNLIMITED_FILL
from fitlight.core.series import Series
from fitlight.data import Table
from fitlight.data.scaling import Preparation
from fitlight.evaluation.drops import drop_measurements
from tests.support.helpers import assert_close, make_recurrent_model, make_sparse_series

BINARY_LOGITS = {"task": "binary", "output": "logits"}


def make_zero_filled_series(first_value, second_value):
    """Return x and its mask. Feature 0 is measured only at steps 0 and 2, and all other values are 0."""
    x = torch.zeros(1, 8, 4)
    x[0, 0, 0] = first_value
    x[0, 2, 0] = second_value
    measured = torch.ones(1, 8, 4, dtype=torch.bool)
    measured[0, [1, 3, 4, 5, 6, 7], 0] = False
    return x, measured


@pytest.mark.parametrize("limit_source", ["training data", "argument", "input"])
@pytest.mark.parametrize("name", ["fit_delayed", "winit", "dynamask"])
def test_measured_zero_scores_like_tiny_value_under_zero_fill(name, limit_source):
    x_train, measured_train = make_sparse_series(20, 8)
    x_train = (x_train + 2) * measured_train
    options = {
        "training data": {"measured": measured_train},
        "argument": {"measured": "all", "fill_limit": 0},
        "input": {"measured": "all"},
    }[limit_source]
    method = fitlight.METHODS[name]
    model = make_recurrent_model()
    if issubclass(method, GeneratorMethod):
        explainer = method(model, fitlight.fit_generator(x_train, kind="mean", **options), **BINARY_LOGITS)
    else:
        explainer = method(
            model, fitlight.Background(x_train, **options), **BINARY_LOGITS, perturbation="average", epochs=8
        )

    def compute_scores(value):
        x, measured = make_zero_filled_series(3 if name == "dynamask" and limit_source == "input" else 0, value)
        if limit_source == "input":
            x = torch.cat([x, x_train])
            measured = torch.cat([measured, measured_train])
        return explainer.attribute(x, measured=measured)[0]

    assert_close(compute_scores(0.0), compute_scores(1e-6), 1e-3 if name == "dynamask" else 1e-5)


def test_zero_filled_gaps_give_no_delayed_attribution():
    generator = fitlight.fit_generator(torch.randn(20, 8, 4) + 5, measured="all", kind="mean", fill_limit=0)
    x, measured = make_zero_filled_series(0, 0)
    explainer = fitlight.FITDelayed(lambda x: x[:, -1, 0], generator, **BINARY_LOGITS)
    assert not explainer.attribute(x, measured=measured).any()


@pytest.mark.parametrize("carry", ["one", "end"])
def test_dropping_measurement_does_not_change_zero_filled_gaps(carry):
    x, measured = make_zero_filled_series(7, 0)
    explainer = fitlight.Occlusion(make_recurrent_model(), fitlight.Background(x, measured=measured), **BINARY_LOGITS)
    with torch.no_grad():
        _, forward_pass = next(explainer.iterate_forward_passes(Series.from_arrays(x, measured)))
    drop_mask = torch.zeros_like(measured)
    drop_mask[0, 2, 0] = True
    assert drop_measurements(forward_pass, drop_mask, carry)[0, :, 0].tolist() == [7, 0, 7, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("fill", "expected_limit"), [("zero", 0), ("forward_zero", UNLIMITED_FILL)])
def test_generator_checkpoint_stores_fill_limit_of_preparation(fill, expected_limit):
    Path("data.csv").write_text("id,t,a\n" + "".join(f"{row},0,0\n{row},1,\n{row},2,0\n" for row in range(9)))
    data = Table("data.csv", "id", "t", preparation=Preparation(["a"], 0.0, 1.0, fill))
    fitlight.Generator.for_data(data, kind="mean").save("generator.ckpt")
    assert fitlight.load_generator("generator.ckpt").forecaster.statistics.fill_limit == [expected_limit]
