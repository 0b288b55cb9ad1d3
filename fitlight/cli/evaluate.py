"""Compare methods on one black box: print a table, and write it as JSON and to TensorBoard."""

import shlex
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor

from fitlight.cli.explainer_setup import (
    add_explainer_arguments,
    get_batch_limits,
    is_training_allowed,
    prepare_workspace,
)
from fitlight.cli.parsing import Command, Parser, create_config_callbacks, log
from fitlight.core.errors import FitlightError, NotApplicableError
from fitlight.evaluation.suite import SuiteSettings
from fitlight.explainers.methods import METHODS
from fitlight.explainers.why import Why
from fitlight.io.files import check_output_path
from fitlight.io.tensor_files import load_tensors
from fitlight.lightning.evaluate import EvaluateModule
from fitlight.lightning.ranks import synchronize_ranks
from fitlight.reporting.text.evaluation import Evaluation, add_difference_intervals, format_evaluation
from fitlight.runs.model_resolution import MODEL_CLASSES, read_blackbox_role
from fitlight.runs.trainer import adapt_trainer_arguments, is_spawn_strategy, make_trainer, unwrap_subprocess_errors
from fitlight.runs.variants import get_method_class
from fitlight.runs.workspace import Workspace
from fitlight.workflows.evaluate import WHY_NOT_COMPARABLE, MethodEvaluator, evaluate_methods
from fitlight.workflows.provenance import get_version


def add_arguments(parser: Parser) -> None:
    """Add the options of `fitlight evaluate` to `parser`."""
    add_explainer_arguments(parser)
    parser.add_class_arguments(SuiteSettings, "tests")
    parser.add_argument(
        "--method",
        nargs="+",
        help=f"Any of {', '.join(METHODS)}, optionally with settings, as in fit:reference=expected,generator=mean."
        " All are compared with the first. By default FIT with both references, its baselines and the controls.",
    )
    parser.add_argument("--randomise", nargs="*", help="Run the randomisation check on these methods, or on all.")
    parser.add_argument("--columns", nargs="+", help="The metrics to print, by their names in the JSON.")
    parser.add_argument("--output", type=str | None, help="The JSON file. By default in the run's log directory.")
    parser.add_argument("--resume", action="store_true", help="Reuse the results in --output that are up to date.")


def run(args: list[str]) -> None:
    """Run `fitlight evaluate`. The JSON file is rewritten after each method, so that `--resume` can continue."""
    command = Command("evaluate", __doc__, add_arguments, args)
    config = command.config
    tests = command.config_init.tests
    specs = list(dict.fromkeys(config.method or _get_default_specs(command)))
    output_path = Path(config.output).expanduser() if config.output else None
    if output_path:
        check_output_path(output_path, config.overwrite or config.resume)
    elif config.resume:
        raise FitlightError("--resume requires the --output of the run to continue")
    randomised = specs if config.randomise == [] else config.randomise or []
    if unknown := set(randomised) - set(specs):
        raise FitlightError(f"--randomise {min(unknown)} is not among the methods: add it to --method")
    if Why in map(get_method_class, randomised if command.config_init.data.cause_window else specs):
        raise FitlightError(WHY_NOT_COMPARABLE)
    workspace, variants = prepare_workspace(command, specs)
    _refuse_unused_test_options(command, workspace)
    prepared = {spec: workspace.prepare_explainer(variant) for spec, variant in variants.items()}
    for spec in specs:
        try:
            prepared[spec].explainer.check_applicable()
        except NotApplicableError as error:
            if config.method:
                raise
            log.info(f"left out   {error}")
            del prepared[spec]

    data = workspace.data
    trainer = make_trainer(
        adapt_trainer_arguments(vars(command.config_init.trainer), next(iter(prepared.values())).explainer.model),
        create_config_callbacks(command.parser, config),
        f"evaluate_{data.name}",
    )
    records = (
        Evaluation.read_json(output_path).methods if output_path and config.resume and output_path.exists() else {}
    )
    for spec, method in prepared.items():
        provenance = method.provenance | {"tests": asdict(tests)} | get_batch_limits(command)
        if records.get(spec, {}).get("made_with") != provenance:
            records[spec] = {"made_with": provenance}
    reused_specs = {spec for spec in prepared if "figures" in records[spec]}
    evaluation = Evaluation(
        get_version(),
        data.name,
        workspace.split,
        len(workspace.rows),
        blackbox=workspace.blackbox.model.validation if workspace.blackbox else {},
    )
    for spec in evaluate_methods(
        {spec: method.explainer for spec, method in prepared.items()},
        data,
        tests,
        records,
        partial(_compute_metrics, trainer),
        randomised=randomised if trainer.is_global_zero else (),
        seed=config.model.seed,
        device=trainer.strategy.root_device,
    ):
        if spec not in reused_specs:
            log.info(f"tested     {spec} in {records[spec]['seconds']} s")
        synchronize_ranks(trainer)
        output_path = output_path or Path(trainer.log_dir or ".") / "evaluation.json"
        finished = {name: records[name] for name in [*prepared, *records] if "figures" in records[name]}
        evaluation.methods = add_difference_intervals(finished)
        if trainer.is_global_zero:
            evaluation.save(output_path, overwrite=True)
    if trainer.is_global_zero:
        evaluation.methods = {spec: evaluation.methods[spec] for spec in prepared}
        table = format_evaluation(evaluation, config.columns)
        log.info(f"\n{table}\n\nresults    {output_path}")
        _log_to_tensorboard(trainer, evaluation, table)


def _refuse_unused_test_options(command: Command, workspace: Workspace) -> None:
    """Raise `FitlightError` for a `--tests.*` option of a test that does not run."""
    data = workspace.data
    tests = command.config_init.tests
    if data.cause_window:
        options = [f"tests.{name}" for name in asdict(tests) if name != "resamples"]
        command.refuse_options(options, "on known causes, which have no drop tests")
    has_truth = bool(data.get_ground_truths(data.cohort.get_batch(workspace.rows[:1], data.scaling)))
    drops = tests.drops if tests.drops is not None else ["cell"] if has_truth else ["percentile", "top_k"]
    for drop, options in {"percentile": ["tests.percentile"], "top_k": ["tests.k", "tests.movers"]}.items():
        if drop not in drops:
            command.refuse_options(options, f"unless --tests.drops includes {drop}")


def _get_default_specs(command: Command) -> list[str]:
    """Return the specs of the methods that are compared when `--method` is not given."""
    user_model = command.config_init.own
    data = command.config_init.data
    blackbox_path = command.config.blackbox
    has_gradients = (
        not user_model.numpy
        if user_model.is_specified
        else MODEL_CLASSES[read_blackbox_role(blackbox_path)].has_gradients
    )
    # A self-explaining model, such as RETAIN, is comparable only with a black box that fitlight trained on this data.
    includes_self_explaining = (
        is_training_allowed(command)
        and not (blackbox_path or user_model.is_specified or data.cause_window)
        and data.cohort.schema.task != "regression"
    )
    baselines = [
        method.name
        for method in METHODS.values()
        if method.compared_by_default
        and (includes_self_explaining or method.model_role == "blackbox")
        and (has_gradients or not method.needs_gradients)
    ]
    other_reference = "expected" if command.config.model.reference == "previous" else "previous"
    return [*(["why"] if data.cause_window else []), "fit", f"fit:reference={other_reference}", *baselines]


def _compute_metrics(trainer: pl.Trainer, evaluator: MethodEvaluator) -> dict[str, Tensor]:
    """Run `evaluator` under `trainer`, and return its metrics, through a file if they come from child processes."""
    with tempfile.TemporaryDirectory() as directory, unwrap_subprocess_errors():
        metrics_path = Path(directory) / "metrics.pt" if is_spawn_strategy(trainer) else None
        module = EvaluateModule(evaluator, metrics_path)
        trainer.predict(module, datamodule=evaluator.data, return_predictions=False)
        return load_tensors(metrics_path, "metrics") if metrics_path and metrics_path.exists() else module.metrics


def _log_to_tensorboard(trainer: pl.Trainer, evaluation: Evaluation, table: str) -> None:
    """Write the table, each metric and any randomisation figure to the TensorBoard loggers of `trainer`."""
    for logger in (logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)):
        writer = logger.experiment
        # An indented code block, so that TensorBoard does not interpret names as Markdown.
        writer.add_text("evaluation", "\n".join(f"    {line}" for line in table.splitlines()))
        for spec, record in evaluation.methods.items():
            for key, metric in record["figures"].items():
                writer.add_scalar(f"{quote(key, safe=' ')}/{quote(spec, safe=':=,')}", np.array(metric["value"], float))
        if evaluation.randomisation_correlations:
            from fitlight.reporting.plots.randomisation import plot_randomisation  # matplotlib is slow to import

            writer.add_figure(
                "randomisation",
                plot_randomisation({evaluation.data: evaluation.randomisation_correlations}),
                close=False,
            )
        writer.flush()
        log.info(f"{'':<10} tensorboard --logdir {shlex.quote(logger.save_dir)}")
