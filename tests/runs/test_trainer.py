"""Tests of accelerator and device selection, and of the Trainer under SLURM."""

import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning.accelerators import MPSAccelerator
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.trainer.connectors import signal_connector
from pytorch_lightning.utilities import rank_zero_only

from fitlight.core.errors import FitlightError
from fitlight.runs.trainer import adapt_trainer_arguments, get_local_gpu_index, make_trainer, parse_device_indices
from tests.support.helpers import make_explainer, make_recurrent_model

GPU_ARGUMENTS = {"accelerator": "cuda", "devices": "2,3"}
CPU_ARGUMENTS = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "max_steps": 1,
    "limit_val_batches": 0,
}
FIRST_TASK = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
SRUN_TASK = FIRST_TASK | {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}


def test_model_without_weights_is_explained_on_cpu():
    explainer = make_explainer("occlusion", lambda x: x[:, -1, 0], torch.randn(3, 5, 4), by_prefix=True)
    assert adapt_trainer_arguments(GPU_ARGUMENTS, explainer.model) == {"accelerator": "cpu", "devices": 2}


def test_model_with_weights_keeps_requested_devices():
    assert adapt_trainer_arguments(GPU_ARGUMENTS, make_recurrent_model()) == GPU_ARGUMENTS


@pytest.mark.parametrize(
    ("devices", "expected"), [("2,3", [2, 3]), ("2,", [2]), ([2, 3], [2, 3]), (2, None), ("2", None)]
)
def test_device_indices_are_distinguished_from_device_counts(devices, expected):
    assert parse_device_indices(devices) == expected


@pytest.mark.parametrize(("current_device", "expected"), [(0, 3), (2, 2)])
def test_gpu_index_is_selected_device_or_local_rank(current_device, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current_device)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert get_local_gpu_index() == expected


def test_auto_accelerator_never_selects_mps(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda: True)
    trainer = make_trainer(CPU_ARGUMENTS | {"accelerator": "auto"}, [])
    assert trainer.strategy.root_device.type in ("cpu", "cuda")


@pytest.fixture
def set_environment(monkeypatch):
    """Return a function that sets environment variables for the test. Lightning's global rank is restored too."""
    monkeypatch.setattr(rank_zero_only, "rank", 0)

    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


def test_requeue_checkpoint_in_root_directory_is_not_loaded(set_environment):
    set_environment(FIRST_TASK | {"SLURM_NTASKS": "1"})
    Path("hpc_ckpt_1.ckpt").write_text("the checkpoint of another model")
    trainer = make_trainer(CPU_ARGUMENTS, [])
    trainer.fit(BoringModel())
    assert trainer.global_step == 1


def test_requeue_signal_requeues_job_without_saving_checkpoint(set_environment, monkeypatch):
    set_environment(FIRST_TASK | {"SLURM_NTASKS": "1"})
    commands = []
    monkeypatch.setattr(signal_connector, "call", commands.append)
    callback = LambdaCallback(on_train_batch_end=lambda *_: signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, None))
    make_trainer(CPU_ARGUMENTS, [callback]).fit(BoringModel())
    assert commands == [["scontrol", "requeue", "7"]]
    assert not list(Path().iterdir())


@pytest.mark.parametrize("device_count", [1, 2])
@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "4"},
        {"SLURM_NTASKS": "1"},
        FIRST_TASK | {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4", "ENVIRONMENT": "BATCH"},
        SRUN_TASK | {"SLURM_NTASKS": "1"},
    ],
    ids=["salloc", "salloc_one_task", "batch_script", "srun_one_task"],
)
def test_single_slurm_process_starts_its_own_ranks(variables, device_count, set_environment):
    set_environment(variables)
    trainer = make_trainer(CPU_ARGUMENTS | {"devices": device_count}, [])
    assert trainer.world_size == device_count
    assert device_count == 1 or not trainer.strategy.cluster_environment.creates_processes_externally


def test_srun_without_tasks_per_node_supplies_ranks(set_environment):
    set_environment(SRUN_TASK | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"})
    trainer = make_trainer(CPU_ARGUMENTS | {"devices": 2}, [])
    assert (trainer.global_rank, trainer.world_size) == (1, 2)


@pytest.mark.parametrize(
    ("variables", "arguments", "pattern"),
    [
        (SRUN_TASK, {"devices": 1}, "started 2 processes.* got 1 × 1"),
        (SRUN_TASK, {"devices": 3}, "started 2 processes.* got 1 × 3"),
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2"}, {"devices": 1}, "started 2 processes"),
        ({"SLURM_NTASKS": "2"}, {"num_nodes": 2}, "start the command with srun"),
    ],
)
def test_device_count_that_launcher_contradicts_is_rejected(variables, arguments, pattern, set_environment):
    set_environment(variables)
    with pytest.raises(FitlightError, match=pattern):
        make_trainer(CPU_ARGUMENTS | arguments, [])
