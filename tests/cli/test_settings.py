"""The `--model.*` and `--why_settings.*` options of `fitlight predict`."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray

from tests.support.commands import (
    PREDICT_RISK,
    PREDICT_STATE,
    assert_one_line_error,
    build_risk_project,
    build_trained_project,
    enter_project,
    parse_table_rows,
    run_command,
)

WHY_SETTINGS = {"tolerance": 0.5, "permutations": 1, "seed": 3, "solver": "shapley"}


@pytest.fixture
def gradshap_config(tmp_path, tmp_path_factory):
    """Return the arguments of a config for `gradshap`, in a project with trained models."""
    with enter_project(tmp_path, build_trained_project(tmp_path_factory, "state")):
        Path("custom.yaml").write_text("method: gradshap\nmodel: {path_steps: 3}")
        yield ["--config", "custom.yaml"]


def test_config_settings_apply_to_config_method(gradshap_config):
    run_command(*PREDICT_STATE, *gradshap_config, "--output", "scores.h5")
    with xarray.open_dataset("scores.h5") as dataset:
        assert dataset.attrs["path_steps"] == 3
        assert "n_samples" not in dataset.attrs


def test_config_settings_are_dropped_when_method_is_overridden(gradshap_config):
    run_command(*PREDICT_STATE, *gradshap_config, "--method", "fit", "--output", "scores.h5")
    with xarray.open_dataset("scores.h5") as dataset:
        assert "path_steps" not in dataset.attrs


def test_config_setting_that_config_method_lacks_is_rejected():
    Path("custom.yaml").write_text("method: gradshap\nmodel: {n_samples: 500}")
    assert_one_line_error([*PREDICT_STATE, "--config", "custom.yaml"], "n_samples is not a setting of gradshap")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--model.n_samples", "0"], "n_samples must be"),
        (["--method", "gradshap", "--model.n_samples", "500"], "n_samples is not a setting of gradshap"),
        (["--method", "fit_shapley", "--model.reference=previous"], "reference is not a setting of fit_shapley"),
        (["--why_settings.tolerance", "0"], "--why_settings.tolerance must be"),
        (["--why_settings.permutations", "10001"], "--why_settings.permutations must be.* 10001"),
        (["--why_settings.seed", "-1"], "--why_settings.seed must be.* -1"),
        (["--why_settings.solver", "exact"], "why_settings.solver"),
        (["--why", "false", "--why_settings.seed", "3"], "--why_settings.seed 3 has no effect with --why false"),
    ],
)
def test_invalid_setting_is_rejected_before_training(arguments, pattern):
    assert_one_line_error([*PREDICT_STATE, *arguments], pattern)
    assert not Path("lightning_logs").exists()


@pytest.fixture(scope="module")
def why_settings_project(tmp_path_factory):
    """Return a copy of the risk project, with a `custom.h5` that was written with `WHY_SETTINGS`."""
    options = [f"--why_settings.{name}={value}" for name, value in WHY_SETTINGS.items()]
    with enter_project(tmp_path_factory.mktemp("why_settings"), build_risk_project(tmp_path_factory)) as directory:
        run_command(*PREDICT_RISK, *options, "--output", "custom.h5")
    return directory


def test_why_settings_are_stored_in_why_attribute(why_settings_project):
    with xarray.open_dataset(why_settings_project / "custom.h5") as dataset:
        assert json.loads(dataset.attrs["why"]) == WHY_SETTINGS


def test_why_command_uses_stored_why_settings(why_settings_project):
    """One permutation assigns the interaction of `lab` and `sex` to one of them, whereas the default splits it."""
    with enter_project(why_settings_project):
        expected = xarray.load_dataset("custom.h5").level_value.sel(feature="lab")[:, 0]
        with_defaults = xarray.load_dataset("scores.h5").level_value.sel(feature="lab")[:, 0]
        index = int(np.abs(expected - with_defaults).values.argmax())
        stdout = run_command("why", "custom.h5", "--series", expected.series.values[index])
    (actual,) = (float(row[2]) for row in parse_table_rows(stdout) if row[0].startswith("lab") and "value" in row)
    assert actual == pytest.approx(float(expected[index]), abs=0.01)
    assert actual != pytest.approx(float(with_defaults[index]), abs=0.1)
