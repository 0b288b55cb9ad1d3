"""Resumption of an interrupted `fitlight predict`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DataLoader

from fitlight.core.series import Series
from fitlight.data import SeriesDataModule
from fitlight.lightning.writer import ScoresWriter
from fitlight.results.storage.shard_directory import ShardDirectory, compute_run_id

log = logging.getLogger("fitlight")


class ResumableWriter(ScoresWriter):
    """A scores writer that keeps its shards if the run is interrupted.

    Args:
        shard_directory: The output's shard directory, if the output path is known before the run's log directory.
        overwrite: Whether an existing file may be replaced.
        attributes: The attributes to store in the file.
        provenance: All inputs and settings that determine the scores.
        resume: Whether to continue from the shards of a run with the same `provenance`.
    """

    keeps_shards = True

    def __init__(
        self,
        shard_directory: ShardDirectory | None,
        overwrite: bool,
        attributes: Mapping[str, Any],
        provenance: Mapping[str, Any],
        resume: bool,
    ) -> None:
        super().__init__(
            shard_directory.output_path if shard_directory else None,
            overwrite,
            {**attributes, "provenance": compute_run_id(provenance)},
        )
        self.shard_directory = shard_directory
        self.provenance = provenance
        self.resume = resume

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # The config's paths are relative to the working directory. That is stored relative to the scores file, so
        # that it stays valid when both are moved together.
        self.attributes["folder"] = os.path.relpath(Path.cwd(), self.path.resolve().parent)

    def release_shard_directory(self) -> None:
        """Release the lock on the shard directory, so that another process can acquire it."""
        self._release_lock(keep=True)

    def begin_run(self, shard_directory: ShardDirectory) -> tuple[str, list[int]]:
        run_id, finished_rows = shard_directory.begin_run(self.provenance, self.resume)
        if finished_rows:
            log.info(f"resuming   after {len(set(finished_rows)):,} series")
        return run_id, finished_rows

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        if hasattr(self, "run_id") and ShardDirectory(self.path).is_resumable():
            log.warning(f"stopped    The finished shards are kept: continue with --resume --output {self.path}")


class RemainingSeriesDataModule(pl.LightningDataModule):
    """A DataModule of the series in `data` that `writer` has not written yet."""

    def __init__(self, data: SeriesDataModule, writer: ScoresWriter) -> None:
        super().__init__()
        self.data = data
        self.writer = writer

    def predict_dataloader(self) -> DataLoader[Series]:
        rows = np.setdiff1d(self.data.get_rows(self.data.split or "test"), self.writer.finished_rows)
        return self.data.copy_with(trainer=self.trainer).create_loader(rows)
