"""The `fitlight evaluate` commands that make up the reproduction."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PAPER_FIT = "fit:reference=previous"
EXPECTED_FIT = "fit:reference=expected"
BASELINES = ["afo", "fo", "deeplift_outside_rnn", "ig", "retain", "lime", "gradshap"]
CONTROLS = ["random", "change", "shift", "blind"]
TIMED_METHODS = [PAPER_FIT, EXPECTED_FIT, *BASELINES, "occlusion"]
FIT_EXTENSIONS = ["fit_forecast", "fit_forecast:lasting=false", "fit_delayed", "fit_shapley"]
SIMULATED_METHODS = [*TIMED_METHODS, *CONTROLS, *FIT_EXTENSIONS, "winit", "dynamask", "deltashap"]
BEST_CAUSAL_METHOD = "fit_forecast:generator=carry_forward,horizon=5,lasting=false"
"""Selected, like the settings in `CLINICAL_METHODS`, by the top-10 drop on the validation split of Challenge 2012."""
DYNAMASK_DELETION = "dynamask:deletion=true,area=0.05,smoothness=0,epochs=20"
CLINICAL_METHODS = [
    *(*TIMED_METHODS, *CONTROLS, BEST_CAUSAL_METHOD),
    *("fit_shapley:n_samples=2,permutations=2", "fit_shapley:generator=carry_forward", "fit_delayed:n_samples=2"),
    *("winit:generator=carry_forward", DYNAMASK_DELETION, "deltashap", "deltashap:oriented=true"),
]
STEPWISE_METHODS = [
    *(EXPECTED_FIT, BEST_CAUSAL_METHOD, "occlusion"),
    *("deltashap", "deltashap:oriented=true", "random", "change"),
]
"""The methods for Challenge 2019, whose labels are per step."""
ABLATION_METHODS = [
    f"{spec}{generator}"
    for spec in (PAPER_FIT, EXPECTED_FIT)
    for generator in ("", ",generator=carry_forward", ",generator=mean")
]
ABLATION_DATASETS = ("state", "switch")
RANDOMISED_METHODS = [PAPER_FIT, EXPECTED_FIT, "fit_forecast", "fit_delayed", "fit_shapley"]
QUICK_SERIES_COUNTS = {"state": 250, "switch": 400, "spike": 600, "spike_delayed": 600}
"""The simulated data sets, slowest first, and their numbers of series under `--quick`."""
MIN_RISK_RANGES = {"mimic_mortality": 0.85, "mimic_intervention": 0.25}
"""The paper's minimum range of a series' risk for its top-k test. Other data sets use the 300 series with the widest
range, as the authors' code does."""
GROUP_COUNT = 5
PAPER_SAMPLE_COUNT = 10
SAMPLE_COUNT_ARGUMENTS = ["--model.n_samples", str(PAPER_SAMPLE_COUNT)]
QUIET_ARGUMENTS = ["--trainer.enable_progress_bar", "false"]


@dataclass(frozen=True)
class Experiment:
    """The evaluations of one data set with one seed, which share their trained models."""

    dataset: str
    seed: int
    directory: Path
    """The directory of the models, the results and the log."""
    shared_arguments: list[str]
    """The command-line arguments of all of its commands."""
    arguments_by_output: dict[str, list[str]]
    """The further arguments of each evaluation, by the name of its output."""

    def get_result_path(self, output_name: str, split: str) -> Path:
        return self.directory / f"{output_name}_{split}.json"

    def generate_commands(self, split: str) -> Iterator[list[str]]:
        """Yield the arguments of each `fitlight` command. Each must finish before the next is requested."""
        seed_arguments = ["--seed_everything", str(self.seed), "--model.seed", str(self.seed)]
        for output_name in self.arguments_by_output:
            command = self.build_evaluate_command(f"fit_{self.dataset}.yaml", self.directory, output_name, split)
            yield [*command, *seed_arguments, *SAMPLE_COUNT_ARGUMENTS]

    def build_evaluate_command(self, config: str, root_directory: Path, output_name: str, split: str) -> list[str]:
        """Return the arguments of the resumable `evaluate` command that writes the output `output_name`."""
        return [
            *("evaluate", "--config", config, "--resume", *QUIET_ARGUMENTS, *self.shared_arguments),
            *("--data.split", split),
            *("--trainer.default_root_dir", str(root_directory)),
            *("--output", str(self.get_result_path(output_name, split))),
            *self.arguments_by_output[output_name],
        ]


def create_simulated_experiment(dataset: str, seed: int, output_directory: Path, quick: bool) -> Experiment:
    """Return the experiment on a simulated data set. `seed` determines the data too."""
    shared_arguments = ["--data.seed", str(seed), "--data.batch_size", "600", "--tests.resamples", "0"]
    shared_arguments += ["--data.n_series", str(QUICK_SERIES_COUNTS[dataset])] if quick else []
    arguments = ["--method", *SIMULATED_METHODS, *(ABLATION_METHODS if dataset in ABLATION_DATASETS else [])]
    arguments += ["--randomise", *RANDOMISED_METHODS] if dataset == "state" else []
    return Experiment(
        dataset, seed, output_directory / dataset / f"seed_{seed}", shared_arguments, {"methods": arguments}
    )


def create_clinical_experiment(dataset: str, seed: int, output_directory: Path, data_root: Path) -> Experiment:
    """Return the experiment on a clinical data set. All seeds share one split, so their bootstraps are paired too."""
    shared_arguments = [
        *("--data.root", str(data_root)),
        *("--data.cache", str(output_directory / "cache")),
        *("--data.batch_size", "400"),
    ]
    mover_arguments = ["--tests.movers", str(MIN_RISK_RANGES[dataset])] if dataset in MIN_RISK_RANGES else []
    outputs = {
        "methods": ["--method", *CLINICAL_METHODS, *mover_arguments],
        "groups": ["--method", PAPER_FIT, EXPECTED_FIT, "--groups", str(GROUP_COUNT), "--tests.drops", "[]"],
    }
    if dataset == "physionet2019":
        outputs = {"methods": ["--method", *STEPWISE_METHODS, "--tests.drops", "[]"]}
    return Experiment(dataset, seed, output_directory / dataset / f"seed_{seed}", shared_arguments, outputs)
