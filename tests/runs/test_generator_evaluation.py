"""Per-feature skill and calibration of a generator."""

from contextlib import chdir

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fitlight
from fitlight.__main__ import main
from fitlight.data import State
from tests.support.helpers import make_fixed_generator


@pytest.fixture(scope="module")
def report():
    """Return a report on standard normal data, whose forecast is calibrated for x0 and too narrow for x1."""
    torch.manual_seed(0)
    x = torch.randn(500, 20, 2)
    generator = make_fixed_generator([[0.0, 0], [0, 0]], torch.zeros(2, 0, 2), [[1, 0.25]] * 2, (0.3, 0.7))
    return fitlight.judge_generator(generator, x, measured="all")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    torch.manual_seed(0)
    working_directory = tmp_path_factory.mktemp("generator")
    size_options = ["--data.n_series", "30", "--data.n_steps", "6", "--trainer.max_epochs", "1"]
    with chdir(working_directory):
        main(["fit", "--config", "generator.yaml", *size_options, "--trainer.enable_progress_bar", "false"])
    (directory,) = working_directory.glob("lightning_logs/*/version_0")
    return directory


def test_report_counts_measurements(report):
    assert report.to_frame()["measurements"].iloc[0] == 10_000


def test_calibrated_feature_has_higher_skill(report):
    calibrated_skill, narrow_skill = report.to_frame()["skill"]
    assert calibrated_skill > max(narrow_skill, 0.25)


def test_interval_coverage_matches_normal_distribution(report):
    calibrated, narrow = report.to_frame().to_dict("records")
    np.testing.assert_allclose(
        [calibrated["within_50"], calibrated["within_90"], narrow["within_90"]], [0.5, 0.9, 0.32], atol=0.015
    )


def test_forecast_band_spans_90_percent_interval(report):
    band = report.plot_forecast(3, "x0").axes[0].collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose([band.min(), band.max()], [-1.645, 1.645], atol=1e-3)


def test_training_writes_figures_to_tensorboard(run_directory):
    tags = EventAccumulator(str(run_directory)).Reload().Tags()["images"]
    assert sorted(tags) == ["generator/forecast", "generator/skill and calibration"]


def test_trained_generator_is_evaluated_on_test_split(run_directory):
    generator = fitlight.load_generator(run_directory / "checkpoints/best.ckpt")
    assert "of the test split" in repr(fitlight.judge_generator(generator, State(n_series=30, n_steps=6)))
