"""The callback that streams explanations into the scores file."""

import os
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import BasePredictionWriter
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.data.loading import CohortSubset
from fitlight.io.files import check_output_path
from fitlight.lightning.explain import ExplainModule, PredictOutput
from fitlight.lightning.ranks import RANK_FAILURE_MESSAGE, synchronize_ranks
from fitlight.lightning.unified import UnifiedTrainerMixin
from fitlight.results.layout import SERIES_ARRAYS, STEP_AXES
from fitlight.results.storage.shard_directory import ShardDirectory
from fitlight.results.storage.shards import ShardHeader, write_shard
from fitlight.workflows.provenance import append_warnings


class ScoresWriter(UnifiedTrainerMixin, BasePredictionWriter):
    """A callback that writes each batch to a shard while the next is explained, and merges the shards atomically.

    Call `Trainer.predict` with `return_predictions=False`, or Lightning keeps every batch in memory too.

    Args:
        path: The scores file, by default `scores.h5` in the run's log directory. All ranks must share its directory.
        overwrite: Whether an existing file may be replaced.
        attributes: Additional HDF5 attributes of the file: strings or numbers.

    Example:
        >>> import torch, fitlight, pytorch_lightning as pl
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.Occlusion(lambda x: x[:, -1, 0], background, task="binary", output="logits")
        >>> batches = torch.utils.data.DataLoader(list(zip(x, x > 0)), batch_size=4)
        >>> writer = fitlight.ScoresWriter("occlusion.h5")
        >>> trainer = pl.Trainer(accelerator="cpu", callbacks=[writer], logger=False, enable_progress_bar=False)
        >>> trainer.predict(fitlight.ExplainModule(explainer), batches, return_predictions=False)
        >>> writer.path.exists()
        True
    """

    unified_base_name = "callbacks.BasePredictionWriter"
    keeps_shards = False
    """Whether an interrupted run keeps the shards of its finished batches."""

    def __init__(
        self, path: str | Path | None = None, overwrite: bool = False, attributes: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__("batch")
        self.requested_path = Path(path).expanduser() if path else None
        self.overwrite = overwrite
        self.attributes = dict(attributes or {})
        self.shard_directory: ShardDirectory | None = None
        self._pending_write: Future[None] | None = None

    @cached_property
    def path(self) -> Path:
        """The path of the scores file."""
        if self.requested_path is None:
            raise FitlightError(
                "`ScoresWriter.path` has no default before `Trainer.predict` starts, or outside the writing process"
            )
        return self.requested_path

    def begin_run(self, shard_directory: ShardDirectory) -> tuple[str, list[int]]:
        """Start a run on the first rank, and return its id and the rows that are already finished."""
        return shard_directory.begin_run({"run": uuid.uuid4().hex}, resume=False)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Resolve `path`. For prediction, lock the shard directory and share the run's id among the ranks."""
        super().setup(trainer, pl_module, stage)
        self.path = self.requested_path or Path(trainer.log_dir or ".").expanduser() / "scores.h5"
        if stage != "predict":
            return
        self.shard_directory = self.shard_directory or ShardDirectory(self.path)
        if trainer.is_global_zero:
            check_output_path(self.path, self.overwrite)
            self.shard_directory.acquire_lock()
        run_state = self.begin_run(self.shard_directory) if trainer.is_global_zero else ("", [])
        self.run_id, self.finished_rows = synchronize_ranks(trainer, run_state)
        self._written_count = 0
        self._parent_pid = os.getppid()

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if len(trainer.num_predict_batches) != 1:
            raise FitlightError(
                f"a scores file holds one DataLoader, got {len(trainer.num_predict_batches)}: call predict for each"
            )

    def write_on_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        prediction: PredictOutput | None,
        batch_indices: Sequence[int] | None,
        *_: Any,
    ) -> None:
        """Write the explanation of one batch to a new shard, on a background thread."""
        if trainer.received_sigterm:
            raise SystemExit("fitlight: stopped by SIGTERM")
        if trainer.local_rank and os.getppid() != self._parent_pid:
            raise FitlightError(f"the parent process {self._parent_pid} of this rank has exited")
        if prediction is None:
            return
        assert self.shard_directory
        assert isinstance(pl_module, ExplainModule)
        series, explanation = prediction
        series_count = len(series.lengths)
        rows = list(batch_indices or ()) if series.rows is None else series.rows.tolist()
        if not rows and trainer.world_size > 1:
            raise FitlightError(
                'the DataLoader provides no batch indices: add the series indices to each batch, as "rows"'
            )
        rows = rows or list(range(self._written_count, self._written_count + series_count))
        arrays: dict[str, Any] = {"series": list(map(str, rows))} | dict(explanation.arrays)
        arrays.pop("subset", None)
        series_arrays = {name: _convert_to_builtin(arrays.pop(name)) for name in SERIES_ARRAYS if name in arrays}
        step_shapes = {name: list(array.shape[2:]) for name, array in arrays.items() if name in STEP_AXES}
        attributes = {name: _convert_to_builtin(value) for name, value in explanation.attrs.items()}
        attributes = {**attributes, **self.attributes, "schema": attributes["schema"]}
        dataset = getattr(trainer.predict_dataloaders, "dataset", None)
        attributes = append_warnings(attributes, dataset.warnings if isinstance(dataset, CohortSubset) else ())
        header = ShardHeader(rows, series_arrays, step_shapes, explanation.subset or [], attributes)
        self._wait_for_write()
        executor = ThreadPoolExecutor(1, "fitlight-writer")
        self._pending_write = executor.submit(
            _write_tensors, self.shard_directory.create_shard_path(self.run_id), header, arrays
        )
        executor.shutdown(wait=False)
        self._written_count += series_count

    def _wait_for_write(self) -> None:
        """Block until the pending shard is written, and raise any error of the writer thread."""
        future = self._pending_write
        self._pending_write = None
        if future:
            future.result()

    def on_predict_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Merge the shards of all ranks on the first rank. If that fails, every rank raises."""
        assert self.shard_directory
        self._wait_for_write()
        synchronize_ranks(trainer)
        is_merged = False
        try:
            if trainer.is_global_zero:
                dataset = getattr(trainer.predict_dataloaders, "dataset", None)
                self.shard_directory.merge_run(self.run_id, self.overwrite, getattr(dataset, "source_files", ()))
                is_merged = True
        finally:  # The other ranks wait for the outcome, even after a failure.
            is_merged = synchronize_ranks(trainer, is_merged)
        if not is_merged:
            raise FitlightError(RANK_FAILURE_MESSAGE)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._release_lock(keep=False)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        with suppress(OSError):
            self._wait_for_write()
        self._release_lock(self.keeps_shards)

    def _release_lock(self, keep: bool) -> None:
        """Unlock the shard directory. It is deleted, unless `keep` is true and it holds finished work."""
        if self.shard_directory:
            self.shard_directory.release_lock(keep)
        self.shard_directory = None


def _write_tensors(path: Path, header: ShardHeader, arrays: Mapping[str, Tensor]) -> None:
    """Copy `arrays` to the CPU as float32, and write them as a shard."""
    write_shard(path, header, {name: array.float().cpu().numpy() for name, array in arrays.items()})


def _convert_to_builtin(value: Any) -> Any:
    """Return a tensor or a NumPy value as Python lists and scalars, and any other value unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value
