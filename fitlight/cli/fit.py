"""Train a black box or a generator, and keep its best epoch."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path

import pytorch_lightning as pl
from jsonargparse import Namespace
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.cli import LightningArgumentParser

from fitlight.cli.parsing import (
    Command,
    Parser,
    add_shared_arguments,
    create_config_callbacks,
    find_config,
    get_explicit_seed,
)
from fitlight.core.errors import FitlightError, format_option
from fitlight.data import SeriesDataModule
from fitlight.lightning.checkpoints import read_checkpoint
from fitlight.lightning.trained import TrainedModel
from fitlight.runs.model_resolution import load_model
from fitlight.runs.trainer import TRAINING_DEFAULTS, ensure_list, parse_device_indices, unwrap_subprocess_errors
from fitlight.runs.training import train_model


class _PatienceOverride(pl.Callback):
    """A callback that reapplies `--patience`, which resuming replaces with the value in the checkpoint."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for callback in trainer.early_stopping_callbacks:
            callback.patience = self.patience


def add_arguments(parser: Parser) -> None:
    """Add the options of `fitlight fit` to `parser`."""
    add_shared_arguments(parser)
    parser.add_subclass_arguments(TrainedModel, "model", required=True, skip={"trained_on"}, instantiate=False)
    parser.add_argument("--patience", type=int, default=5, help="Stop after this many epochs without a lower loss.")
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to continue training from.")
    parser.add_argument("--resume", action="store_true", help="Resume this model's newest interrupted run.")
    parser.set_defaults({f"trainer.{key}": value for key, value in {**TRAINING_DEFAULTS, "max_epochs": 30}.items()})


def run(args: list[str]) -> None:
    """Train the model that `args` specify, and log its best checkpoint and validation metrics."""
    command = Command("fit", __doc__, add_arguments, args)
    command.refuse_options(["trainer.limit_test_batches", "trainer.limit_predict_batches"], "on training")
    if command.is_on_command_line("data.split"):  # A config's split is tolerated, as `predict` may share its data.
        raise FitlightError("--data.split has no effect on training: it selects the series that `predict` explains")
    if any(isinstance(callback, EarlyStopping) for callback in ensure_list(command.config_init.trainer.callbacks)):
        command.refuse_options(["patience"], "with an EarlyStopping callback, which has its own")
    callbacks = [_PatienceOverride(command.config.patience)] if command.is_explicit("patience") else []
    with unwrap_subprocess_errors():
        checkpoint = _train_from_config(command.parser, command.config, command.config_init.data, callbacks)
    if checkpoint:
        load_model(pkgutil.resolve_name(command.config.model.class_path).role, checkpoint)


def train_missing_model(command_config: Namespace, role: str, data: SeriesDataModule) -> Path:
    """Train a model of `role` with its bundled config, and return the path of its best checkpoint.

    The data options, seed, device and log directory come from `command_config`, the calling command's config.
    """
    parser = Parser()
    add_arguments(parser)
    # RETAIN has one bundled config for all data sets.
    config = parser.parse_path(find_config(f"{role}.yaml" if role == "retain" else f"{role}_{data.name}.yaml"))
    batch_size = config.data.init_args.batch_size
    config.data = command_config.data.clone()
    config.data.init_args.batch_size = batch_size
    for key in (
        "seed_everything",
        "resume",
        "trainer.accelerator",
        "trainer.default_root_dir",
        "trainer.enable_progress_bar",
        "trainer.deterministic",
        "trainer.benchmark",
        "trainer.detect_anomaly",
    ):
        config[key] = command_config[key]
    if device_indices := parse_device_indices(command_config.trainer.devices):
        config.trainer.devices = device_indices[:1]
    if config.seed_everything is not False:
        pl.seed_everything(config.seed_everything or 0, workers=True, verbose=False)
    checkpoint = _train_from_config(parser, config, data.copy_with(batch_size=batch_size))
    assert checkpoint
    return checkpoint


def _train_from_config(
    parser: LightningArgumentParser, config: Namespace, data: SeriesDataModule, callbacks: Sequence[pl.Callback] = ()
) -> Path | None:
    """Create and train the model of `config` with further `callbacks`, and return the result of `train_model`."""
    model = pkgutil.resolve_name(config.model.class_path).for_data(data, **config.model.init_args.as_dict())
    if config.ckpt_path:
        _check_hyperparameters_match(model, config.ckpt_path)
    trainer_arguments = dict(vars(parser.instantiate(config).trainer))
    trainer_arguments["callbacks"] = [*ensure_list(trainer_arguments["callbacks"]), *callbacks]
    return train_model(
        model,
        data,
        trainer_arguments=trainer_arguments,
        patience=config.patience,
        ckpt_path=config.ckpt_path,
        resume=config.resume,
        seed=get_explicit_seed(config),
        config_callbacks=create_config_callbacks(parser, config),
    )


def _check_hyperparameters_match(model: TrainedModel, checkpoint_path: str) -> None:
    """Raise `FitlightError` for a hyperparameter of `model` that the checkpoint's state would replace."""
    for name, stored in read_checkpoint(checkpoint_path, model.role)["hyper_parameters"].items():
        if name != "dropout" and (value := model.hparams.get(name, stored)) != stored:
            raise FitlightError(
                f"--ckpt_path restores the weights and the optimizer, so {name} cannot become {value}: "
                f"use {format_option(name, stored, prefix='model.')}"
            )
