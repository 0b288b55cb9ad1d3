"""The checkpoint format, and the callbacks and the I/O plugin that write it."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from fitlight.core.errors import FitlightError
from fitlight.core.imputation import UNLIMITED_FILL
from fitlight.core.schema import Schema
from fitlight.core.statistics import FeatureStatistics
from fitlight.data.cache import hash_json
from fitlight.data.membership import SplitRecord
from fitlight.data.module import TrainingData
from fitlight.data.scaling import Scaling
from fitlight.data.validation.compatibility import TrainingDistribution
from fitlight.io.files import check_format_version
from fitlight.io.tensor_files import load_tensors, save_tensors

FORMAT_VERSION = 2
MONITORED_METRIC = "val/loss"


class BestCheckpoint(ModelCheckpoint):
    """A callback that saves the epoch with the lowest validation loss. It coexists with any other `ModelCheckpoint`."""

    state_key = "best"

    def __init__(self, directory: str | None = None) -> None:
        super().__init__(directory, "best", monitor=MONITORED_METRIC)

    def get_best_path(self) -> Path:
        """Return the checkpoint's path, or raise `FitlightError` if no epoch had a finite validation loss."""
        if not self.best_model_path:
            raise FitlightError("training ended before its first validation, so there is no checkpoint")
        if self.best_model_score is not None and not self.best_model_score.isfinite():
            raise FitlightError(
                "the validation loss was never finite: lower `learning_rate`, or check the data for extreme values"
            )
        return Path(self.best_model_path)


class LatestCheckpoint(ModelCheckpoint):
    """A callback that saves the last complete epoch, to resume training from."""

    state_key = "latest"

    def __init__(self) -> None:
        super().__init__(filename="latest", enable_version_counter=False)


class RestrictedCheckpointIO(TorchCheckpointIO):
    """A plugin that replaces local checkpoints atomically, with permissions no wider than the training data's.

    Lightning's default writes to the temporary directory, then copies over the old file if that is on another disk.
    """

    trained_on: TrainingData | None = None
    """The training data of the model that is being saved."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        elif self.trained_on and "fitlight" in checkpoint:
            write_checkpoint(checkpoint, path, self.trained_on)
        else:
            save_tensors(checkpoint, path)


class AtomicCheckpointIO(RestrictedCheckpointIO):
    """The plugin of fitlight's own Trainers, which also validates and upgrades the checkpoints that it loads."""

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path, trained_on: TrainingData) -> None:
    """Write `checkpoint` with its source's permissions, and any split record beside it for its owner only."""
    if trained_on.members:
        fields = {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for name, value in vars(trained_on.members).items()
        }
        save_tensors(fields, _get_split_record_path(path, trained_on.fingerprint), is_private=True)
    save_tensors(checkpoint, path, trained_on.source_files)


def _get_split_record_path(checkpoint_path: str | Path, fingerprint: str) -> Path:
    """Return the hidden file that all checkpoints of one directory and one training data `fingerprint` share."""
    return Path(checkpoint_path).with_name(f".private-splits-{hash_json(fingerprint)}")


def _read_split_record(stored: dict[str, Any], checkpoint_path: Path) -> SplitRecord | None:
    """Return the record beside the checkpoint if it is readable, else any that an older checkpoint has in `stored`."""
    with suppress(FitlightError, TypeError, AttributeError):
        fields = load_tensors(_get_split_record_path(checkpoint_path, stored["fingerprint"]), "split record")
        arrays = {name: value.numpy() for name, value in fields.items() if torch.is_tensor(value)}
        return SplitRecord(**(fields | arrays))
    return SplitRecord.from_id_hashes(stored["members"], stored["fingerprint"]) if stored.get("members") else None


def read_checkpoint(path: str | Path, role: str | None = None) -> dict[str, Any]:
    """Return the checkpoint at `path`, upgraded to the current format version.

    Raises:
        FitlightError: If the file is not a fitlight checkpoint, or if `role` is given and differs from the stored one.
    """
    checkpoint = load_tensors(path, role or "blackbox")
    if not isinstance(checkpoint, dict) or "fitlight" not in checkpoint:
        raise FitlightError(
            f"{path} is not a fitlight checkpoint; the `fitlight` command loads custom models with --own.class_path"
        )
    check_format_version(path, checkpoint["format_version"], FORMAT_VERSION)
    if role not in (None, checkpoint["fitlight"]["role"]):
        raise FitlightError(f"{path} holds a {checkpoint['fitlight']['role']}, not a {role}")
    if checkpoint["format_version"] == 1:
        _upgrade_version_1(checkpoint)
    return checkpoint


def serialise_training_data(trained_on: TrainingData) -> dict[str, Any]:
    """Return the fields of `trained_on` that a checkpoint stores. None of them identifies a series or a patient."""
    stored = asdict(replace(trained_on, members=None))
    del stored["members"], stored["source_files"]
    return stored


def parse_training_data(checkpoint: dict[str, Any], path: Path) -> TrainingData:
    """Return the training data's metadata that `checkpoint`, read from `path`, stores."""
    stored = checkpoint["fitlight"]
    return TrainingData(
        schema=Schema.from_dict(stored["schema"]),
        scaling=Scaling(**stored["scaling"]),
        fingerprint=stored["fingerprint"],
        statistics=stored["statistics"] and FeatureStatistics(**stored["statistics"]),
        random_walk=stored["random_walk"],
        typical=stored["typical"],
        usual_rate=stored["usual_rate"],
        usual=stored.get("usual") and TrainingDistribution(**stored["usual"]),
        members=_read_split_record(stored, path.resolve()),
        source_files=(path.resolve(),),
    )


def _upgrade_version_1(checkpoint: dict[str, Any]) -> None:
    """Convert `checkpoint` from format version 1 to the current layout, in place."""
    stored = checkpoint["fitlight"]
    extras = stored.pop("extras")
    stored.update(statistics=extras.get("facts"), random_walk=extras.get("random_walk"), typical=None, usual_rate=None)
    if statistics := stored["statistics"]:
        statistics["names"] = Schema.from_dict(stored["schema"]).names
        statistics["step_size"] = statistics.pop("walk")
        statistics["fill_limit"] = [UNLIMITED_FILL if forward else 0 for forward in stored["scaling"]["forward"]]
    if stored["role"] == "retain":
        checkpoint["state_dict"] = {f"network.{name}": tensor for name, tensor in checkpoint["state_dict"].items()}
    callback_states = checkpoint.get("callbacks", {})
    for key in [key for key in callback_states if key.startswith("ModelCheckpoint")]:
        callback_states["best" if MONITORED_METRIC in key else "latest"] = callback_states.pop(key)
