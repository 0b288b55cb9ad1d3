"""`fitlight predict` on small built-in data sets."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fitlight
from tests.support.challenge2012 import write_set
from tests.support.commands import (
    PREDICT_STATE,
    PREDICT_SWITCH,
    QUIET,
    STATE_DATA,
    assert_one_line_error,
    build_trained_project,
    enter_project,
    get_checkpoint_path,
    run_command,
)

WRITER_CALLBACK = ["--trainer.callbacks+=fitlight.ScoresWriter", "--trainer.callbacks.path=custom.h5"]


@pytest.fixture
def state_project(tmp_path, tmp_path_factory):
    with enter_project(tmp_path, build_trained_project(tmp_path_factory, "state")):
        yield


@pytest.fixture
def switch_project(tmp_path, tmp_path_factory):
    with enter_project(tmp_path, build_trained_project(tmp_path_factory, "switch")):
        yield


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Return the directory and the standard output of a run that starts in an empty directory, on two threads."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with enter_project(tmp_path_factory.mktemp("first_run")) as directory:
            return directory, run_command(*PREDICT_STATE, "--figures", "1")
    finally:
        torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def first_scores(first_run):
    directory, _ = first_run
    return xarray.load_dataset(directory / "lightning_logs/fit_state/version_0/scores.h5")


@pytest.fixture(scope="module")
def second_run(first_run, tmp_path_factory):
    """Return the directory and the standard output of a run from the `config.yaml` that the first run saved."""
    config_path = "lightning_logs/fit_state/version_0/config.yaml"
    with enter_project(tmp_path_factory.mktemp("second_run"), first_run[0]) as directory:
        return directory, run_command("predict", "--config", config_path, "--data.split", "all", "--series", "29")


def test_first_run_trains_blackbox_and_generator(first_run):
    _, stdout = first_run
    assert stdout.count("so one is trained now") == 2


def test_summary_prints_tensorboard_command(first_run):
    _, stdout = first_run
    assert "tensorboard --logdir lightning_logs" in stdout


def test_scores_and_ground_truths_cover_test_split(first_scores):
    assert first_scores.scores.shape == first_scores.truth.shape == first_scores.truth_active.shape == (6, 10, 3)


def test_scores_are_zero_only_at_first_step(first_scores):
    assert not first_scores.scores[:, 0].any()
    assert first_scores.scores[:, 1:].all()


def test_scores_file_records_config_and_checkpoint_hashes(first_scores):
    assert "reference: previous" in first_scores.attrs["config"]
    assert json.loads(first_scores.attrs["checkpoints"]).keys() == {"blackbox", "generator"}


def test_training_logs_losses_and_ranking_metrics(first_run):
    directory, _ = first_run
    events = EventAccumulator(str(directory / "lightning_logs/blackbox_state/version_0")).Reload()
    assert {"train/loss", "val/loss", "val/auroc", "val/auprc"} <= set(events.Tags()["scalars"])


def test_checkpoint_has_lowest_validation_loss(first_run):
    directory, _ = first_run
    events = EventAccumulator(str(directory / "lightning_logs/blackbox_state/version_0")).Reload()
    checkpoint = torch.load(directory / get_checkpoint_path("blackbox"), weights_only=True)
    lowest_loss = min(event.value for event in events.Scalars("val/loss"))
    assert checkpoint["fitlight"]["validation"]["loss"] == pytest.approx(lowest_loss)


def test_second_run_reuses_trained_models(second_run):
    _, stdout = second_run
    assert "trained now" not in stdout
    assert get_checkpoint_path("generator") in stdout


def test_split_option_overrides_saved_config(second_run):
    _, stdout = second_run
    assert "all series, 30 series" in stdout


def test_series_option_selects_plotted_series(second_run):
    directory, _ = second_run
    events = EventAccumulator(str(directory / "lightning_logs/fit_state/version_1")).Reload()
    assert "series/01 id 29 by fit" in events.Tags()["images"]


def test_newest_finished_run_on_same_data_is_selected(state_project):
    fit = ["fit", "--config=generator.yaml", *STATE_DATA, "--trainer.max_epochs", "1"]
    run_command(*fit, "--model.kind", "latent", "--model.learning_rate", "1e-9", "--model.floor", "5")
    run_command(*fit, "--data.seed", "1")
    run_command(*fit)
    Path("lightning_logs/generator_state/version_3/finished.json").unlink()
    stdout = run_command(*PREDICT_STATE)
    assert get_checkpoint_path("generator", 1) in stdout
    assert "no better than a random walk" in stdout


def test_all_series_of_unseen_data_are_explained(state_project):
    stdout = run_command(
        *PREDICT_STATE, "--data.seed", "5", "--blackbox", get_checkpoint_path("blackbox"), "--output", "scores.h5"
    )
    assert "all series, 30 series" in stdout


def test_models_with_different_scalings_are_rejected(state_project):
    run_command("fit", "--config", "generator.yaml", *STATE_DATA, "--trainer.max_epochs", "1", "--data.seed", "5")
    models = ["--blackbox", get_checkpoint_path("blackbox"), "--generator", get_checkpoint_path("generator", 1)]
    assert_one_line_error([*PREDICT_STATE, *models], "different scalings")


def test_explicit_seed_selects_models_trained_with_it(state_project):
    predict = [*PREDICT_STATE, "--method", "change"]
    stdout = run_command(*predict, "--seed_everything", "7")
    assert "with seed 7 on the same data is in lightning_logs, so one is trained" in stdout
    assert get_checkpoint_path("blackbox", 0) in run_command(*predict, "--seed_everything", "0")
    for seed_arguments in (["--seed_everything", "7"], []):
        stdout = run_command(*predict, *seed_arguments)
        assert get_checkpoint_path("blackbox", 1) in stdout
        assert "trained now" not in stdout
    weights = [fitlight.BlackBox.load(get_checkpoint_path("blackbox", version)).head[-1].weight for version in (0, 1)]
    assert not torch.allclose(*weights, atol=0.05)


def test_existing_output_is_kept_without_overwrite():
    Path("scores.h5").write_text("old")
    with pytest.raises(SystemExit, match="--overwrite"):
        run_command(*PREDICT_STATE, "--output", "scores.h5")
    assert Path("scores.h5").read_text() == "old"


@pytest.mark.parametrize("generator", ["carry_forward", "mean"])
def test_subset_of_all_features_scores_whole_shift_with_untrained_generator(state_project, generator):
    Path("scores.h5").write_text("old")
    options = ["--generator", generator, "--model.subsets", "{all: [x0, x1, 2]}"]
    run_command(*PREDICT_STATE, *options, "--output", "scores.h5", "--overwrite")
    with xarray.open_dataset("scores.h5") as dataset:
        np.testing.assert_allclose(dataset.subset_scores.sel(subset="all"), dataset["shift"])


def test_writer_callback_sets_output_path_and_attributes(state_project):
    run_command(*PREDICT_STATE, *WRITER_CALLBACK, "--trainer.callbacks.attributes={site: ward}")
    with xarray.open_dataset("custom.h5") as dataset:
        assert dataset.scores.shape == (6, 10, 3)
        assert dataset.attrs["site"] == "ward"


@pytest.mark.parametrize("method", [name for name in fitlight.METHODS if name != "fit"])
def test_each_method_writes_finite_scores(method, switch_project):
    figure_arguments = ["--figures", "1", "--trainer.logger", "true"] if method in ("ig", "fo") else []
    run_command(*PREDICT_SWITCH, "--method", method, "--output", "scores.h5", *figure_arguments)
    with xarray.open_dataset("scores.h5") as dataset:
        assert dataset.attrs["method"] == method
        assert dataset.scores.shape == (5, 14, 3)
        assert np.isfinite(dataset.scores).all()
        assert dataset.scores.any()
        assert ("direction" in dataset) == method.startswith("fit")


@pytest.fixture(scope="module")
def grouped_run(tmp_path_factory):
    """Return the scores and the standard output of a run with groups, a subset and a share."""
    options = ["--groups", "2", "--model.subsets", "{custom: [x0]}", "--model.share", "0.8"]
    with enter_project(tmp_path_factory.mktemp("grouped"), build_trained_project(tmp_path_factory, "switch")):
        stdout = run_command(*PREDICT_SWITCH, *options, "--output", "scores.h5")
        return xarray.load_dataset("scores.h5"), stdout


def test_groups_are_appended_to_subsets(grouped_run):
    dataset, stdout = grouped_run
    assert dataset.subset.values.tolist() == ["custom", "S1", "S2"]
    assert "group      S2: x" in stdout


def test_share_adds_smallest_set_after_first_step(grouped_run):
    dataset, _ = grouped_run
    assert dataset.smallest_set[:, 1:].any("feature").all()
    assert not dataset.smallest_set[:, 0].any()


@pytest.fixture(scope="module")
def challenge_scores(tmp_path_factory):
    """Return the scores of models that are trained on raw files in the format of Challenge 2012."""
    with enter_project(tmp_path_factory.mktemp("challenge")) as directory:
        data = ["--data.root", write_set(directory / "raw"), *QUIET]
        for role in ("blackbox", "generator"):
            run_command("fit", "--config", f"{role}_physionet2012.yaml", *data, "--trainer.max_epochs", "1")
        options = ["--data.split", "all", "--figures", "1", "--output", "scores.h5"]
        run_command("predict", "--config", "fit_physionet2012.yaml", *data, *options)
        return xarray.load_dataset("scores.h5")


def test_only_measured_cells_have_scores(challenge_scores):
    is_unmeasured = challenge_scores["values"].isnull()
    assert is_unmeasured.mean() > 0.5
    assert not challenge_scores.scores.values[is_unmeasured].any()
    assert challenge_scores.scores.sel(feature="HR").any()


def test_static_feature_has_no_scores(challenge_scores):
    assert not challenge_scores.scores.sel(feature="Age").any()


def test_scores_file_holds_raw_values_and_labels(challenge_scores):
    assert challenge_scores["values"].sel(series="100000", feature="HR")[1] == 90
    assert challenge_scores.label.sel(series="100001").all()


def test_blackbox_trained_on_other_features_is_rejected(state_project, tmp_path):
    predict = ["predict", "--config", "fit_physionet2012.yaml", "--data.root", write_set(tmp_path / "raw"), *QUIET]
    with pytest.raises(SystemExit, match="trained on other features: physionet2012 lacks 3"):
        run_command(*predict, "--blackbox", get_checkpoint_path("blackbox"))


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--model.subsets", "[[pulse]]"], "'pulse', which is not one of the features"),
        (["--method", "ig", "--groups", "2"], "requires a method that scores subsets, got ig"),
        (["--series", "99"], "99 is not in the test split"),
        (["--blackbox", "missing.ckpt"], "missing.ckpt does not exist"),
        (["--blackbox", get_checkpoint_path("generator")], "holds a generator, not a blackbox"),
        (["--blackbox", "nan.ckpt"], "output holds NaN"),
        (["--output", "nan.ckpt/scores.h5"], "nan.ckpt"),
        (["--trainer.precision", "bf16-true"], "--trainer.precision bf16-true would round the inputs"),
        ([*WRITER_CALLBACK, "--output", "other.h5"], "one run writes one scores file.* custom.h5, other.h5"),
    ],
)
def test_invalid_option_exits_with_one_line(state_project, arguments, pattern):
    checkpoint = torch.load(get_checkpoint_path("blackbox"), weights_only=True)
    checkpoint["state_dict"]["body.weight_hh_l0"][0, 0] = torch.nan
    torch.save(checkpoint, "nan.ckpt")
    assert_one_line_error([*PREDICT_STATE, *arguments], pattern)


def test_missing_raw_files_exit_with_one_line():
    assert_one_line_error(
        ["predict", "--config", "fit_physionet2012.yaml", "--data.url", "null"],
        "put Outcomes-a.txt.* in data/physionet2012",
    )
