"""Parsing errors, and the LightningCLI options that `fit` passes on to the Trainer."""

import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fitlight import BlackBox
from tests.support.commands import (
    PREDICT_STATE,
    STATE_DATA,
    assert_one_line_error,
    build_trained_project,
    enter_project,
    get_checkpoint_path,
    run_command,
)

FIT_BLACKBOX = ["fit", "--config", "blackbox.yaml", *STATE_DATA]


@pytest.fixture
def state_project(tmp_path, tmp_path_factory):
    with enter_project(tmp_path, build_trained_project(tmp_path_factory, "state")):
        yield


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["predict", "--config", "fit_stat.yaml"], "neither an existing file nor a bundled config: .*fit_state.yaml"),
        (["predict"], "data"),
        (["fit", "--config", "fit_state.yaml"], "model"),
        ([*PREDICT_STATE, "--method", "unknown"], "method"),
        ([*PREDICT_STATE, "--data.colour", "red"], "colour"),
        (["fit", "--config", "generator.yaml", *STATE_DATA, "--model.kind", "mean"], "nothing to train"),
    ],
)
def test_invalid_arguments_exit_with_one_line(arguments, pattern):
    assert_one_line_error(arguments, pattern)


def test_ckpt_path_resumes_training(state_project):
    run_command(*FIT_BLACKBOX, "--trainer.max_epochs", "6", "--ckpt_path", get_checkpoint_path("blackbox"))
    assert torch.load(get_checkpoint_path("blackbox", 1), weights_only=True)["fitlight"]["epochs"] > 4


def test_ckpt_path_from_other_data_is_rejected(state_project):
    assert_one_line_error(
        [*FIT_BLACKBOX, "--data.seed", "1", "--ckpt_path", get_checkpoint_path("blackbox")], "other data"
    )


def test_user_checkpoint_callbacks_do_not_replace_best_checkpoint():
    training = ["--model.learning_rate", "0.05", "--trainer.max_epochs", "12", "--patience", "2"]
    callbacks = [
        *("--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks+=ModelCheckpoint"),
        *("--trainer.callbacks.monitor=val/loss", "--trainer.callbacks.filename=custom"),
    ]
    run_command(*FIT_BLACKBOX, *training, *callbacks)
    run_directory = Path("lightning_logs/blackbox_state/version_0")
    losses = [event.value for event in EventAccumulator(str(run_directory)).Reload().Scalars("val/loss")]
    assert json.loads((run_directory / "finished.json").read_text())["checkpoint"] == "checkpoints/best.ckpt"
    assert BlackBox.load(get_checkpoint_path("blackbox")).validation["loss"] == pytest.approx(min(losses))
    assert losses[-1] != pytest.approx(min(losses))
    assert len(list(run_directory.glob("checkpoints/*.ckpt"))) == 3
