"""The options that `predict` and `evaluate` share, and their conversion to a workspace and method variants."""

import inspect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from fitlight.attribution.groups import find_groups
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.attribution.methods.fit import find_subsets
from fitlight.cli.fit import train_missing_model
from fitlight.cli.parsing import Command, Parser, add_shared_arguments, get_explicit_seed, log
from fitlight.cli.settings import Settings, get_explicit_settings
from fitlight.core.errors import FitlightError
from fitlight.io.files import check_writable
from fitlight.lightning.generator import UNTRAINED_FORECASTERS
from fitlight.runs.model_resolution import ModelSource
from fitlight.runs.trainer import get_log_directory
from fitlight.runs.user_model import UserModel, import_object
from fitlight.runs.variants import Variant, get_method_class
from fitlight.runs.workspace import Workspace, open_workspace

BATCH_LIMIT_OPTIONS = ("fast_dev_run", "limit_predict_batches")
PREDICTION_TRAINER_OPTIONS = {
    *("accelerator", "strategy", "devices", "num_nodes", "precision", "plugins", "use_distributed_sampler"),
    *("logger", "callbacks", "default_root_dir", "enable_progress_bar", "profiler", "barebones"),
    *("deterministic", "benchmark", "inference_mode", "detect_anomaly", *BATCH_LIMIT_OPTIONS),
}
"""The arguments of the Trainer that affect `Trainer.predict`."""


def add_explainer_arguments(parser: Parser) -> None:
    """Add the options for the Trainer, the data, the models and the methods' settings to `parser`."""
    add_shared_arguments(parser)
    parser.add_class_arguments(Settings, "model")
    parser.add_class_arguments(UserModel, "own")
    default = "By default the best checkpoint of the newest finished run on this data."
    parser.add_argument("--blackbox", type=str | None, help=f"A checkpoint, or your own model's weights. {default}")
    parser.add_argument("--generator", type=str | None, help=f"A checkpoint, carry_forward or mean. {default}")
    parser.add_argument("--train", action="store_true", help="On your own data, train any missing model.")
    parser.add_argument("--groups", type=int | None, help="Also score this many groups of correlated features.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")


def is_training_allowed(command: Command) -> bool:
    """Return whether missing models may be trained: always on a built-in data set, and otherwise with `--train`."""
    return command.config_init.data.built_in or command.config.train


def get_batch_limits(command: Command) -> dict[str, Any]:
    """Return the Trainer's options that cut a run short, if set. They distinguish its provenance from a full run's."""
    return {name: value for name in BATCH_LIMIT_OPTIONS if (value := command.config.trainer[name])}


def _refuse_unused_options(command: Command, specs: Sequence[str]) -> None:
    """Raise `FitlightError` for a Trainer, generator or `--own.*` option that has no effect on the methods `specs`."""
    config = command.config
    command.refuse_options(
        [f"trainer.{name}" for name in vars(config.trainer) if name not in PREDICTION_TRAINER_OPTIONS],
        "here, as missing models are trained with their bundled configs: train them with `fitlight fit`",
    )
    if "mixed" in str(config.trainer.precision) or str(config.trainer.precision) in ("16", "bf16"):
        command.refuse_options(["trainer.precision"], "on explainers, which disable mixed precision")
    specs_without_generator = [spec for spec in specs if not issubclass(get_method_class(spec), GeneratorMethod)]
    for spec in specs_without_generator:
        if re.search("[:,]generator=", spec):
            raise FitlightError(f"{spec}: the method uses no generator")
    # A checkpoint always has an effect, as it determines the scaling and the search for the black box. A config's
    # generator belongs to that config's method, as its settings do.
    is_untrained = config.generator in UNTRAINED_FORECASTERS and command.is_on_command_line("generator")
    if is_untrained and len(specs_without_generator) == len(specs):
        command.refuse_options(["generator"], f"on {' or '.join(specs)}, which uses no generator")
    user_model = command.config_init.own
    if user_model.window is None:
        command.refuse_options(["own.pad"], "without --own.window")
    if user_model.task != "regression":
        command.refuse_options(["own.variance"], "without --own.task regression")
    if user_model.arguments and user_model.class_path and not inspect.isclass(import_object(user_model.class_path)):
        command.refuse_options(["own.arguments"], f"on {user_model.class_path}, which is not a class")


def prepare_workspace(command: Command, specs: Sequence[str]) -> tuple[Workspace, dict[str, Variant]]:
    """Return the workspace of `command`, and the variant of each method spec, by spec.

    The settings, subsets and groups are validated here, before any generator is trained.
    """
    config = command.config
    instances = command.config_init
    methods = [get_method_class(spec) for spec in specs]
    shared_settings = get_explicit_settings(instances.model, methods, command.args, command.config_files)
    variants = {spec: Variant.from_spec(spec, shared_settings, config.generator) for spec in specs}
    _refuse_unused_options(command, specs)
    subset_variants = [variant for variant in variants.values() if "subsets" in variant.method.get_setting_names()]
    if config.groups is not None and not subset_variants:
        raise FitlightError(f"--groups requires a method that scores subsets, got {methods[0].name}")
    log_directory = get_log_directory(config.trainer.default_root_dir)
    if config.trainer.logger is not False:
        check_writable(log_directory)
    train_model = partial(train_missing_model, config) if is_training_allowed(command) else None
    runs = ModelSource(log_directory, get_explicit_seed(config), train_model)
    workspace = open_workspace(instances.data, runs, methods, instances.own, config.blackbox, config.generator)

    feature_names = workspace.schema.names
    subset_columns = find_subsets(shared_settings.get("subsets"), feature_names, workspace.schema.context)
    if config.groups is not None:
        groups = find_groups(workspace.background, config.groups)
        log.info("\n".join(f"group      {name}: {', '.join(map(str, members))}" for name, members in groups.items()))
        if duplicates := groups.keys() & subset_columns:
            raise FitlightError(f"the subset name {min(duplicates)} is also a name that --groups assigns: rename it")
        subsets = {name: [feature_names[column] for column in columns] for name, columns in subset_columns.items()}
        for variant in subset_variants:
            variant.settings["subsets"] = {**subsets, **groups}
    return workspace, variants
