"""Construction of the Trainer for the commands and `fit_generator`, and device and rank helpers."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.multiprocessing.spawn import ProcessRaisedException

from fitlight.attribution.inference.inference_context import get_first_weight
from fitlight.core.errors import FitlightError
from fitlight.lightning.checkpoints import AtomicCheckpointIO

LIGHTNING_LOGGERS = ("pytorch_lightning", "lightning_fabric")
TRAINING_DEFAULTS: dict[str, Any] = {"gradient_clip_val": 1.0, "num_sanity_val_steps": 0, "enable_model_summary": False}
IGNORED_WARNINGS_PATTERN = (
    "many workers|the logging interval|LeafSpec|returned `?None|exists and is not empty|no optimizer"
)


class _ExplicitCheckpointConnector(_CheckpointConnector):
    """A connector that loads only the checkpoint that it is given."""

    @property
    def _hpc_resume_path(self) -> None:
        return None


class _RequeueSafeTrainer(pl.Trainer):
    """A Trainer that neither saves nor loads Lightning's requeue checkpoints. `--resume` continues a requeued job.

    Under SLURM, Lightning saves `hpc_ckpt_N.ckpt` in the root directory on SIGUSR1, and every later Trainer there loads
    it, whatever its model is.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._checkpoint_connector = _ExplicitCheckpointConnector(self)

    def save_checkpoint(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        if not Path(filepath).match("hpc_ckpt_*.ckpt"):
            super().save_checkpoint(filepath, *args, **kwargs)


class _TaskCountSlurmEnvironment(SLURMEnvironment):
    """A SLURM environment that also accepts `--ntasks` without `--ntasks-per-node`."""

    @staticmethod
    def _validate_srun_variables() -> None:
        """Do nothing, as `make_trainer` compares the number of tasks with the number of devices."""


def count_launched_processes() -> int:
    """Return the number of processes that torchrun or srun started for this command, or 1 without a launcher.

    `SLURM_NTASKS` is also set in a batch script and by `salloc`, where a command without srun is a single process.
    """
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return int(os.environ.get("WORLD_SIZE", 1))
    is_job_step = "SLURM_PROCID" in os.environ and (
        "SLURM_STEP_ID" in os.environ
        or os.environ["SLURM_PROCID"] != "0"
        or ("SLURM_NTASKS_PER_NODE" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH")
    )
    return int(os.environ["SLURM_NTASKS"]) if is_job_step else 1


def _select_slurm_environment(arguments: dict[str, Any]) -> ClusterEnvironment:
    """Return the cluster environment for a Trainer's `arguments` in a SLURM job.

    A single task that uses several devices starts its other ranks itself, as it would outside SLURM.
    """
    devices = arguments.get("devices", 1)
    device_count = len(parse_device_indices(devices) or ()) or devices
    is_single_device = str(device_count) == "1" and arguments.get("strategy", "auto") == "auto"
    if count_launched_processes() > 1:
        return _TaskCountSlurmEnvironment()
    if (node_count := arguments.get("num_nodes", 1)) > 1 and not os.environ.keys() & {"NODE_RANK", "GROUP_RANK"}:
        raise FitlightError(f"--trainer.num_nodes {node_count} needs one task per device: start the command with srun")
    return _TaskCountSlurmEnvironment() if is_single_device and node_count == 1 else LightningEnvironment()


def get_log_directory(root_directory: str | None) -> Path:
    """Return the directory that holds all runs, for a Trainer's `default_root_dir`."""
    return Path(root_directory or "") / "lightning_logs"


def ensure_list(value: Any) -> list[Any]:
    """Return a Trainer's `callbacks` or `plugins` as a list. `value` may be None, a single item or a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def make_trainer(
    arguments: dict[str, Any], callbacks: Sequence[pl.Callback], name: str = "", version: str | None = None
) -> pl.Trainer:
    """Create a Trainer that writes checkpoints atomically and by default logs to `lightning_logs/<name>/<version>`.

    Args:
        arguments: The Trainer's keyword arguments.
        callbacks: The callbacks to append to those in `arguments`.
        name: The experiment name of the default logger.
        version: The run directory's name. By default it is the next unused `version_N`.
    """
    plugins = ensure_list(arguments.get("plugins"))
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins = [*plugins, AtomicCheckpointIO()]
    has_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if not has_environment and SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        plugins = [*plugins, _select_slurm_environment(arguments)]
    arguments = {**arguments, "callbacks": [*ensure_list(arguments.get("callbacks")), *callbacks], "plugins": plugins}
    if arguments.get("accelerator") == "auto":
        arguments["accelerator"] = get_default_accelerator()
    if arguments["logger"] in (None, True):
        arguments["logger"] = TensorBoardLogger(
            get_log_directory(arguments["default_root_dir"]), name, version, default_hp_metric=False
        )
    try:
        trainer = _RequeueSafeTrainer(**arguments)
    except (ValueError, MisconfigurationException) as error:
        raise FitlightError(str(error)) from error
    process_count = 1 if has_environment else count_launched_processes()
    if process_count not in (1, trainer.num_nodes * trainer.num_devices):
        raise FitlightError(
            f"the launcher started {process_count} processes, so --trainer.num_nodes × --trainer.devices must be "
            f"{process_count}, got {trainer.num_nodes} × {trainer.num_devices}"
        )
    return trainer


def adapt_trainer_arguments(arguments: dict[str, Any], model: object) -> dict[str, Any]:
    """Return the Trainer `arguments` for explaining `model`: on the CPU, if it has no weights to move to a GPU."""
    if get_first_weight(model) is not None or arguments["accelerator"] == "cpu":
        return arguments
    device_indices = parse_device_indices(arguments["devices"])
    device_count = len(device_indices) if device_indices else arguments["devices"]
    return arguments | {"accelerator": "cpu", "devices": 1 if str(device_count) in ("auto", "-1") else device_count}


def parse_device_indices(devices: list[int] | str | int) -> list[int] | None:
    """Return the indices in a Trainer's `devices`, such as [2, 3] or "2,3", or None if it is a count."""
    if isinstance(devices, str) and "," in devices:
        return [int(index) for index in devices.split(",") if index.strip()]
    return devices if isinstance(devices, list) else None


def get_local_gpu_index() -> int:
    """Return the current CUDA device's index if it is not 0, and otherwise the index for this process's local rank."""
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    return torch.cuda.current_device() or local_rank % torch.cuda.device_count()


def is_spawn_strategy(trainer: pl.Trainer) -> bool:
    """Return whether every rank runs in a child process while this one waits, as under `ddp_spawn` and `ddp_fork`."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


@contextmanager
def unwrap_subprocess_errors() -> Iterator[None]:
    """Re-raise a child process's `FitlightError` with its one-line message instead of the remote traceback."""
    try:
        yield
    except ProcessRaisedException as error:
        _, separator, message = str(error).rpartition("FitlightError: ")
        raise FitlightError(message) if separator else error from None


def is_rank_zero() -> bool:
    """Return whether this process is global rank 0. Unlike `Trainer.is_global_zero`, it works before the rendezvous."""
    return getattr(rank_zero_only, "rank", 0) == 0


def get_default_accelerator() -> str:
    """Return "cuda" if it is available, else "cpu". MPS lacks the double precision that explainers require."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def silence_lightning() -> None:
    """Suppress Lightning's info logs, and its warnings that do not apply to in-memory data."""
    for name in LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", f".*({IGNORED_WARNINGS_PATTERN})")
