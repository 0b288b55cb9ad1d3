"""The base class of black boxes and generators: optimizer setup, and checkpoints that record the training data."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.utilities.types import OptimizerLRScheduler

from fitlight.attribution.settings import LeftOpenRange, Range, check_setting
from fitlight.core.errors import FitlightError
from fitlight.data.module import SeriesDataModule, TrainingData
from fitlight.lightning.checkpoints import (
    FORMAT_VERSION,
    RestrictedCheckpointIO,
    parse_training_data,
    read_checkpoint,
    serialise_training_data,
    write_checkpoint,
)
from fitlight.lightning.optimizers import OPTIMIZERS, create_linear_scheduler, create_plateau_scheduler

PositiveInt = Annotated[int, Range(1)]
PositiveFloat = Annotated[float, LeftOpenRange(0)]


class TrainedModel(pl.LightningModule):
    """A model that is bound to the schema and scaling of its training data.

    Subclasses take `learning_rate` and `weight_decay`, and log `MONITORED_METRIC`.
    """

    role: ClassVar[str]
    """The model type's name in checkpoints, run directories and options."""
    has_gradients: ClassVar[bool] = True

    def __init__(self, trained_on: TrainingData) -> None:
        super().__init__()
        self.trained_on = trained_on
        self.schema = trained_on.schema
        self.validation: dict[str, float] = {}
        self.epochs = 0

    @classmethod
    def for_data(cls, data: SeriesDataModule, **arguments: Any) -> Self:
        """Create an untrained model for `data`, passing `arguments` to the constructor."""
        return cls(data.describe_training_data(), **arguments)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a checkpoint without executing any code in it, and return the model in eval mode on the CPU."""
        checkpoint = read_checkpoint(path, cls.role)
        model = cls(parse_training_data(checkpoint, Path(path)), **checkpoint["hyper_parameters"])
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        return model.eval()

    def save(self, path: str | Path) -> None:
        """Write a checkpoint that `load` and the command line can read.

        It contains no ids. The record of the training series is a hidden file beside it, which must not be shared.
        """
        checkpoint = {"state_dict": self.state_dict(), "hyper_parameters": dict(self.hparams)}
        self.on_save_checkpoint(checkpoint)
        write_checkpoint({**checkpoint, "pytorch-lightning_version": pl.__version__}, path, self.trained_on)

    def summary(self) -> str:
        """Return the validation metrics as one line of text."""
        raise NotImplementedError

    def warning(self) -> str | None:
        """Return a warning if validation shows that attributions based on this model are unreliable, else None."""
        return None

    def _check_hyperparameters(self, **annotations: object) -> None:
        """Validate each named hyperparameter against its `Literal` or `Range` annotation, and any `dropout`."""
        for name, annotation in annotations.items():
            check_setting(name, self.hparams[name], annotation)
        if not 0 <= self.hparams.get("dropout", 0) < 1:
            raise FitlightError(f"dropout must be in [0, 1), got {self.hparams['dropout']}")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.hparams
        optimizer_class = OPTIMIZERS[settings.get("optimizer", "adam")]
        optimizer = optimizer_class(self.parameters(), settings["learning_rate"], weight_decay=settings["weight_decay"])
        if settings.get("schedule") == "linear":
            return {
                "optimizer": optimizer,
                "lr_scheduler": create_linear_scheduler(optimizer, self.trainer.estimated_stepping_batches),
            }
        return {"optimizer": optimizer, "lr_scheduler": create_plateau_scheduler(optimizer)}

    def _log_epoch_metrics(self, stage: str, metrics: dict[str, torch.Tensor]) -> None:
        """Log `metrics`, which are already reduced across ranks, and store those of the "val" `stage`."""
        values = {name: float(value) for name, value in metrics.items()}
        for name, value in values.items():
            self.log(f"{stage}/{name}", value, prog_bar=name == "loss", sync_dist=True)
        if stage == "val":
            self.validation = values
            self.epochs = self.current_epoch + 1

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer:  # Lightning calls this before every write, so it also covers the user's own Trainer.
            strategy = self._trainer.strategy
            if type(strategy.checkpoint_io) is TorchCheckpointIO:
                strategy.checkpoint_io = RestrictedCheckpointIO()
            if isinstance(strategy.checkpoint_io, RestrictedCheckpointIO):
                strategy.checkpoint_io.trained_on = self.trained_on
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["fitlight"] = {
            "role": self.role,
            **serialise_training_data(self.trained_on),
            "validation": self.validation,
            "epochs": self.epochs,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["fitlight"]["fingerprint"] != self.trained_on.fingerprint:
            raise FitlightError("the checkpoint to resume from was trained on other data or data settings")
        self.validation = checkpoint["fitlight"]["validation"]
        self.epochs = checkpoint["fitlight"]["epochs"]
