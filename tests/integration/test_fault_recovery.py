"""Recovery of `fitlight predict` from killed processes, SIGINT, a full disk and concurrent runs."""

import os
import shutil
import signal
import socket
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
import xarray
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fitlight
from fitlight.__main__ import main
from fitlight.reporting.plots import tensorboard_export as board
from fitlight.results.storage.shards import ShardHeader
from tests.support.processes import TIMEOUT_SECONDS, limit_file_size, start_module, wait_until

CHECKPOINT_DIRECTORY = Path(__file__).parents[1] / "formats/1"
SERIES_COUNT = 40
PREDICT = [
    "predict",
    "--config=fit_state.yaml",
    f"--blackbox={CHECKPOINT_DIRECTORY / 'blackbox.ckpt'}",
    f"--generator={CHECKPOINT_DIRECTORY / 'generator.ckpt'}",
    "--trainer.enable_progress_bar=false",
    "--trainer.accelerator=cpu",
    "--figures=0",
    f"--data.n_series={SERIES_COUNT}",
    "--data.n_steps=70",
]
SLOW_BATCH_SIZE = 2
SLOW_OPTIONS = [f"--data.batch_size={SLOW_BATCH_SIZE}", "--trainer.callbacks+=faults.DelayBatches"]
DEFAULT_OUTPUT = "lightning_logs/fit_state/version_0/scores.h5"
SHARD_DIRECTORY = Path(".s.h5.shards")
FAULT_CALLBACKS = """
import os, pathlib, signal, time, pytorch_lightning as pl
class DelayBatches(pl.Callback):
    def on_predict_batch_start(self, trainer, module, batch, batch_index, *_):
        pathlib.Path(f"pid{trainer.global_rank}").write_text(str(os.getpid()))
        time.sleep(0.02 if batch_index < 4 else 1)
class KillBeforeFigures(pl.Callback):
    def on_predict_end(self, *_):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def expected_scores(tmp_path_factory):
    """Return the output of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    main([*PREDICT, "--output", str(directory / "s.h5"), "--trainer.default_root_dir", str(directory)])
    return xarray.load_dataset(directory / "s.h5")


def start_predict(*options, **popen_options):
    """Start `fitlight predict --output s.h5` in a child process that can import `FAULT_CALLBACKS`."""
    Path("faults.py").write_text(FAULT_CALLBACKS)
    return start_module("fitlight", *PREDICT, "--output", "s.h5", *options, **popen_options)


def count_finished_series():
    return len({row for shard in SHARD_DIRECTORY.glob("*.zip") for row in ShardHeader.from_shard(shard).rows})


def assert_output_complete(expected_scores, path="s.h5"):
    """Assert that `path` holds `expected_scores`, and that no temporary files remain beside it."""
    xarray.testing.assert_allclose(xarray.load_dataset(path), expected_scores, rtol=0, atol=1e-5)
    assert not list(Path(path).parent.glob(".*.h5*"))


def resume_predict(*options):
    """Resume in this process, and return the number of series that were explained."""
    batch_sizes = []
    original_method = fitlight.FIT.score_batch

    def record_batch_size(self, batch, **settings):
        batch_sizes.append(len(batch.lengths))
        return original_method(self, batch, **settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitlight.FIT, original_method.__name__, record_batch_size)
        main([*PREDICT, "--resume", *options])
    return sum(batch_sizes)


@pytest.fixture(scope="module", params=[0, 1], ids=["rank0", "rank1"])
def killed_run(request, tmp_path_factory):
    """Return the directory and exit status of a two-rank run in which one rank was killed."""
    directory = tmp_path_factory.mktemp("killed")
    with chdir(directory), start_predict(*SLOW_OPTIONS, "--trainer.devices", "2") as process:
        wait_until(lambda: count_finished_series() >= 12, process)
        os.kill(int(Path(f"pid{request.param}").read_text() or process.pid), signal.SIGKILL)
        process.communicate(timeout=60)  # The pipe closes only when both ranks have exited.
    return SimpleNamespace(directory=directory, returncode=process.returncode)


def test_killed_rank_fails_run_without_output(killed_run):
    assert killed_run.returncode != 0
    assert not (killed_run.directory / "s.h5").exists()


@pytest.mark.parametrize(
    ("option", "difference"),
    [("--model.seed=1", "options"), ("--generator=mean", "generator"), ("--data.seed=1", "data")],
)
def test_resume_with_different_provenance_is_rejected_and_keeps_shards(killed_run, option, difference):
    shutil.copytree(killed_run.directory, ".", dirs_exist_ok=True)
    finished_count = count_finished_series()
    with pytest.raises(SystemExit, match=f"differs in its {difference}:"):
        main([*PREDICT, "--output", "s.h5", "--resume", option])
    assert count_finished_series() == finished_count


def test_single_rank_resume_recomputes_only_missing_and_truncated_shards(killed_run, expected_scores):
    shutil.copytree(killed_run.directory, ".", dirs_exist_ok=True)
    remaining_count = SERIES_COUNT - count_finished_series() + SLOW_BATCH_SIZE
    assert remaining_count < 32
    shard = next(SHARD_DIRECTORY.glob("*.zip"))
    shard.write_bytes(shard.read_bytes()[:-30])
    assert resume_predict("--output", "s.h5") == remaining_count
    assert_output_complete(expected_scores)


def restore_sigint_handler():
    """Undo the `SIG_IGN` that a background process inherits."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory):
    """Return a run that was stopped by SIGINT, and the error of a second run that started while it was active."""
    directory = tmp_path_factory.mktemp("interrupted")
    with chdir(directory), start_predict(*SLOW_OPTIONS, preexec_fn=restore_sigint_handler) as process:
        wait_until(lambda: count_finished_series() >= 6, process)
        with pytest.raises(SystemExit) as second_run:
            main([*PREDICT, "--output", "s.h5", "--overwrite"])
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    return SimpleNamespace(
        directory=directory, returncode=process.returncode, output=output, second_run_error=str(second_run.value)
    )


def test_concurrent_run_with_same_output_is_rejected(interrupted_run):
    assert "another run is writing s.h5" in interrupted_run.second_run_error


def test_sigint_prints_resume_hint_without_traceback(interrupted_run):
    assert interrupted_run.returncode != 0
    assert "continue with --resume" in interrupted_run.output
    assert "Traceback" not in interrupted_run.output


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_nodes_resume_single_process_run(interrupted_run, expected_scores):
    shutil.copytree(interrupted_run.directory, ".", dirs_exist_ok=True)
    finished_count = count_finished_series()
    launcher = ["torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    launcher.append(f"--master-port={find_free_port()}")
    command = ["-m", "fitlight", *PREDICT, "--output", "s.h5", "--resume", "--trainer.num_nodes", "2"]
    with (
        start_module(*launcher, "--node-rank=0", *command) as first_node,
        start_module(*launcher, "--node-rank=1", *command) as second_node,
    ):
        output = first_node.communicate(timeout=TIMEOUT_SECONDS)[0] + second_node.communicate(timeout=60)[0]
    assert first_node.returncode == second_node.returncode == 0, output
    assert f"resuming   after {finished_count} series" in output
    assert_output_complete(expected_scores)


@pytest.mark.parametrize(
    ("max_bytes", "remaining_count"), [(9_000, SERIES_COUNT), (60_000, 0)], ids=["writing", "merging"]
)
def test_full_disk_preserves_existing_output_until_resume(max_bytes, remaining_count, expected_scores, capsys):
    Path("s.h5").write_text("previous output")
    options = ["--output", "s.h5", "--overwrite", "--data.batch_size", "8"]
    with limit_file_size(max_bytes), pytest.raises(SystemExit, match=r"could not write .*s\.h5.*: File too large"):
        main([*PREDICT, *options])
    assert Path("s.h5").read_text() == "previous output"
    assert resume_predict(*options) == remaining_count
    assert_output_complete(expected_scores)


def test_resume_without_output_finds_newest_interrupted_run(expected_scores, capsys):
    with limit_file_size(60_000), pytest.raises(SystemExit):
        main([*PREDICT, "--data.batch_size", "8"])
    assert resume_predict() == 0
    assert_output_complete(expected_scores, DEFAULT_OUTPUT)


@pytest.mark.parametrize("option", ["--output=blocked/s.h5", "--trainer.default_root_dir=blocked"])
def test_unwritable_directory_is_reported_before_training(option, capsys):
    Path("blocked").write_text("a file")
    with pytest.raises(SystemExit, match="cannot write to the directory blocked"):
        main(["predict", "--config", "fit_state.yaml", option])
    assert "trained now" not in capsys.readouterr().out


def test_truncated_checkpoint_error_names_file():
    Path("truncated.ckpt").write_bytes((CHECKPOINT_DIRECTORY / "blackbox.ckpt").read_bytes()[:4000])
    with pytest.raises(SystemExit, match=r"truncated\.ckpt is damaged"):
        main([*PREDICT, "--blackbox", "truncated.ckpt"])


@pytest.mark.parametrize(("options", "output_path"), [([], DEFAULT_OUTPUT), (["--output", "s.h5"], "s.h5")])
def test_resume_after_full_disk_during_figures_only_redraws_them(options, output_path, expected_scores, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(board, board.add_figures.__name__, limit_file_size(5000)(board.add_figures))
        with pytest.raises(SystemExit, match=r"could not write .*tfevents.*too large"):
            main([*PREDICT, *options])
    assert resume_predict(*options, "--figures", "1") == 0
    assert_output_complete(expected_scores, output_path)
    assert len(EventAccumulator("lightning_logs/fit_state/version_1").Reload().Tags()["images"]) == 2


def test_resume_after_kill_between_merge_and_figures_reuses_only_matching_output(expected_scores):
    with start_predict("--trainer.callbacks+=faults.KillBeforeFigures") as process:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == -signal.SIGKILL, output
    assert Path("s.h5").exists(), output
    with pytest.raises(SystemExit, match="exists"):
        main([*PREDICT, "--output", "s.h5", "--resume", "--model.seed", "1"])
    assert resume_predict("--output", "s.h5") == 0
    assert_output_complete(expected_scores)
