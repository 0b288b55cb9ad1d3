"""`fitlight evaluate` on a small Switch data set, and its agreement with `fitlight.evaluate`."""

from pathlib import Path

import numpy as np
import pytest
import xarray
from sklearn.metrics import average_precision_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fitlight
from fitlight.data import Switch
from fitlight.reproduce.experiments import CONTROLS
from tests.support.commands import (
    PREDICT_SWITCH,
    SWITCH_DATA,
    build_trained_project,
    enter_project,
    get_checkpoint_path,
    read_method_records,
    run_command,
)
from tests.support.helpers import run_python

EVALUATE = ["evaluate", "--config", "fit_switch.yaml", *SWITCH_DATA, "--tests.resamples", "50"]
BLACKBOX_PATH = get_checkpoint_path("blackbox", dataset="switch")
GENERATOR_PATH = get_checkpoint_path("generator", dataset="switch")


@pytest.fixture
def switch_project(tmp_path, tmp_path_factory):
    with enter_project(tmp_path, build_trained_project(tmp_path_factory, "switch")):
        yield


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    """Return the directory and the standard output of an evaluation of the default methods."""
    template = build_trained_project(tmp_path_factory, "switch")
    with enter_project(tmp_path_factory.mktemp("default_run"), template) as directory:
        return directory, run_command(*EVALUATE, "--output", "evaluation.json", "--randomise", "fit", "--groups", "2")


@pytest.fixture(scope="module")
def default_records(default_run):
    directory, _ = default_run
    return read_method_records(directory / "evaluation.json")


def test_default_methods_are_fit_baselines_and_controls(default_records):
    baselines = ["afo", "fo", "deeplift", "ig", "retain", "lime", "gradshap"]
    assert list(default_records) == ["fit", "fit:reference=expected", *baselines, "occlusion", *CONTROLS]


def test_auprc_matches_scikit_learn_on_scores_file(default_run, default_records, switch_project):
    _, stdout = default_run
    run_command(*PREDICT_SWITCH, "--method", "ig", "--output", "scores.h5")
    with xarray.open_dataset("scores.h5") as dataset:
        expected = average_precision_score(dataset.truth.values.ravel(), np.abs(dataset.scores.values.ravel()))
    assert default_records["ig"]["figures"]["changes/auprc"]["value"] == pytest.approx(expected)
    assert f"{expected:.3f}" in stdout


def test_switch_is_also_scored_against_authors_ground_truth(default_records):
    assert "authors/auprc" in default_records["ig"]["figures"]


def test_difference_from_first_method_uses_paired_resamples(default_records):
    ig_metric = default_records["ig"]["figures"]["changes/auprc"]
    fit_metric = default_records["fit"]["figures"]["changes/auprc"]
    expected = np.percentile(np.subtract(ig_metric["resamples"], fit_metric["resamples"]), [2.5, 97.5])
    assert ig_metric["minus_first"] == pytest.approx(expected)
    assert fit_metric["minus_first"] == [0, 0]


def test_groups_and_randomised_layers_are_printed(default_run):
    _, stdout = default_run
    assert "| S2 " in stdout
    assert "rnn.ih_l0" in stdout


def test_metrics_and_randomisation_figure_are_logged_to_tensorboard(default_run):
    directory, _ = default_run
    tags = EventAccumulator(str(directory / "lightning_logs/evaluate_switch/version_0")).Reload().Tags()
    assert "randomisation" in tags["images"]
    assert any(tag.endswith("/ig") for tag in tags["scalars"])


def test_variant_settings_are_parsed_to_their_types(switch_project):
    run_command(*EVALUATE, "--output", "evaluation.json", "--method", "dynamask:area=1e-2,epochs=2,deletion=true")
    (record,) = read_method_records("evaluation.json").values()
    expected = {"area": 0.01, "epochs": 2, "perturbation": "previous", "deletion": True, "smoothness": 0.1}
    assert record["made_with"]["options"] == expected


def test_existing_output_is_rejected_without_resume():
    Path("evaluation.json").write_text("{}")
    with pytest.raises(SystemExit, match="exists"):
        run_command(*EVALUATE, "--output", "evaluation.json")


def test_resume_evaluates_only_new_or_changed_methods(switch_project):
    evaluate = [*EVALUATE, "--output", "evaluation.json"]
    run_command(*evaluate, "--method", "fit", "change")
    stdout = run_command(*evaluate, "--resume", "--method", "fo", "fit", "change", "--model.n_samples", "4")
    assert [line.split()[1] for line in stdout.splitlines() if line.startswith("tested")] == ["fo", "fit"]
    assert list(read_method_records("evaluation.json")) == ["fo", "fit", "change"]


def test_python_seed_determines_randomised_weights_like_model_seed(switch_project):
    run_command(*EVALUATE, "--output", "evaluation.json", "--method", "fo", "--randomise", "--model.seed", "3")
    expected = read_method_records("evaluation.json")["fo"]["randomised"]
    data = Switch(n_series=25, n_steps=14)
    model = fitlight.BlackBox.load(BLACKBOX_PATH)
    explainer = fitlight.METHODS["fo"](model, fitlight.Background(data), task="binary", output="logits", seed=3)

    def compute_correlations(**arguments):
        return fitlight.evaluate(explainer, data, randomise=True, resamples=0, **arguments).randomisation_correlations[
            "fo"
        ]

    assert compute_correlations(seed=3) == pytest.approx(expected)
    assert compute_correlations() != pytest.approx(expected)


@pytest.mark.parametrize("series_count", ["25", "4"])
def test_two_ranks_match_one_rank(series_count, switch_project):
    """With 4 series, the test split leaves the second rank empty."""
    arguments = [
        *(*EVALUATE, "--blackbox", BLACKBOX_PATH, "--generator", GENERATOR_PATH, "--method", "fit", "ig", "random"),
        *("--data.n_series", series_count, "--data.split", "test"),
        *("--tests.drops", "[cell, percentile, top_k]", "--tests.movers", "2", "--tests.start", "3"),
        *("--data.batch_size", "1"),  # Identical batches round identically, so near-ties keep their order.
    ]
    run_command(*arguments, "--output", "one_rank.json")
    two_ranks = ["--trainer.devices", "2", "--trainer.accelerator", "cpu"]
    process = run_python("-m", "fitlight", *arguments, "--output", "two_ranks.json", *two_ranks)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("| method") == 1
    expected_records = read_method_records("one_rank.json")
    actual_records = read_method_records("two_ranks.json")
    assert list(actual_records) == list(expected_records)
    for method, record in expected_records.items():
        for key, expected in record["figures"].items():
            actual = actual_records[method]["figures"][key]
            np.testing.assert_allclose(
                np.array([actual["value"], *actual["resamples"]], float),
                np.array([expected["value"], *expected["resamples"]], float),
                atol=1e-5,
                err_msg=key,
            )


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--method", "fot"], "'fot' is not a method"),
        (["--method", "fo:reference=expected"], "reference is not a setting of fo"),
        (["--method", "fit_forecast:lasting=flase"], "lasting must be True or False, got 'flase'"),
        (["--method", "fo", "ig", "--model.area", "0.1"], "area is not a setting of fo or ig"),
        (["--method", "fit:n_samples=many"], "n_samples must be an integer"),
        (["--method", "retain", "--blackbox", BLACKBOX_PATH], "no other black box"),
        (["--method", "retain", "--own.class_path", "torch.nn.Identity"], "no other black box"),
        (["--method", "fit", "--randomise", "ig"], "not among the methods"),
        (["--method", "why"], "only on known causes"),
        (["--method", "change", "--columns", "auc"], "--columns auc is not among changes/auroc"),
        (["--tests.percentile", "100"], r"percentile.* in \(0, 100\)"),
    ],
)
def test_invalid_option_is_rejected(arguments, pattern, switch_project):
    with pytest.raises(SystemExit, match=pattern):
        run_command(*EVALUATE, *arguments)
