"""Training of a model in a run directory, from scratch or from an interrupted run."""

import logging
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loggers import TensorBoardLogger

from fitlight.core.errors import FitlightError
from fitlight.data import SeriesDataModule
from fitlight.io.files import check_writable
from fitlight.lightning.checkpoints import MONITORED_METRIC, BestCheckpoint, LatestCheckpoint, read_checkpoint
from fitlight.lightning.generator import Generator
from fitlight.lightning.trained import TrainedModel
from fitlight.runs.generator_evaluation import judge_generator
from fitlight.runs.run_directory import LATEST_CHECKPOINT, find_unfinished_runs, lock_run_directory, mark_finished
from fitlight.runs.trainer import ensure_list, get_log_directory, is_rank_zero, make_trainer

log = logging.getLogger("fitlight")


def train_model(
    model: TrainedModel,
    data: SeriesDataModule,
    *,
    trainer_arguments: dict[str, Any],
    patience: int,
    ckpt_path: str | None,
    resume: bool,
    seed: int | None,
    config_callbacks: list[pl.Callback],
) -> Path | None:
    """Train a model, and mark its run as finished.

    Args:
        model: The untrained model.
        data: The training data.
        trainer_arguments: The Trainer's keyword arguments.
        patience: The early-stopping patience in epochs, unless `trainer_arguments` has an `EarlyStopping` callback.
        ckpt_path: A checkpoint to continue from, in a new run.
        resume: Whether to continue the newest unfinished run of this model on this data, if there is one.
        seed: The seed that the user specified, if any. Only a run with this seed is resumed.
        config_callbacks: The callbacks that save the config of a new run.

    Returns:
        The path of the best checkpoint, or None on ranks other than 0 and for runs that save no checkpoints.
    """
    name = f"{model.role}_{data.name}"
    log_directory = get_log_directory(trainer_arguments["default_root_dir"])
    if trainer_arguments["logger"] is not False:
        check_writable(log_directory)
    if ckpt_path:
        read_checkpoint(ckpt_path, model.role)  # Reject an invalid checkpoint before the run is created.
    resume_checkpoint = _find_resume_checkpoint(model, log_directory / name, seed) if resume else None
    resumed_run = resume_checkpoint.parents[1] if resume_checkpoint else None

    best_callback = BestCheckpoint()
    saves_checkpoints = trainer_arguments["enable_checkpointing"] is not False
    callbacks: list[pl.Callback] = [best_callback, LatestCheckpoint()] if saves_checkpoints else []
    callbacks += [] if resumed_run else config_callbacks
    if not any(isinstance(callback, EarlyStopping) for callback in ensure_list(trainer_arguments["callbacks"])):
        callbacks.append(EarlyStopping(MONITORED_METRIC, patience=patience))
    trainer = make_trainer(trainer_arguments, callbacks, name, resumed_run.name if resumed_run else None)
    tensorboard = trainer.logger if isinstance(trainer.logger, TensorBoardLogger) else None
    with lock_run_directory(Path(tensorboard.log_dir)) if tensorboard and is_rank_zero() else nullcontext():
        if resumed_run:
            log.info(f"resuming   {resumed_run}")
        try:
            trainer.fit(model, data, ckpt_path=resume_checkpoint or ckpt_path, weights_only=True)
        except SystemExit as error:  # Lightning raises it on SIGINT, and on SIGTERM with exit status 0.
            raise FitlightError("training was interrupted: continue with --resume") from error
        run_directory = Path(trainer.log_dir or ".")  # `log_dir` is a broadcast, so every rank must read it.
        if not trainer.is_global_zero or trainer_arguments["fast_dev_run"] or not saves_checkpoints:
            return None
        mark_finished(run_directory, model.role, data.fingerprint, best_callback.get_best_path())
        if isinstance(model, Generator) and tensorboard:
            judge_generator(Generator.load(best_callback.get_best_path()), data, split="val").to_tensorboard(
                run_directory
            )
    return best_callback.get_best_path()


def _find_resume_checkpoint(model: TrainedModel, parent_directory: Path, seed: int | None) -> Path | None:
    """Return the most advanced readable checkpoint of the newest unfinished run that matches `model` and its data.

    If a run is killed between an epoch's two checkpoint writes, `best.ckpt` is one epoch ahead of `latest.ckpt`.
    Repeating that epoch could overwrite it with a worse model.
    """
    for run_directory in find_unfinished_runs(parent_directory, seed):
        epoch_counts = {}
        for path in (run_directory / LATEST_CHECKPOINT, run_directory / LATEST_CHECKPOINT.with_stem("best")):
            with suppress(FitlightError):
                checkpoint = read_checkpoint(path, model.role)
                if (
                    checkpoint["hyper_parameters"].items() <= model.hparams.items()
                    and checkpoint["fitlight"]["fingerprint"] == model.trained_on.fingerprint
                ):
                    epoch_counts[path] = checkpoint["fitlight"]["epochs"]
        if epoch_counts:
            return max(epoch_counts, key=epoch_counts.__getitem__)
    return None
