"""Explain a black box: write the scores file, and the figures for TensorBoard."""

import json
import time
from contextlib import suppress
from pathlib import Path

from fitlight.attribution.base import RUN_SETTINGS
from fitlight.attribution.scoring import ScoringMethod
from fitlight.attribution.settings import check_setting
from fitlight.cli.explainer_setup import add_explainer_arguments, get_batch_limits, prepare_workspace
from fitlight.cli.parsing import Command, Parser, create_config_callbacks, log
from fitlight.cli.report import format_run_summary
from fitlight.cli.settings import WhySettings
from fitlight.core.errors import FitlightError
from fitlight.explainers.methods import METHODS
from fitlight.explainers.why import Why
from fitlight.io.files import check_output_path
from fitlight.lightning.explain import ExplainModule
from fitlight.lightning.heatmaps import HeatmapLogger, is_tensorboard_logger
from fitlight.lightning.resuming import RemainingSeriesDataModule, ResumableWriter
from fitlight.lightning.writer import ScoresWriter
from fitlight.reporting.result import open_scores
from fitlight.results.storage.shard_directory import ShardDirectory, compute_run_id
from fitlight.runs.trainer import (
    adapt_trainer_arguments,
    ensure_list,
    get_log_directory,
    is_rank_zero,
    is_spawn_strategy,
    make_trainer,
    unwrap_subprocess_errors,
)
from fitlight.runs.variants import get_setting_fields


def add_arguments(parser: Parser) -> None:
    """Add the options of `fitlight predict` to `parser`."""
    add_explainer_arguments(parser)
    parser.add_argument("--method", choices=list(METHODS), default="fit", help="The attribution method.")
    parser.add_argument("--output", type=str | None, help="The scores file. By default in the run's log directory.")
    parser.add_argument("--resume", action="store_true", help="Continue an interrupted run, by default the newest.")
    parser.add_argument("--why", type=bool, default=True, help="Also attribute each series' main rises and falls.")
    parser.add_class_arguments(WhySettings, "why_settings", skip=set(RUN_SETTINGS))
    parser.add_argument("--figures", type=int, default=8, help="Plot this many series, by largest prediction change.")
    parser.add_argument("--series", nargs="+", help="Plot the series with these ids instead.")


def run(args: list[str]) -> None:
    """Run `fitlight predict`. An explicit output is locked before any data is read or any model is trained."""
    command = Command("predict", __doc__, add_arguments, args)
    output = _resolve_output(command)
    shard_directory = ShardDirectory(output.requested_path) if output.requested_path else None
    existing_run_id = _read_run_id(shard_directory.output_path) if shard_directory and command.config.resume else None
    if shard_directory and is_rank_zero():
        check_output_path(shard_directory.output_path, output.overwrite or existing_run_id is not None)
        shard_directory.acquire_lock()
    try:
        _write_scores(command, output, shard_directory, existing_run_id)
    finally:
        if shard_directory:
            shard_directory.release_lock(keep_resumable=True)


def _resolve_output(command: Command) -> ScoresWriter:
    """Return a writer that holds the output options, merged with those of the user's `ScoresWriter` callbacks.

    With `--resume` and no path, the path is that of the newest interrupted run of this method on this data set.
    """
    config = command.config
    callbacks = ensure_list(command.config_init.trainer.callbacks)
    writers = [callback for callback in callbacks if isinstance(callback, ScoresWriter)]
    paths = {
        Path(path).expanduser() for path in (config.output, *(writer.requested_path for writer in writers)) if path
    }
    if len(paths) > 1:
        raise FitlightError(
            "one run writes one scores file, but --output and the ScoresWriter callbacks name "
            + ", ".join(sorted(map(str, paths)))
        )
    if config.resume and not paths:
        runs_directory = (
            get_log_directory(config.trainer.default_root_dir) / f"{config.method}_{command.config_init.data.name}"
        )
        shard_paths = runs_directory.glob(f"*/{ShardDirectory(Path('scores.h5')).path}")
        candidates = [
            path.with_name("scores.h5") for path in sorted(shard_paths, key=lambda path: path.stat().st_mtime)
        ]
        paths = set([path for path in candidates if ShardDirectory(path).is_resumable()][-1:])
        if not paths:
            log.info(f"No interrupted run is in {runs_directory}, so this one starts from the first series.")
    return ScoresWriter(
        min(paths, default=None),
        overwrite=config.overwrite or any(writer.overwrite for writer in writers),
        attributes={name: value for writer in writers for name, value in writer.attributes.items()},
    )


def _check_figure_options(command: Command) -> None:
    """Raise `FitlightError` for a `--figures` or `--series` that would not be plotted."""
    config = command.config
    if config.figures < 0:
        raise FitlightError(f"--figures must be at least 0, got {config.figures}")
    # A count in a config file, such as that of an earlier run, is a default that other options override.
    count_options = ["figures"] if config.figures and command.is_on_command_line("figures") else []
    if config.series:
        command.refuse_options(count_options, "with --series, which selects the series to plot")
    loggers = ensure_list(command.config_init.trainer.logger) or [True]
    if config.trainer.fast_dev_run or not any(logger is True or is_tensorboard_logger(logger) for logger in loggers):
        command.refuse_options([*count_options, "series"], "without a TensorBoard logger: see --trainer.logger")


def _read_run_id(path: Path) -> str | None:
    """Return the provenance hash of the run that wrote `path`, or None if it is not a scores file of `predict`."""
    with suppress(FitlightError), open_scores(path) as scores:
        return scores.attrs.get("provenance")
    return None


def _write_scores(
    command: Command, output: ScoresWriter, shard_directory: ShardDirectory | None, existing_run_id: str | None
) -> None:
    """Explain the split, write the scores file and the figures, and log the summary.

    Args:
        command: The parsed command.
        output: The output options, from `_resolve_output`.
        shard_directory: That of the output, or None if the output goes to the run's log directory.
        existing_run_id: With `--resume`, the provenance hash of the scores file that is already at the output path.
    """
    config = command.config
    why_settings = config.why_settings.as_dict()
    for name, value in why_settings.items():
        check_setting(f"--why_settings.{name}", value, get_setting_fields(Why)[name].type)
    if not config.why:
        command.refuse_options([f"why_settings.{name}" for name in why_settings], "with --why false")
    _check_figure_options(command)
    workspace, variants = prepare_workspace(command, [config.method])
    data = workspace.data
    if unknown := set(config.series or ()) - set(data.cohort.ids[workspace.rows]):
        raise FitlightError(f"--series {min(unknown)} is not in the {workspace.split} split: see --data.split")
    prepared = workspace.prepare_explainer(variants[config.method])
    assert isinstance(prepared.explainer, ScoringMethod)
    attributes = {
        "config": command.parser.dump(config, skip_unset=False),
        "checkpoints": json.dumps(prepared.checkpoint_hashes),
        "split": workspace.split,
        **data.get_shift_attributes(),
        **output.attributes,
    }
    why = config.why and Why.for_same_model(prepared.explainer, workspace.why_background, compile=False, **why_settings)
    provenance = prepared.provenance | {"why": why and why.settings} | get_batch_limits(command)
    writer = ResumableWriter(shard_directory, output.overwrite, attributes, provenance, config.resume)
    heatmap_logger = HeatmapLogger(writer, config.figures, config.series)
    trainer_arguments = dict(vars(command.config_init.trainer))
    trainer_arguments["callbacks"] = [
        callback for callback in ensure_list(trainer_arguments["callbacks"]) if not isinstance(callback, ScoresWriter)
    ]
    trainer = make_trainer(
        adapt_trainer_arguments(trainer_arguments, prepared.explainer.model),
        [writer, heatmap_logger, *create_config_callbacks(command.parser, config)],
        f"{config.method}_{data.name}",
    )
    start_time = time.perf_counter()
    if shard_directory and existing_run_id == compute_run_id(provenance):
        log.info(f"resuming   {shard_directory.output_path} is whole, so only the figures are drawn")
        heatmap_logger.log_figures(trainer, shard_directory.output_path)
        shard_directory.release_lock(keep_resumable=False)
    else:
        if shard_directory and is_rank_zero():
            check_output_path(shard_directory.output_path, output.overwrite)
        module = ExplainModule(prepared.explainer, workspace.schema, why)
        if is_spawn_strategy(trainer):
            # Callback state does not return from child processes. They take the lock, and this one draws the figures.
            writer.requested_path = writer.requested_path or Path(trainer.log_dir or ".") / "scores.h5"
            writer.release_shard_directory()
            trainer.callbacks.remove(heatmap_logger)  # type: ignore[attr-defined]
        with unwrap_subprocess_errors():
            trainer.predict(module, datamodule=RemainingSeriesDataModule(data, writer), return_predictions=False)
        if is_spawn_strategy(trainer):
            heatmap_logger.log_figures(trainer, writer.path)
    if trainer.is_global_zero:
        tensorboard_directory = trainer.logger.save_dir if trainer.logger else None
        log.info(
            format_run_summary(
                writer.path, time.perf_counter() - start_time, heatmap_logger.plotted_series, tensorboard_directory
            )
        )
