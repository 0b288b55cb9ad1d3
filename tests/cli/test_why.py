"""`fitlight why`, and the attributions that `predict` stores."""

import re
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import h5py
import pytest
import xarray

import fitlight
from fitlight.results.series_view import SeriesView
from tests.support.commands import (
    PREDICT_TABLE,
    STAYS_DATA,
    build_risk_project,
    enter_project,
    get_checkpoint_path,
    parse_table_rows,
    run_command,
    write_stays_table,
)

WHY = ["why", "scores.h5", "--series", "s1"]
MOVED_SCORES_PATH = "moved/lightning_logs/fit_table/version_0/scores.h5"
WHY_MOVED = ["why", MOVED_SCORES_PATH, "--series", "s1"]


@pytest.fixture
def risk_project(tmp_path, tmp_path_factory):
    with enter_project(tmp_path, build_risk_project(tmp_path_factory)):
        yield


def test_stored_attributions_satisfy_completeness(risk_project):
    with fitlight.open_scores("scores.h5") as scores:
        for series_id in scores.ids:
            series = SeriesView(scores, series_id)
            for attribution in (*series.get_episodes(), series.get_level()):
                total = attribution.value.sum() + attribution.measuring.sum() + attribution.rest
                assert total == pytest.approx(attribution.change, abs=1e-5)


@pytest.fixture(scope="module")
def episode_run(tmp_path_factory):
    """Return the directory, the story of a stored episode, and the output of `why` on its interval."""
    with enter_project(tmp_path_factory.mktemp("episode"), build_risk_project(tmp_path_factory)) as directory:
        story = run_command("show", "scores.h5", "--series", "s3").splitlines()[1].strip()
        start, end = re.match(r"hours (-?\d) to (-?\d): risk", story).groups()
        assert int(start) < 0, "the interval must be in the data's hours, which start below 0, and not in steps"
        options = ["--from", start, "--to", end, "--figure", "waterfall.png"]
        return directory, story, run_command("why", "scores.h5", "--series", "s3", *options)


def test_why_repeats_stored_episode(episode_run):
    _, story, stdout = episode_run
    assert f"Series s3, {story}\n" in stdout


def test_printed_contributions_sum_to_total(episode_run):
    _, _, stdout = episode_run
    *contributions, total = (float(row[2]) for row in parse_table_rows(stdout)[1:])
    assert sum(contributions) == pytest.approx(total, abs=0.02)


def test_figure_option_saves_waterfall(episode_run):
    directory, _, _ = episode_run
    assert (directory / "waterfall.png").stat().st_size > 10_000


def test_default_baseline_is_typical_patient(risk_project):
    assert "for a typical patient" in run_command("why", "scores.h5", "--series", "s3")


@pytest.fixture(scope="module")
def timestamp_template(tmp_path_factory):
    """Return a directory with a trained model and scores without `Why`, for a table with timestamps."""
    data = [*STAYS_DATA, "--data.step", "1h", "--data.exclude", "[patient]", "--data.split", "all"]
    with enter_project(tmp_path_factory.mktemp("timestamps")) as directory:
        write_stays_table(format_time=lambda step: datetime(2024, 3, 5, 20) + timedelta(hours=step))
        run_command(*PREDICT_TABLE, *data, "--generator", "mean", "--train", "--why", "false")
    return directory


@pytest.fixture
def moved_project(timestamp_template):
    """Move that directory to `moved`, so that neither its original path nor the working directory leads to it."""
    destination = Path("moved").resolve()
    shutil.copytree(timestamp_template, destination)
    hidden_path = timestamp_template.rename(timestamp_template.with_suffix(".hidden"))
    yield
    hidden_path.rename(timestamp_template)


def test_why_false_stores_no_attributions(moved_project):
    with xarray.open_dataset(MOVED_SCORES_PATH) as dataset:
        assert "why_value" not in dataset
        assert "level_value" not in dataset


def test_timestamps_and_steps_select_same_interval(moved_project):
    stdout = run_command(*WHY_MOVED, "--from", "2024-03-05 21:30", "--to", "2024-03-06T02:00")
    assert "2024-03-05 21:00 to 2024-03-06 02:00: risk" in stdout
    assert stdout == run_command(*WHY_MOVED, "--from", "1", "--to", "6")


def test_moved_checkpoint_requires_blackbox_option(moved_project):
    shutil.move(Path("moved", get_checkpoint_path("blackbox", dataset="table")), "moved.ckpt")
    with pytest.raises(SystemExit, match="pass its path as --blackbox"):
        run_command(*WHY_MOVED)
    assert "typical patient" in run_command(*WHY_MOVED, "--blackbox", "moved.ckpt")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--from", "6"], "6 is not a time of this series, which has hours -2 to 5"),
        (["--to", "noon"], "noon is not a time"),
        (["--from", "3", "--to", "3"], "at least a step before"),
        (["--top", "0"], "--top must be at least 1, got 0"),
        (["--series", "unknown"], "has no series unknown"),
        (["--of", "sepsis"], "not one of the outputs: died"),
    ],
)
def test_invalid_option_is_rejected(arguments, pattern, risk_project):
    with pytest.raises(SystemExit, match=pattern):
        run_command(*WHY, *arguments)


def test_changed_model_is_rejected(risk_project):
    Path("user_models.py").write_text("def risk(x):\n    return x[:, -1, 0]\n")
    with pytest.raises(SystemExit, match="no longer reproduces the predictions"):
        run_command(*WHY)


def test_changed_data_is_rejected(risk_project):
    Path("stays.csv").write_text(Path("stays.csv").read_text().replace(".0,", ".5,"))
    with pytest.raises(SystemExit, match="series s1 is missing from the data, or differs"):
        run_command(*WHY)


def test_arbitrary_class_in_stored_config_is_rejected(risk_project):
    with h5py.File("scores.h5", "r+") as file:
        file.attrs["config"] = file.attrs["config"].replace("user_models.risk", "fractions.Fraction")
    with pytest.raises(SystemExit, match=r"neither an nn\.Module nor defined in the working directory"):
        run_command(*WHY)
