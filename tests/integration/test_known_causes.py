"""The label rules, and the evaluation of methods on trees that learn one rule on Challenge 2012."""

import numpy as np
import pytest

import fitlight
from fitlight.core.label_rules import RULES, HourlyReadings
from fitlight.data import KnownCauses
from fitlight.lightning.trees import Trees
from tests.support.commands import QUIET, enter_project, get_checkpoint_path, read_method_records, run_command

TREES_PATH = get_checkpoint_path("trees", dataset="causes")
ONSET_COUNT = 25
RESAMPLE_COUNT = 20


@pytest.mark.parametrize(
    ("rule", "expected_indices"),
    [
        ("tachycardia", [[0, 3]]),
        ("rising_pulse", [[0, 4], [1, 5]]),
        ("lactate_ordered", [[0, 1], [0, 2], [0, 3], [1, 4], [1, 5]]),
    ],
)
def test_rule_holds_at_expected_steps(rule, expected_indices):
    values = np.array([[80, 115, 115, 115, 105, np.nan], [np.nan, 70, 70, 70, 70, 95]])[..., None].repeat(2, 2)
    measured = np.eye(6, dtype=bool)[[1, 4], :, None].repeat(2, 2)
    readings = HourlyReadings(["HR", "Lactate"], values, measured)
    assert np.argwhere(RULES[rule].predicate(readings)).tolist() == expected_indices


@pytest.fixture(scope="module")
def command_run(open_data, tmp_path_factory):
    """Return the directory and the standard output of `fitlight evaluate` on the rule `late_fever`."""
    data = [
        *("--data.root", open_data / "physionet2012", "--data.sets", "[a]"),
        *("--data.rule", "late_fever", "--data.onsets", ONSET_COUNT, *QUIET),
    ]
    options = [
        *("--blackbox", TREES_PATH, "--generator", "carry_forward", "--method", "why", "occlusion", "winit", "random"),
        *("--tests.resamples", RESAMPLE_COUNT, "--output", "evaluation.json"),
    ]
    with enter_project(tmp_path_factory.mktemp("causes")) as directory:
        run_command("fit", "--config", "trees_causes.yaml", *data, "--model.trees", "20", "--model.max_rows", "15000")
        return directory, run_command("evaluate", "--config", "fit_causes.yaml", *data, *options)


@pytest.fixture(scope="module")
def metrics(command_run):
    """Return the command's metrics, by method and name."""
    directory, _ = command_run
    return {method: record["figures"] for method, record in read_method_records(directory / "evaluation.json").items()}


@pytest.fixture(scope="module")
def data(open_data, command_run):
    """Return the command's data set, read from its cache."""
    with enter_project(command_run[0]):
        data = KnownCauses("late_fever", ONSET_COUNT, root=str(open_data / "physionet2012"), sets=["a"])
        data.get_rows("all")
    return data


def test_table_shows_known_cause_metrics(command_run):
    _, stdout = command_run
    assert "names a cause" in stdout


def test_model_fires_at_onsets(metrics):
    assert metrics["why"]["causes/fired"]["value"] > 0.9


def test_why_attributes_onset_to_delayed_cause(metrics):
    assert metrics["why"]["causes/named"]["value"] == 1
    assert metrics["why"]["causes/credit"]["value"] > 0.9


def test_winit_names_delayed_cause(metrics):
    assert metrics["winit"]["causes/named"]["value"] > 0.9


@pytest.mark.parametrize("method", ["occlusion", "random"])
def test_method_without_lags_misses_delayed_cause(metrics, method):
    assert metrics[method]["causes/named"]["value"] < 0.5


def test_python_evaluation_of_why_equals_command(command_run, metrics, data):
    directory, _ = command_run
    why = fitlight.Why(Trees.load(directory / TREES_PATH), fitlight.Background(data), task="binary", output="logits")
    assert fitlight.evaluate(why, data, resamples=RESAMPLE_COUNT).methods["why"]["figures"] == metrics["why"]


def test_ground_truth_marks_rule_feature_in_each_split(data):
    steps, columns = np.nonzero(data.cohort.truth)
    assert len(steps) == 3 * ONSET_COUNT
    assert {data.cohort.schema.names[column] for column in columns} == {"Temp"}


def test_ground_truth_marks_onset_three_steps_after_fever(data):
    cohort = data.cohort
    steps, columns = np.nonzero(cohort.truth)
    assert (cohort.values[steps - 3, columns] > 38).all()
    assert cohort.labels[steps].all()
    assert not cohort.labels[steps - 1].any()
