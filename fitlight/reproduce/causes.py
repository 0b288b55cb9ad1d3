"""The commands and the tables of the known-causes experiments."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fitlight.core.label_rules import DESIGN_RULES, HELD_OUT_RULES, RULES
from fitlight.reporting.text.evaluation import Evaluation
from fitlight.reporting.text.tables import format_metric, format_table
from fitlight.reproduce.experiments import DYNAMASK_DELETION, QUIET_ARGUMENTS, SAMPLE_COUNT_ARGUMENTS, Experiment

MODEL_CONFIGS = {"GRU": "blackbox_causes.yaml", "Transformer": "transformer_causes.yaml", "trees": "trees_causes.yaml"}
GRADIENT_FREE_METHODS = [
    *("why", "fit", "fit:reference=previous", "fit_forecast", "fit_delayed", "fit_shapley", "afo", "fo", "lime"),
    *("occlusion", "winit", "deltashap", "random", "change", "shift", "blind"),
]
ALL_METHODS = [*GRADIENT_FREE_METHODS, "ig", "deeplift_outside_rnn", "gradshap", "dynamask", DYNAMASK_DELETION]
METHODS_BY_MODEL = {
    "GRU": ALL_METHODS,
    "Transformer": [method for method in ALL_METHODS if method != "deeplift_outside_rnn"],
    "trees": GRADIENT_FREE_METHODS,
}


class GeneratorTraining(Experiment):
    """The training of the one generator that all rules share, as they have the inputs and splits of Challenge 2012."""

    def generate_commands(self, split: str) -> Iterator[list[str]]:
        yield from _generate_fit_command("generator_physionet2012.yaml", self.directory, self.shared_arguments)


class RuleExperiment(Experiment):
    """The training and the evaluation of each model on one rule. The outputs are named after the models."""

    def generate_commands(self, split: str) -> Iterator[list[str]]:
        for model in self.arguments_by_output:
            model_directory = self.directory / model
            yield from _generate_fit_command(MODEL_CONFIGS[model], model_directory, self.shared_arguments)
            yield [
                *self.build_evaluate_command("fit_causes.yaml", model_directory, model, split),
                *("--data.batch_size", "2000"),
                *("--blackbox", str(_find_checkpoint(model_directory))),
                *("--generator", str(_find_checkpoint(self.directory.parent))),
            ]


def _find_checkpoint(root_directory: Path) -> Path | None:
    """Return the best checkpoint of the last finished run under `root_directory`, or None if there is no such run."""
    markers = sorted(root_directory.glob("lightning_logs/*/*/finished.json"))
    return markers[-1].parent / json.loads(markers[-1].read_bytes())["checkpoint"] if markers else None


def _generate_fit_command(config: str, root_directory: Path, data_arguments: list[str]) -> Iterator[list[str]]:
    """Yield the arguments of a resumable `fit` command, unless a run under `root_directory` has finished."""
    if _find_checkpoint(root_directory) is None:
        yield [
            *("fit", "--config", config, "--resume", *QUIET_ARGUMENTS, *data_arguments),
            *("--trainer.default_root_dir", str(root_directory)),
        ]


def plan_experiments(data_root: Path, output_directory: Path, rules: list[str]) -> tuple[Experiment, list[Experiment]]:
    """Return the generator's training, which must finish first, and one experiment for each of `rules`."""
    data_arguments = ["--data.root", str(data_root), "--data.cache", str(output_directory / "cache")]
    directory = output_directory / "causes"
    experiments: list[Experiment] = []
    for rule in rules:
        # Only `Why` attributes to static features.
        outputs = {
            model: ["--method", *(["why"] if RULES[rule].category == "static" else [*methods, *SAMPLE_COUNT_ARGUMENTS])]
            for model, methods in METHODS_BY_MODEL.items()
        }
        experiments.append(RuleExperiment(rule, 0, directory / rule, [*data_arguments, "--data.rule", rule], outputs))
    return GeneratorTraining("the generator of the known causes", 0, directory, data_arguments, {}), experiments


def generate_sections(results: Mapping[tuple[str, str], Sequence[Evaluation]]) -> Iterator[tuple[str, str]]:
    """Yield the heading and the Markdown table of each section, from the `results` by rule and model."""
    for description, rules in (
        ("the rules that Why was designed on", DESIGN_RULES),
        ("the held-out rules", HELD_OUT_RULES),
    ):
        if evaluations := {(rule, model): runs[0] for (rule, model), runs in results.items() if rule in rules}:
            yield f"Known causes: {description}", _format_rule_table(evaluations)
        if non_static := {key: evaluation for key, evaluation in evaluations.items() if len(evaluation.methods) > 1}:
            yield (
                f"Known causes, each method's mean over {description}, without the static one",
                _format_method_table(non_static),
            )


def _get_metric(evaluation: Evaluation, method: str, metric: str) -> float:
    """Return the value of `causes/<metric>` for `method`, or NaN if it is undefined."""
    value = evaluation.methods[method]["figures"][f"causes/{metric}"]["value"]
    return np.nan if value is None else value


def _format_mean(evaluations: Sequence[Evaluation], method: str, metric: str) -> str:
    """Format the mean of a metric over those `evaluations` that include `method`, or a dash if none does."""
    values = [_get_metric(evaluation, method, metric) for evaluation in evaluations if method in evaluation.methods]
    return format_metric(float(np.nanmean(values)) if values else None)


def _format_rule_table(evaluations: Mapping[tuple[str, str], Evaluation]) -> str:
    """Format one row for each rule and model: the model's quality, `Why`, FIT, and the best method other than `Why`."""
    rows = []
    for (rule, model), evaluation in evaluations.items():
        accuracies = {
            method: _get_metric(evaluation, method, "named") for method in evaluation.methods if method != "why"
        }
        best_method = max(accuracies, key=lambda method: np.nan_to_num(accuracies[method]), default=None)
        method_cells = [
            format_metric(_get_metric(evaluation, method, metric) if method in evaluation.methods else None)
            for method in ("why", "fit")
            for metric in ("named", "credit")
        ]
        rows.append(
            [
                RULES[rule].description,
                model,
                format_metric(evaluation.blackbox.get("auprc")),
                format_metric(_get_metric(evaluation, "why", "fired")),
                *method_cells,
                f"{format_metric(accuracies[best_method])} ({best_method.partition(':')[0]})" if best_method else "–",
            ]
        )
    return format_table(
        ["rule", "model", "AUPRC", "fires", "Why names", "credit", "FIT names", "credit", "best other names"], rows
    )


def _format_method_table(evaluations: Mapping[tuple[str, str], Evaluation]) -> str:
    """Format one row for each method: its means over the rules, for each model and over all models."""
    by_model = [[evaluations[key] for key in evaluations if key[1] == model] for model in MODEL_CONFIGS]
    rows = [
        [
            method.replace(DYNAMASK_DELETION, "dynamask, deletion"),
            *(_format_mean(model_evaluations, method, "named") for model_evaluations in by_model),
            *(_format_mean(list(evaluations.values()), method, metric) for metric in ("named", "credit")),
        ]
        for method in ALL_METHODS
    ]
    return format_table(["method", *(f"names, {model}" for model in MODEL_CONFIGS), "names, all", "credit, all"], rows)
