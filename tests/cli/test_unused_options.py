"""An option that would have no effect is applied or rejected."""

from pathlib import Path

import pytest
import torch

from tests.support.commands import (
    PREDICT_STATE,
    STATE_DATA,
    assert_one_line_error,
    build_trained_project,
    enter_project,
    get_checkpoint_path,
    run_command,
)

EVALUATE = ["evaluate", "--config", "fit_state.yaml", *STATE_DATA, "--method", "change"]
FIT = ["fit", "--config", "blackbox.yaml", *STATE_DATA]
CONTINUE_FIT = [*FIT, "--ckpt_path", get_checkpoint_path("blackbox")]


@pytest.fixture
def state_project(tmp_path, tmp_path_factory):
    with enter_project(tmp_path, build_trained_project(tmp_path_factory, "state")):
        yield


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ([*PREDICT_STATE, "--trainer.max_epochs", "1"], "--trainer.max_epochs 1 has no effect.*fitlight fit"),
        ([*EVALUATE, "--config", "training.yaml"], "--trainer.max_steps 5 has no effect"),
        ([*PREDICT_STATE, "--trainer.precision", "bf16-mixed"], "precision bf16-mixed has no effect"),
        ([*PREDICT_STATE, "--method", "ig", "--generator", "mean"], "--generator mean has no effect on ig"),
        ([*EVALUATE, "ig:generator=mean"], "the method uses no generator"),
        ([*PREDICT_STATE, "--figures", "3", "--series", "1"], "--figures 3 has no effect with --series"),
        ([*PREDICT_STATE, "--series", "1", "--trainer.logger", "false"], "no effect without a TensorBoard logger"),
        ([*PREDICT_STATE, "--own.pad", "0"], "no effect without --own.window"),
        ([*FIT, "--data.split", "val"], "--data.split has no effect on training"),
        (["reproduce", "--rules", "tachycardia"], "--rules has no effect without --causes"),
    ],
)
def test_unused_option_is_rejected_before_training(arguments, pattern):
    Path("training.yaml").write_text("trainer: {max_steps: 5}")
    assert_one_line_error(arguments, pattern)
    assert not Path("lightning_logs").exists()


def test_setting_of_drop_test_that_does_not_run_is_rejected(state_project):
    assert_one_line_error([*EVALUATE, "--tests.k", "[5]"], "no effect unless --tests.drops includes top_k")


def test_learning_rate_that_checkpoint_would_replace_is_rejected(state_project):
    assert_one_line_error([*CONTINUE_FIT, "--model.learning_rate", "0.1"], "use --model.learning_rate 0.005")


def test_patience_replaces_that_of_checkpoint(state_project):
    run_command(*CONTINUE_FIT, "--patience", "9", "--trainer.max_epochs", "6")
    states = torch.load(get_checkpoint_path("blackbox", 1), weights_only=True)["callbacks"].values()
    assert [state["patience"] for state in states if "patience" in state] == [9]


def test_resume_does_not_accept_truncated_run_as_complete(state_project):
    predict = [*PREDICT_STATE, "--method", "change", "--why", "false", "--trainer.logger", "false", "--output", "s.h5"]
    run_command(*predict, "--trainer.limit_predict_batches", "1")
    with pytest.raises(SystemExit, match=r"s\.h5 exists"):
        run_command(*predict, "--resume")
