"""The Python API for training and loading generators."""

import logging
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback
from pytorch_lightning.plugins.environments import LightningEnvironment

from fitlight.core.errors import FitlightError, GeneratorWarning
from fitlight.core.progress import create_progress_bar
from fitlight.core.schema import Columns, Schema
from fitlight.core.series import Array, Measured, Series, require_measured
from fitlight.data.cohort import Cohort
from fitlight.data.module import InMemoryDataModule, SeriesDataModule
from fitlight.lightning.checkpoints import MONITORED_METRIC, BestCheckpoint
from fitlight.lightning.generator import UNTRAINED_FORECASTERS, Generator, GeneratorKind
from fitlight.lightning.metrics import WeightedMean
from fitlight.runs.trainer import (
    LIGHTNING_LOGGERS,
    TRAINING_DEFAULTS,
    get_default_accelerator,
    get_local_gpu_index,
    make_trainer,
    silence_lightning,
)
from fitlight.workflows.datasets import reject_tensor_arguments


def fit_generator(
    x: Array | SeriesDataModule,
    *,
    measured: Measured | None = None,
    lengths: Array | Sequence[int] | None = None,
    feature_names: Sequence[str] | None = None,
    context: Columns | None = None,
    categorical: Columns = (),
    fill_limit: int | None = None,
    kind: GeneratorKind = "mixture",
    max_epochs: int = 30,
    patience: int = 5,
    batch_size: int = 32,
    val_share: float = 0.15,
    seed: int = 0,
    **settings: Any,
) -> Generator:
    """Train a generator, and return it with the weights of its best epoch.

    It emits a `GeneratorWarning` if the validation loss is no better than a random walk's.

    Args:
        x: A data set from `read_table`, whose splits are used. Or the model's imputed input, shaped
            [series, time, feature]. It need not be scaled.
        measured: The observation mask: booleans shaped like `x`, or `"all"`. It is required for tensors. This argument
            and the next four apply only to tensors.
        lengths: The number of steps of each series, if they differ.
        feature_names: The column names.
        context: Static, mask or time-since columns of `x`, by index or name. They are inputs, and are never forecast.
        categorical: Columns of category codes, such as embedding indices. Their samples are values that occur in `x`.
        fill_limit: The maximum number of steps for which a measurement is forward-filled: 0 if gaps hold a constant.
            By default it is inferred from `x` for each feature.
        kind: `mixture`, the paper's `latent` model, or the untrained `carry_forward` or `mean`.
        max_epochs: The maximum number of epochs.
        patience: The number of epochs without a lower validation loss after which training stops.
        batch_size: The number of series per optimizer step.
        val_share: For tensors, the fraction of the series that is held out for validation.
        seed: The seed of the validation split and of training. Torch's global random state is restored afterwards.
        **settings: Any other argument of `Generator`, such as `hidden_size` or `components`.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(200, 6, 2)
        >>> generator = fitlight.fit_generator(x, measured="all", max_epochs=3, hidden_size=8)
        >>> generator.validation["loss"] < generator.validation["random_walk"]
        True
    """
    is_trainable = kind not in UNTRAINED_FORECASTERS
    if is_trainable and max_epochs < 1:
        raise FitlightError(f"`max_epochs` must be at least 1, got {max_epochs}")
    if is_trainable and not 0 < val_share < 1:
        raise FitlightError(f"`val_share` must be in (0, 1), got {val_share}")
    if isinstance(x, SeriesDataModule):
        reject_tensor_arguments(
            measured=measured,
            lengths=lengths,
            feature_names=feature_names,
            context=context,
            categorical=categorical or None,
        )
        data = x.copy_with(batch_size=batch_size)
    else:
        series = Series.from_arrays(x, require_measured(measured), lengths)
        schema = Schema.from_columns(
            series.values.shape[2], feature_names, () if context is None else context, categorical
        )
        data = InMemoryDataModule(
            _assign_validation_split(Cohort.from_series(series, schema), val_share if is_trainable else 0, seed),
            batch_size=batch_size,
            val_share=0,
        )
    if not is_trainable:
        generator = Generator.for_data(data, fill_limit, kind=kind, **settings)
        generator.trained_on = generator.trained_on.mark_untrained()
        return generator.eval()

    with ExitStack() as stack, warnings.catch_warnings(), torch.random.fork_rng(), torch.inference_mode(False):
        for logger in map(logging.getLogger, LIGHTNING_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
        silence_lightning()
        torch.manual_seed(seed)
        checkpoint_directory = stack.enter_context(tempfile.TemporaryDirectory())
        best_callback = BestCheckpoint(checkpoint_directory)
        arguments = TRAINING_DEFAULTS | {
            "accelerator": get_default_accelerator(),
            "devices": _select_devices(x),
            "max_epochs": max_epochs,
            "default_root_dir": checkpoint_directory,
            "logger": False,
            "enable_progress_bar": False,
            "plugins": LightningEnvironment(),  # Train in this process only, even under a distributed launcher.
        }
        progress_bar = stack.enter_context(create_progress_bar("generator", max_epochs, "epochs"))
        progress_callback = LambdaCallback(on_train_epoch_end=lambda *_: progress_bar.update())
        trainer = make_trainer(
            arguments, [EarlyStopping(MONITORED_METRIC, patience=patience), best_callback, progress_callback]
        )
        with torch.enable_grad():
            generator = Generator.for_data(data, fill_limit, kind=kind, **settings)
            generator.nll = WeightedMean(sync_on_compute=False)
            trainer.fit(generator, data)
        trained_on = generator.trained_on
        generator = Generator.load(best_callback.get_best_path())
        generator.trained_on = trained_on  # Its source is the data, not the temporary checkpoint.
    if warning := generator.warning():
        warnings.warn(warning, GeneratorWarning, stacklevel=2)
    return generator


def _select_devices(x: Array | SeriesDataModule) -> list[int] | int:
    """Return the Trainer's `devices`: one CPU process, the GPU that holds `x`, or this process's GPU."""
    if get_default_accelerator() == "cpu":
        return 1
    return [x.device.index if isinstance(x, torch.Tensor) and x.is_cuda else get_local_gpu_index()]


def _assign_validation_split(cohort: Cohort, val_share: float, seed: int) -> Cohort:
    """Return `cohort` with a random fraction `val_share` of its series in the "val" split, and the rest in "train"."""
    series_count = len(cohort.ids)
    if val_share and series_count < 2:
        raise FitlightError(f"training a generator requires at least 2 series, got {series_count}")
    val_count = np.clip(round(val_share * series_count), 1, series_count - 1) if val_share else 0
    return replace(
        cohort, splits=np.where(np.random.default_rng(seed).permutation(series_count) < val_count, "val", "train")
    )


def load_generator(path: str | Path) -> Generator:
    """Load a generator without executing any code in the file, and return it in eval mode on the CPU.

    Args:
        path: A checkpoint written by `Generator.save` or `fitlight fit`.

    Example:
        >>> import torch, fitlight
        >>> fitlight.fit_generator(torch.randn(8, 6, 2), measured="all", kind="mean").save("generator.ckpt")
        >>> fitlight.load_generator("generator.ckpt").schema.names
        ['x0', 'x1']
    """
    return Generator.load(path)
