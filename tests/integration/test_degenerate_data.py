"""Degenerate data gives finite scores, or an error that names the cause."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fitlight
from fitlight.__main__ import main
from tests.support.helpers import make_recurrent_model

pytestmark = pytest.mark.filterwarnings("ignore::fitlight.GeneratorWarning")


def set_values(x, index, value):
    x[index] = value
    return x


TRANSFORMS = {
    "constant": lambda x: set_values(x, (..., 0), 7),
    "duplicated": lambda x: set_values(x, (..., 0), x[..., 1]),
    "never measured": lambda x: set_values(x, (..., 0), np.nan),
    "one feature": lambda x: x[..., :1],
    "one step": lambda x: x[:, :1],
    "values of 1e9": lambda x: x * [1e9, 1, 1] + [0, 1e9, 0],
    "outlier": lambda x: set_values(x, (slice(None, None, 5), 3, 0), 50),
}


def make_degenerate_array(case):
    return TRANSFORMS[case](np.random.default_rng(0).normal(size=(20, 6, 3)))


@pytest.mark.parametrize("case", TRANSFORMS)
def test_commands_produce_finite_scores_and_report(case):
    np.savez("x.npz", x=make_degenerate_array(case), y=np.arange(20) % 2)
    options = ["--data.path", "x.npz", "--trainer.enable_progress_bar", "false"]
    for role in ("blackbox", "generator"):
        main(["fit", "--config", f"{role}_table.yaml", *options, "--trainer.max_epochs", "2"])
    options += ["--data.split", "all", "--figures", "0", "--output", "scores.h5"]
    main(["predict", "--config", "fit_table.yaml", *options])
    with fitlight.open_scores("scores.h5") as scores:
        for name in ("scores", "direction", "expected_prediction"):
            assert np.isfinite(scores[name][:]).all(), name
        assert scores["scores"][:].any()
    main(["show", "scores.h5", "--html", "report.html"])
    assert Path("report.html").exists()


@pytest.mark.parametrize("case", TRANSFORMS)
def test_all_methods_give_finite_scores_on_unscaled_values(case):
    raw = torch.tensor(make_degenerate_array(case)).float()
    measured = ~raw.isnan()
    x = raw.nan_to_num()
    model = make_recurrent_model(feature_count=x.shape[2])
    generator = fitlight.fit_generator(x, measured=measured, max_epochs=2)
    for name, method in fitlight.METHODS.items():
        # Gradient methods reject a saturated model.
        if name == "retain" or (method.needs_gradients and case == "values of 1e9"):
            continue
        reference = generator if "fit" in name or name == "winit" else fitlight.Background(x, measured=measured)
        settings = {"epochs": 3} if "epochs" in method.get_setting_names() else {}
        explainer = method(model, reference, task="binary", output="logits", **settings)
        assert explainer.attribute(x[:1], measured=measured[:1]).isfinite().all(), name


def test_training_on_one_series_reports_empty_validation_split():
    np.savez("x.npz", x=np.ones((1, 6, 3)), y=[1])
    with pytest.raises(SystemExit, match="the val split of table is empty: the data has 1 series"):
        main(["predict", "--config", "fit_table.yaml", "--data.path", "x.npz", "--train"])
