"""Lookup, or training on demand, of a model that matches the data and the other model in use."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fitlight.core.errors import FitlightError
from fitlight.data import SeriesDataModule
from fitlight.io.files import hash_files
from fitlight.lightning.blackbox import BlackBox
from fitlight.lightning.checkpoints import read_checkpoint
from fitlight.lightning.generator import UNTRAINED_FORECASTERS, Generator
from fitlight.lightning.retain import Retain
from fitlight.lightning.trained import TrainedModel
from fitlight.lightning.trees import Trees
from fitlight.runs.run_directory import find_newest_checkpoint, is_unfinished
from fitlight.runs.trainer import count_launched_processes

log = logging.getLogger("fitlight")
MODEL_CLASSES: dict[str, type[TrainedModel]] = {
    model_class.role: model_class for model_class in (BlackBox, Retain, Trees, Generator)
}
"""The built-in model classes, by role."""


@dataclass(frozen=True)
class LoadedModel:
    """A model and the identity of its checkpoint."""

    model: TrainedModel
    digest: str | None
    """The SHA-256 of the checkpoint file, or None for an untrained generator."""


@dataclass(frozen=True)
class ModelSource:
    """The source of models for which the user gave no checkpoint."""

    log_directory: Path
    seed: int | None
    """The seed that the user specified, if any. Only runs with this seed are used."""
    train_model: Callable[[str, SeriesDataModule], Path] | None
    """A function that trains a model of a role and returns its checkpoint, or None if training is not allowed."""


def read_blackbox_role(blackbox: str | None) -> str:
    """Return the role under which to load the `blackbox` checkpoint.

    For a generator's checkpoint it is "blackbox", so that loading rejects the file.
    """
    role = read_checkpoint(Path(blackbox).expanduser())["fitlight"]["role"] if blackbox else None
    return role if role in MODEL_CLASSES and role != Generator.role else BlackBox.role


def load_model(role: str, checkpoint: str | Path) -> LoadedModel:
    """Load a model of `role` from `checkpoint`, and log its path, validation metrics and warnings."""
    path = Path(checkpoint).expanduser()
    model = MODEL_CLASSES[role].load(path)
    display_path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    log.info(f"{model.role:<10} {display_path}\n{'':<10} best at epoch {model.epochs}: {model.summary()}")
    if is_unfinished(path.parent.parent):
        log.warning("warning    Its training did not finish: continue with `fitlight fit --resume`.")
    if warning := model.warning():
        log.warning(f"warning    {warning}")
    return LoadedModel(model, hash_files([path])[0])


def find_or_train_model(
    role: str, data: SeriesDataModule, source: ModelSource, paired_model: LoadedModel | None
) -> LoadedModel:
    """Return the newest model of `role` that was trained on the data of `paired_model`, or without one on `data`.

    If there is none, train it on `data` where `source` allows that.
    """
    fingerprint = paired_model.model.trained_on.fingerprint if paired_model else data.fingerprint
    if checkpoint := find_newest_checkpoint(source.log_directory, role, fingerprint, source.seed):
        return load_model(role, checkpoint)
    seed_text = "" if source.seed is None else f" with seed {source.seed}"
    missing = f"finished {role} run{seed_text} on the same data is in {source.log_directory}"
    if paired_model and fingerprint != data.fingerprint:
        raise FitlightError(f"no {missing} to match that {paired_model.model.role}: pass a checkpoint with --{role}")
    if source.train_model is None:
        raise FitlightError(f"no {missing}: add --train to train one, or pass a checkpoint with --{role}")
    if count_launched_processes() > 1:
        raise FitlightError(f"no {missing}: run `fitlight fit` before launching several processes")
    log.info(f"No {missing}, so one is trained now.")
    return load_model(role, source.train_model(role, data))


def resolve_generator(
    name: str | None, data: SeriesDataModule, source: ModelSource, blackbox: LoadedModel | None
) -> LoadedModel:
    """Return the generator for `name`: a checkpoint path, an untrained kind, or None for the match of `blackbox`."""
    if name in UNTRAINED_FORECASTERS:
        return LoadedModel(Generator.for_data(data, kind=name), None)
    return load_model(Generator.role, name) if name else find_or_train_model(Generator.role, data, source, blackbox)


def check_models_compatible(generator: TrainedModel, blackbox: TrainedModel) -> None:
    """Raise `FitlightError` unless both models were trained with the same features and scaling."""
    if (generator.schema.names, generator.schema.context) != (blackbox.schema.names, blackbox.schema.context):
        raise FitlightError("the black box and the generator were trained on different features")
    if generator.trained_on.scaling != blackbox.trained_on.scaling:
        raise FitlightError("the black box and the generator were trained with different scalings, on different data")
