"""Run the paper's experiments, and print their results beside the paper's. A second run resumes the first."""

import argparse
import json
import os
import time
from pathlib import Path

from fitlight.core.errors import FitlightError
from fitlight.core.label_rules import RULES
from fitlight.io.files import write_atomically
from fitlight.reporting.text.evaluation import Evaluation
from fitlight.reproduce import causes, experiments
from fitlight.reproduce.experiments import QUICK_SERIES_COUNTS, TIMED_METHODS, Experiment
from fitlight.reproduce.processes import run_experiments
from fitlight.reproduce.report import average_randomisation, format_report

DATASETS_BY_OPTION = {
    "physionet2012": ["physionet2012"],
    "physionet2019": ["physionet2019"],
    "mimic": list(experiments.MIN_RISK_RANGES),
}
SIMULATED_PARTS = [*QUICK_SERIES_COUNTS, "times"]


def run(args: list[str]) -> None:
    """Run `fitlight reproduce`, and write `results.md` and `randomisation.png` to the output directory."""
    parser = argparse.ArgumentParser("fitlight reproduce", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed and fewer simulated series")
    parser.add_argument("--folder", type=Path, help="the output directory (lightning_logs/reproduce[_quick])")
    for option in DATASETS_BY_OPTION:
        parser.add_argument(f"--{option}", type=Path, metavar="FOLDER", help="add the clinical tables on this data")
    parser.add_argument("--causes", type=Path, metavar="FOLDER", help="add the known causes, on this Challenge 2012")
    parser.add_argument("--rules", nargs="+", choices=list(RULES), help="the rules of --causes")
    parser.add_argument(
        "--only", nargs="*", choices=SIMULATED_PARTS, default=SIMULATED_PARTS, help="the parts that need no data"
    )
    parser.add_argument("--seeds", type=int, help="the number of seeds (3, or 1 with --quick)")
    parser.add_argument("--split", choices=["test", "val"], default="test", help="val is for choosing settings")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="concurrent experiments")
    config = parser.parse_args(args)
    default_directory = Path("lightning_logs", "reproduce_quick" if config.quick else "reproduce")
    output_directory = (config.folder or default_directory).expanduser()
    seed_count = (1 if config.quick else 3) if config.seeds is None else config.seeds
    start_time = time.time()
    if min(config.jobs, seed_count) < 1:
        raise FitlightError(f"--jobs and --seeds must be at least 1, got {config.jobs} and {seed_count}")
    for option in (*DATASETS_BY_OPTION, "causes"):
        if (data_root := getattr(config, option)) and not data_root.expanduser().is_dir():
            raise FitlightError(f"--{option} {data_root} is not a directory")
    planned = _plan_experiments(config, output_directory, seed_count)
    if config.rules and not config.causes:
        raise FitlightError("--rules has no effect without --causes")
    if config.seeds and not planned:
        raise FitlightError(f"--seeds {config.seeds} has no effect without a simulated or a clinical data set")
    if config.causes:
        generator_training, rule_experiments = causes.plan_experiments(
            config.causes, output_directory, config.rules or list(RULES)
        )
        run_experiments([generator_training], config.split, 1)
        planned = [*rule_experiments, *planned]
    run_experiments(planned, config.split, config.jobs)

    results: dict[tuple[str, str], list[Evaluation]] = {}
    for experiment in planned:
        for output_name in experiment.arguments_by_output:
            results.setdefault((experiment.dataset, output_name), []).append(
                Evaluation.read_json(experiment.get_result_path(output_name, config.split))
            )
    series_count = 40 if config.quick else 200
    run_times = _load_run_times(output_directory, series_count) if "times" in config.only else {}
    has_several_seeds = any(len(runs) > 1 for runs in results.values())
    seed_note = f"Mean ± standard deviation over {seed_count} seeds" if has_several_seeds else "One seed"
    size_note = ", with fewer series than the paper" if config.quick else ""
    text = (
        f"{seed_note}, on the {config.split} split{size_note}.\n\n{format_report(results, run_times, series_count)}\n"
    )
    with write_atomically(output_directory / "results.md") as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    print(
        f"\n{text}\nresults    {output_directory / 'results.md'}, after {(time.time() - start_time) / 60:.1f} minutes"
    )
    if ("state", "methods") in results:
        from fitlight.reporting.plots.randomisation import plot_randomisation  # matplotlib is slow to import

        figure_path = output_directory / "randomisation.png"
        plot_randomisation({"State": average_randomisation(results["state", "methods"])}).savefig(figure_path)
        print(f"figure     {figure_path}")


def _plan_experiments(config: argparse.Namespace, output_directory: Path, seed_count: int) -> list[Experiment]:
    """Return the clinical and the simulated experiments, slowest first, which balances the load of the jobs."""
    clinical = [
        experiments.create_clinical_experiment(dataset, seed, output_directory, data_root)
        for option, datasets in DATASETS_BY_OPTION.items()
        if (data_root := getattr(config, option))
        for dataset in datasets
        for seed in range(seed_count)
    ]
    simulated = [
        experiments.create_simulated_experiment(dataset, seed, output_directory, config.quick)
        for dataset in QUICK_SERIES_COUNTS
        if dataset in config.only
        for seed in range(seed_count)
    ]
    return clinical + simulated


def _load_run_times(output_directory: Path, series_count: int) -> dict[str, dict[str, float]]:
    """Return the cached seconds by shape and method, after measuring them if the cache is missing or stale.

    Call this once the experiments have finished, so that no other process disturbs the measurement.
    """
    path = output_directory / f"times_{series_count}.json"
    if not path.exists() or list(json.loads(path.read_bytes())["icu"]) != TIMED_METHODS:
        from fitlight.reproduce.run_times import measure_run_times  # Only this part imports torch.

        run_times = measure_run_times(TIMED_METHODS, series_count)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(run_times))
    return json.loads(path.read_bytes())
