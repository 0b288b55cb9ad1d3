"""The Markdown tables of the reproduction."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from fitlight.reporting.text.evaluation import Evaluation, subtract_resamples
from fitlight.reporting.text.tables import compute_percentile_interval, format_bounds, format_metric_title, format_table
from fitlight.reproduce import causes, experiments
from fitlight.reproduce.experiments import BEST_CAUSAL_METHOD, EXPECTED_FIT, PAPER_FIT, SIMULATED_METHODS

SeedRuns = Sequence[Evaluation]
"""The evaluations of one experiment, one for each seed."""
DATASET_TITLES = {
    "spike": "Spike",
    "spike_delayed": "Delayed Spike",
    "state": "State",
    "switch": "Switch",
    "physionet2012": "Challenge 2012",
    "physionet2019": "Challenge 2019",
    "mimic_mortality": "MIMIC mortality",
    "mimic_intervention": "MIMIC interventions",
}
PAPER_VALUES = {
    (row["data"], row["method"], row["figure"]): row["printed"]
    for row in csv.DictReader(files(__package__).joinpath("paper.csv").read_text().splitlines())
}
"""The published results as text, by data set, method spec and metric."""
AREA_METRICS = ["changes/auroc", "changes/auprc"]
AUTHORS_METRICS = ["authors/auroc", "authors/auprc"]
SIMULATED_TABLES = {
    "spike": ("Table 1", [*AREA_METRICS, "cell/auroc", "cell/accuracy"]),
    "state": ("Table 2", [*AREA_METRICS, "cell/auroc"]),
    "switch": ("Table 2", [*AUTHORS_METRICS, *AREA_METRICS, "cell/auroc"]),
    "spike_delayed": ("Not in the paper", [*AREA_METRICS, "changes/which"]),
}
"""The paper's table and its metrics, by data set."""
FAITHFULNESS_METRICS = ["faithfulness/top", "faithfulness/bottom"]
FURTHER_METRICS = ["later/auprc", "active/auprc", "changes/which", "later/which", *FAITHFULNESS_METRICS]
CLINICAL_METRICS = ["percentile/auroc", "top_50_movers/auroc", "top_10/auroc", "top_10/change", *FAITHFULNESS_METRICS]


def format_report(
    results: Mapping[tuple[str, str], SeedRuns], run_times: Mapping[str, Mapping[str, float]], series_count: int
) -> str:
    """Return all sections of the report as Markdown.

    Args:
        results: The evaluations, by data set and output name.
        run_times: The seconds by shape and method. If it is empty, Table 9 is omitted.
        series_count: The number of series on which `run_times` were measured.
    """
    sections = [*_generate_sections(results, run_times, series_count), *causes.generate_sections(results)]
    return "\n\n".join(f"### {heading}\n\n{body}" for heading, body in sections)


def average_randomisation(runs: SeedRuns) -> dict[str, dict[str, float]]:
    """Return the randomisation check's rank correlations, averaged over the seeds, by method label and layer."""
    return {
        _format_label(method): {
            layer: float(np.mean([run.randomisation_correlations[method][layer] for run in runs])) for layer in layers
        }
        for method, layers in runs[0].randomisation_correlations.items()
    }


def _format_label(method: str) -> str:
    """Return the short label of a method spec, in which plain `fit` is the paper's FIT."""
    return (
        method.replace(PAPER_FIT, "fit")
        .replace(EXPECTED_FIT, "fit,expected")
        .replace("generator=", "")
        .replace(",", ", ")
        .replace(":", ", ")
    )


def _generate_sections(
    results: Mapping[tuple[str, str], SeedRuns], run_times: Mapping[str, Mapping[str, float]], series_count: int
) -> Iterator[tuple[str, str]]:
    """Yield the heading and the table of each of the paper's experiments that has results."""
    runs_by_dataset = {dataset: runs for (dataset, output_name), runs in results.items() if output_name == "methods"}
    for dataset, (table_name, metrics) in SIMULATED_TABLES.items():
        if runs := runs_by_dataset.get(dataset):
            yield (
                f"{table_name}: {DATASET_TITLES[dataset]}",
                _format_paper_comparison(dataset, runs, SIMULATED_METHODS, metrics),
            )
    for dataset in experiments.ABLATION_DATASETS:
        if runs := runs_by_dataset.get(dataset):
            yield (
                f"{DATASET_TITLES[dataset]}: further metrics",
                _format_paper_comparison(dataset, runs, SIMULATED_METHODS, FURTHER_METRICS),
            )
            metrics = AUTHORS_METRICS + AREA_METRICS if dataset == "switch" else AREA_METRICS
            yield (
                f"Table 5: generators on {DATASET_TITLES[dataset]}",
                _format_paper_comparison(dataset, runs, experiments.ABLATION_METHODS, metrics),
            )
    if runs := runs_by_dataset.get("state"):
        yield "The randomisation check on State", _format_randomisation_table(runs)
    if run_times:
        yield f"Table 9: seconds for {series_count} series", _format_run_time_table(run_times)
    for dataset, runs in (item for item in runs_by_dataset.items() if item[0] not in SIMULATED_TABLES):
        heading = f"{DATASET_TITLES[dataset]}, {runs[0].series:,} stays"
        if dataset == "physionet2019":
            methods = experiments.STEPWISE_METHODS
            paired_metrics = FAITHFULNESS_METRICS
            yield f"Step faithfulness: {heading}", _format_paper_comparison(dataset, runs, methods, paired_metrics)
        else:
            methods = experiments.CLINICAL_METHODS
            paired_metrics = ["top_10/auroc", *FAITHFULNESS_METRICS]
            yield f"Table 3: {heading}", _format_paper_comparison(dataset, runs, methods, CLINICAL_METRICS)
        yield (
            f"{DATASET_TITLES[dataset]}: ({_format_label(BEST_CAUSAL_METHOD)}) minus each method, 95%",
            _format_difference_table(runs, methods, paired_metrics),
        )
        if group_runs := results.get((dataset, "groups")):
            yield (
                f"Table 10: groups on {DATASET_TITLES[dataset]}",
                _format_group_table(group_runs, is_in_paper=dataset in experiments.MIN_RISK_RANGES),
            )


def _format_mean_and_std(values: Sequence[float | None]) -> str:
    """Format the mean of the defined `values`, with their standard deviation if there are several."""
    defined = [value for value in values if value is not None]
    if not defined:
        return "–"
    # Adding 0.0 turns -0.0 into 0.0.
    return f"{round(np.mean(defined), 3) + 0.0:.3f}" + (f" ± {np.std(defined, ddof=1):.3f}" if len(defined) > 1 else "")


def _get_record(run: Evaluation, method: str, metric: str) -> dict[str, Any]:
    """Return the value, interval and resamples of a metric, or an empty dict if `run` lacks the metric."""
    return run.methods[method]["figures"].get(metric, {})


def _format_metric(runs: SeedRuns, method: str, metric: str) -> str:
    return _format_mean_and_std([_get_record(run, method, metric).get("value") for run in runs])


def _format_difference(runs: SeedRuns, method: str, metric: str) -> str:
    """Format the paired 95% interval of `BEST_CAUSAL_METHOD` minus `method`, with resamples averaged over the seeds."""
    differences = [
        subtract_resamples(_get_record(run, BEST_CAUSAL_METHOD, metric), _get_record(run, method, metric))
        for run in runs
    ]
    return format_bounds(compute_percentile_interval(np.mean(differences, 0)), "+") or "–"


def _format_paper_comparison(dataset: str, runs: SeedRuns, methods: Sequence[str], metrics: Sequence[str]) -> str:
    """Format a row for each method and a column for each metric, followed by the paper's column if it has one."""
    columns = [["method", *map(_format_label, methods)]]
    for metric in metrics:
        columns.append([format_metric_title(metric), *(_format_metric(runs, method, metric) for method in methods)])
        if any(paper_cells := [PAPER_VALUES.get((dataset, method, metric), "") for method in methods]):
            columns.append(["paper", *paper_cells])
    header, *rows = zip(*columns, strict=True)
    return format_table(header, rows)


def _format_difference_table(runs: SeedRuns, methods: Sequence[str], metrics: Sequence[str]) -> str:
    rows = [
        [_format_label(method), *(_format_difference(runs, method, metric) for metric in metrics)]
        for method in methods
        if method != BEST_CAUSAL_METHOD
    ]
    return format_table(["method", *map(format_metric_title, metrics)], rows)


def _format_group_table(runs: SeedRuns, is_in_paper: bool) -> str:
    """Format each feature group's AUROC drop at its top step, under both references, and at a random step."""
    rows = [
        [
            f"{name}: {', '.join(members)}",
            _format_metric(runs, PAPER_FIT, f"subset {name}/auroc"),
            _format_metric(runs, EXPECTED_FIT, f"subset {name}/auroc"),
            _format_metric(runs, EXPECTED_FIT, f"subset {name}/random/auroc"),
        ]
        for name, members in runs[0].methods[PAPER_FIT]["made_with"]["options"]["subsets"].items()
    ]
    note = "\n\nThe paper's five groups drop 0.004 to 0.011." if is_in_paper else ""
    return format_table(["group", "AUROC drop, fit", "fit, expected", "a random step"], rows) + note


def _format_randomisation_table(runs: SeedRuns) -> str:
    """Format each method's rank correlation after each further layer is randomised."""
    layers = list(next(iter(runs[0].randomisation_correlations.values())))
    rows = [
        [
            _format_label(method),
            *(
                _format_mean_and_std([run.randomisation_correlations[method][layer] for run in runs])
                for layer in layers
            ),
        ]
        for method in runs[0].randomisation_correlations
    ]
    return format_table(["method", *(f"+ {layer}" if index else layer for index, layer in enumerate(layers))], rows)


def _format_run_time_table(run_times: Mapping[str, Mapping[str, float]]) -> str:
    """Format each method's seconds on each shape, beside the paper's."""
    rows = [
        [
            _format_label(method),
            *(
                cell
                for shape, seconds in run_times.items()
                for cell in (f"{seconds[method]:.2f}", PAPER_VALUES.get((shape, method, "seconds"), ""))
            ),
        ]
        for method in run_times["icu"]
    ]
    return format_table(["method", "100 steps, 3 features", "paper", "48 steps, 27 features", "paper"], rows)
