"""Restoring the model and the data of a `predict` run from the attributes of its scores file."""

import inspect
import json
from collections.abc import Mapping
from contextlib import chdir
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from fitlight.cli.parsing import Parser
from fitlight.core.errors import FitlightError
from fitlight.data import SeriesDataModule
from fitlight.explainers.methods import METHODS
from fitlight.io.files import hash_files
from fitlight.runs.model_resolution import ModelSource
from fitlight.runs.trainer import get_log_directory
from fitlight.runs.user_model import UserModel, import_object
from fitlight.runs.workspace import Workspace, open_workspace


def restore_workspace(scores_path: Path, attributes: Mapping[str, Any], blackbox_path: Path | None) -> Workspace:
    """Return the workspace of the `predict` run that wrote a scores file. Nothing is trained or downloaded.

    Args:
        scores_path: The scores file.
        attributes: Its HDF5 attributes.
        blackbox_path: The model's checkpoint or weights. By default the recorded path and the log directory are
            searched for a file with the recorded hash.
    """
    if "config" not in attributes:
        raise FitlightError(
            f"{scores_path} was not written by fitlight predict, so its model is unknown: use fitlight.Why"
        )
    config = yaml.safe_load(attributes["config"])
    parser = Parser()
    parser.add_lightning_class_args(SeriesDataModule, "data", subclass_mode=True)
    parser.add_class_arguments(UserModel, "own")
    instances = parser.instantiate(
        parser.parse_object({"data": config["data"], "own": config["own"] | {"predictions": None}})
    )
    instances.data.url = None
    if instances.own.is_specified:
        _check_import_targets(instances.own, scores_path)

    # The config's paths are relative to the run's working directory, which is stored relative to the scores file.
    working_directory = (scores_path.resolve().parent / attributes["folder"]) if "folder" in attributes else Path.cwd()
    blackbox_path = blackbox_path and blackbox_path.expanduser().resolve()
    with chdir(working_directory if working_directory.is_dir() else Path.cwd()):
        log_directory = get_log_directory(config["trainer"].get("default_root_dir"))
        hashes = json.loads(attributes["checkpoints"])
        expected_hash = next(digest for role, digest in hashes.items() if role != "generator")
        recorded_paths = [Path(config["blackbox"]).expanduser()] if config.get("blackbox") else []
        candidates = (
            [blackbox_path] if blackbox_path else chain(recorded_paths, log_directory.glob("*/*/checkpoints/*.ckpt"))
        )
        checkpoint = next(
            (str(path) for path in candidates if path.is_file() and hash_files([path]) == [expected_hash]), None
        )
        if (expected_hash or blackbox_path) and not checkpoint:
            subject = f"{blackbox_path} is not" if blackbox_path else f"no checkpoint in {log_directory.resolve()} is"
            raise FitlightError(f"{subject} the model that {scores_path} explains: pass its path as --blackbox")
        runs = ModelSource(log_directory, None, None)
        return open_workspace(instances.data, runs, [METHODS["fit"]], instances.own, checkpoint, None)


def _check_import_targets(user_model: UserModel, scores_path: Path) -> None:
    """Refuse a class that is neither an `nn.Module` nor local, and an adapter that is not local.

    An untrusted scores file must not make fitlight instantiate an arbitrary class. So this runs before the change to
    the directory that the file records, and "local" refers to the caller's working directory.
    """
    target = import_object(user_model.class_path or "")
    if inspect.isclass(target) and not issubclass(target, nn.Module) and not _is_defined_locally(target):
        raise FitlightError(
            f"{scores_path} names {user_model.class_path}, "
            "which is neither an nn.Module nor defined in the working directory"
        )
    if user_model.adapter and not _is_defined_locally(import_object(user_model.adapter)):
        raise FitlightError(
            f"{scores_path} names the adapter {user_model.adapter}, which is not defined in the working directory"
        )


def _is_defined_locally(target: object) -> bool:
    """Return whether the source of `target` is under the working directory, and outside any installed package."""
    source = Path(getattr(inspect.getmodule(target), "__file__", None) or "/").resolve()
    return source.is_relative_to(Path.cwd()) and "site-packages" not in source.parts and "lib" not in source.parts
