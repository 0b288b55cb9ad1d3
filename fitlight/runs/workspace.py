"""The workspace of a command: a black box, the data prepared for it, and the construction of its explainers."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.core.background import BackgroundSample
from fitlight.core.errors import FitlightError
from fitlight.core.schema import Schema
from fitlight.data.module import SeriesDataModule, Split, TrainingData
from fitlight.io.files import hash_files
from fitlight.lightning.classifier import Classifier
from fitlight.lightning.generator import UNTRAINED_FORECASTERS
from fitlight.runs.model_resolution import (
    LoadedModel,
    ModelSource,
    check_models_compatible,
    find_or_train_model,
    load_model,
    read_blackbox_role,
    resolve_generator,
)
from fitlight.runs.saved_predictions import validate_user_model
from fitlight.runs.user_model import UserModel
from fitlight.runs.variants import Variant
from fitlight.workflows.provenance import get_version

log = logging.getLogger("fitlight")


@dataclass(frozen=True)
class PreparedExplainer:
    """An explainer and its provenance."""

    explainer: AttributionMethod
    provenance: dict[str, Any]
    """Everything that determines its scores, as JSON values."""
    checkpoint_hashes: dict[str, str]
    """The hashes of its models' checkpoints, by role."""


@dataclass(frozen=True)
class Workspace:
    """A black box and its data, with the generators and backgrounds that its explainers share."""

    data: SeriesDataModule
    runs: ModelSource
    schema: Schema
    """The schema of the scores."""
    model_arguments: dict[str, Any]
    """The model, its task and its output type, as keyword arguments of an explainer."""
    weights_hash: str
    """The hash of the black box's checkpoint or weights file, or "" if it has none."""
    blackbox: LoadedModel | None
    """None for a user-defined model."""
    user_model: UserModel
    generator_cache: dict[str | None, LoadedModel]
    """The generators loaded so far, by the name under which they were requested."""

    @property
    def split(self) -> Split:
        return self.data.split or "test"

    @property
    def rows(self) -> np.ndarray:
        """The cohort rows of `split`."""
        return self.data.get_rows(self.split)

    @property
    def training_data(self) -> TrainingData | None:
        """The training data of the black box, or for a user-defined model that of the first trained generator."""
        models = (self.blackbox, *self.generator_cache.values())
        return next((loaded.model.trained_on for loaded in models if loaded and loaded.digest), None)

    @cached_property
    def background(self) -> BackgroundSample:
        """The background of the methods that use no generator."""
        background = self.data.get_background(self.training_data)
        series_count = len(background.series.lengths)
        log.info(f"background {series_count:,} series of {self.data.name}, from the split {self.data.background_split}")
        return background

    @cached_property
    def why_background(self) -> BackgroundSample:
        """The background from which `Why` computes its baseline."""
        return self.data.get_background(self.training_data, for_why=True)

    def get_generator(self, name: str | None) -> LoadedModel:
        """Return the generator `name`, after checking a trained one against the black box, or else the data."""
        if name not in self.generator_cache:
            self.generator_cache[name] = resolve_generator(name, self.data, self.runs, self.blackbox)
        generator = self.generator_cache[name]
        if generator.digest and self.blackbox:
            check_models_compatible(generator.model, self.blackbox.model)
        elif generator.digest:
            self.data.prepare_for(generator.model.trained_on)  # Raises if the preprocessing differs.
        return generator

    def prepare_explainer(self, variant: Variant) -> PreparedExplainer:
        """Instantiate `variant` with the model, generator or background that it needs, training any that is missing."""
        method = variant.method
        arguments = {**self.model_arguments, **variant.settings}
        role = self.blackbox.model.role if self.blackbox else "blackbox"
        model_hash = self.weights_hash
        if method.model_role not in (role, "blackbox"):
            role = method.model_role
            self_explaining = find_or_train_model(role, self.data, self.runs, self.blackbox)
            arguments["model"] = self_explaining.model
            model_hash = self_explaining.digest or ""
        generator = self.get_generator(variant.generator) if issubclass(method, GeneratorMethod) else None
        arguments |= {"generator": generator.model} if generator else {"background": self.background}
        explainer = method(**arguments).for_job(next(self.data.batches(self.split)), len(self.rows))
        provenance = {
            "blackbox": [model_hash, self.user_model.is_specified and asdict(self.user_model)],
            "generator": generator and (generator.digest or variant.generator),
            "version": get_version(),
            "method": method.name,
            "options": explainer.settings,
            "data": self.data.fingerprint,
            "split": self.split,
        }
        hashes = {role: model_hash} | ({"generator": generator.digest} if generator and generator.digest else {})
        return PreparedExplainer(explainer, json.loads(json.dumps(provenance, default=str)), hashes)


def open_workspace(
    data: SeriesDataModule,
    runs: ModelSource,
    methods: Sequence[type[AttributionMethod]],
    user_model: UserModel,
    blackbox_path: str | None,
    generator_name: str | None,
) -> Workspace:
    """Read the data and resolve the black box. Explicit checkpoints are checked against the data before any training.

    Args:
        data: The data set, as configured by the user.
        runs: The source of models that are not given explicitly.
        methods: The methods that will run.
        user_model: The `--own.*` options.
        blackbox_path: A checkpoint, or the weights of `user_model`.
        generator_name: A checkpoint, or the name of an untrained generator.
    """
    roles = {method.model_role for method in methods}
    role = "blackbox" if user_model.is_specified or len(roles) > 1 else min(roles)
    if blackbox_path and not user_model.is_specified:
        role = read_blackbox_role(blackbox_path)
    if (user_model.is_specified or blackbox_path) and (other_roles := roles - {role, "blackbox"}):
        raise FitlightError(f"{min(other_roles)} is a self-explaining model, so it explains no other black box")
    model_arguments = user_model.build_model_arguments(blackbox_path) if user_model.is_specified else {}
    blackbox = load_model(role, blackbox_path) if blackbox_path and not user_model.is_specified else None
    generator = (
        load_model("generator", generator_name)
        if generator_name and generator_name not in UNTRAINED_FORECASTERS
        else None
    )
    generator_cache = {generator_name: generator} if generator else {}
    data = data.copy_with(split=data.split or "all") if user_model.is_specified else data
    if trained := blackbox or generator:
        data = data.prepare_for(trained.model.trained_on)
    data.get_rows("all")  # Read the data now, so that a data error is reported before a missing model is.
    if user_model.is_specified:
        validate_user_model(user_model, model_arguments, data)
        digest = hash_files([Path(blackbox_path).expanduser()])[0] if blackbox_path else ""
        return Workspace(data, runs, data.cohort.schema, model_arguments, digest, None, user_model, generator_cache)
    blackbox = blackbox or find_or_train_model(role, data, runs, generator)
    model = blackbox.model
    assert isinstance(model, Classifier)
    data = data.prepare_for(model.trained_on)
    return Workspace(
        data,
        runs,
        model.schema,
        model.get_explainer_arguments(),
        blackbox.digest or "",
        blackbox,
        user_model,
        generator_cache,
    )
