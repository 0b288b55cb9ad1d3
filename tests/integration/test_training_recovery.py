"""Recovery of `fitlight fit` from signals, crashes, a full disk and concurrent runs."""

import errno
import io
import os
import resource
import shutil
import signal
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
from pytorch_lightning import Callback

from fitlight import BlackBox
from fitlight.__main__ import main
from tests.support.processes import limit_file_size, start_module, wait_until

SHARED_OPTIONS = [
    "--data.n_series=30",
    "--data.n_steps=10",
    "--trainer.enable_progress_bar=false",
    "--trainer.accelerator=cpu",
]
FIT = ["fit", "--config=blackbox.yaml", *SHARED_OPTIONS]
PREDICT = ["predict", "--config=fit_state.yaml", *SHARED_OPTIONS, "--method=change", "--figures=0"]
RUN_DIRECTORY = Path("lightning_logs/blackbox_state/version_0")
BEST_CHECKPOINT = RUN_DIRECTORY / "checkpoints/best.ckpt"
LATEST_CHECKPOINT = RUN_DIRECTORY / "checkpoints/latest.ckpt"


class SimulatedCrashError(Exception):
    """An exception that no training code handles."""


def capture_output(arguments):
    """Run a command in this process, and return its standard output."""
    with redirect_stdout(io.StringIO()) as output:
        main(arguments)
    return output.getvalue()


def resume_training(*options):
    """Resume in this process, and return the indices of the epochs that were trained."""
    epochs = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Callback, "on_train_epoch_start", lambda _, trainer, model: epochs.add(trainer.current_epoch))
        main([*FIT, "--resume", *options])
    return epochs


def assert_run_finished(max_loss):
    """Assert that the run has its marker, and only a best checkpoint whose loss is at most `max_loss`."""
    assert (RUN_DIRECTORY / "finished.json").exists()
    assert list(BEST_CHECKPOINT.parent.glob("*.ckpt")) == [BEST_CHECKPOINT]
    assert BlackBox.load(BEST_CHECKPOINT).validation["loss"] <= max_loss


@pytest.fixture(scope="module", params=[signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
def interrupted_run(request, tmp_path_factory):
    """Stop a training run with a signal, and return the results of the commands that ran during and after it."""
    run = SimpleNamespace(directory=tmp_path_factory.mktemp("interrupted"), signal=request.param)
    with chdir(run.directory):
        with start_module("fitlight", *FIT, "--patience", "9999", "--trainer.max_epochs", "9999") as process:
            wait_until(LATEST_CHECKPOINT.exists, process)
            with pytest.raises(SystemExit) as concurrent_resume:
                main([*FIT, "--resume"])
            time.sleep(0.3)
            run.survived_concurrent_resume = process.poll() is None
            process.send_signal(run.signal)
            run.output = process.communicate(timeout=60)[0]
        run.returncode = process.returncode
        run.concurrent_resume_error = str(concurrent_resume.value)
        run.explicit_checkpoint_output = capture_output([*PREDICT, "--blackbox", str(BEST_CHECKPOINT)])
        run.automatic_lookup_output = capture_output(PREDICT)
    return run


def test_resume_does_not_join_active_run(interrupted_run):
    assert "version_0 is still training" in interrupted_run.concurrent_resume_error
    assert interrupted_run.survived_concurrent_resume


def test_signal_fails_run_and_sigterm_prints_resume_hint(interrupted_run):
    assert interrupted_run.returncode != 0
    assert interrupted_run.signal == signal.SIGKILL or "continue with --resume" in interrupted_run.output


def test_checkpoint_of_unfinished_run_loads_with_warning(interrupted_run):
    assert "Its training did not finish" in interrupted_run.explicit_checkpoint_output


def test_model_lookup_ignores_unfinished_run(interrupted_run):
    assert "so one is trained now" in interrupted_run.automatic_lookup_output


def test_resume_continues_after_last_saved_epoch(interrupted_run):
    shutil.copytree(interrupted_run.directory, ".", dirs_exist_ok=True)
    best_model = BlackBox.load(BEST_CHECKPOINT)
    epoch_count = max(best_model.epochs, BlackBox.load(LATEST_CHECKPOINT).epochs)
    assert resume_training("--patience", "9999", "--trainer.max_epochs", str(epoch_count + 1)) == {epoch_count}
    assert_run_finished(best_model.validation["loss"])


def test_crash_between_checkpoint_writes_resumes_from_best_checkpoint(monkeypatch):
    def crash_if_best_checkpoint_is_ahead(_, trainer, *__):
        if trainer.current_epoch and BlackBox.load(BEST_CHECKPOINT).epochs > trainer.current_epoch:
            raise SimulatedCrashError

    with monkeypatch.context() as patch:
        patch.setattr(Callback, "on_save_checkpoint", crash_if_best_checkpoint_is_ahead)
        with pytest.raises(SimulatedCrashError):
            main(FIT)
    best_model = BlackBox.load(BEST_CHECKPOINT)
    assert best_model.epochs == BlackBox.load(LATEST_CHECKPOINT).epochs + 1
    assert resume_training("--trainer.max_epochs", str(best_model.epochs + 1)) == {best_model.epochs}
    assert_run_finished(best_model.validation["loss"])


@pytest.fixture(scope="module")
def full_disk_directory(tmp_path_factory):
    """Return the directory of a run whose disk filled up in its third epoch.

    The temporary directory is simulated to be on another file system: a rename from it fails, and a copy is truncated.
    """
    directory = tmp_path_factory.mktemp("full_disk")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_rename = os.rename

    def rename_within_directory(source, target):
        if Path(source).parent != Path(target).parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        original_rename(source, target)

    def fill_disk(_, trainer, *__):
        if trainer.current_epoch == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard_limit))

    with chdir(directory), pytest.MonkeyPatch.context() as patch, limit_file_size(soft_limit):
        patch.setattr(os, "rename", rename_within_directory)
        patch.setattr(Callback, "on_save_checkpoint", fill_disk)
        with pytest.raises(SystemExit, match=r"could not write .*\.ckpt: File too large"):
            main(FIT)
    return directory


@pytest.mark.parametrize("checkpoint", [BEST_CHECKPOINT, LATEST_CHECKPOINT], ids=["best", "latest"])
def test_full_disk_preserves_previous_checkpoint(full_disk_directory, checkpoint):
    assert BlackBox.load(full_disk_directory / checkpoint).epochs == 2


def test_resume_skips_corrupt_or_mismatched_checkpoints(full_disk_directory):
    shutil.copytree(full_disk_directory, ".", dirs_exist_ok=True)
    LATEST_CHECKPOINT.write_bytes(b"truncated")
    assert resume_training("--data.seed", "1", "--trainer.max_epochs", "1") == {0}
    assert resume_training("--trainer.max_epochs", "3") == {2}
    assert (RUN_DIRECTORY / "finished.json").exists()
