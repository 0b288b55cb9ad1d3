"""The built-in models, trained with `--train` on the user's table or arrays."""

from pathlib import Path

import numpy as np
import pytest
import xarray

import fitlight
from tests.support.commands import (
    PREDICT_TABLE,
    QUIET,
    STAYS_DATA,
    TABLE_COLUMNS,
    enter_project,
    get_checkpoint_path,
    run_command,
    write_vitals_table,
)

REGRESSION_ARGUMENTS = ["--data.path", "regression.npz", "--train", "--generator", "mean"]


def test_training_on_user_data_requires_train_flag():
    write_vitals_table()
    with pytest.raises(SystemExit, match="add --train"):
        run_command(*PREDICT_TABLE, *STAYS_DATA)


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    """Return the directory and the standard output of a run that trains both models on a table."""
    with enter_project(tmp_path_factory.mktemp("table_run")) as directory:
        write_vitals_table()
        return directory, run_command(
            *PREDICT_TABLE, *STAYS_DATA, "--train", "--data.split", "all", "--output", "old.h5"
        )


def test_data_summary_is_printed_once(table_run):
    _, stdout = table_run
    assert stdout.count("20 series of 6 to 6 steps") == 1


def test_unlabelled_table_in_other_format_gets_same_scores(table_run, tmp_path):
    models = [f"--{role}={get_checkpoint_path(role, dataset='table')}" for role in ("blackbox", "generator")]
    with enter_project(tmp_path, table_run[0]):
        # The header and three stays, with another delimiter, column order and letter case, and without the label.
        rows = [line.split(",") for line in Path("stays.csv").read_text().splitlines()[:19]]
        Path("new.csv").write_text("\n".join(";".join(row[column] for column in (3, 1, 2, 0)).upper() for row in rows))
        run_command(*PREDICT_TABLE, *TABLE_COLUMNS, "--data.path", "new.csv", *models, "--output", "new.h5")
        with xarray.open_dataset("old.h5") as old, xarray.open_dataset("new.h5") as new:
            assert new.series.values.tolist() == ["000", "001", "002"]
            assert "label" not in new
            xarray.testing.assert_allclose(new, old.drop_vars("label").isel(series=slice(3)), rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def regression_run(tmp_path_factory):
    """Return the directory and the standard output of a run whose unscaled target is linear in feature 0."""
    values = np.random.default_rng(0).normal(size=(200, 6, 2))
    noise = np.random.default_rng(1).normal(0, 4, (200, 6, 1))
    with enter_project(tmp_path_factory.mktemp("regression_run")) as directory:
        np.savez("regression.npz", x=values, y=-500 + 40 * values[..., :1] + noise)
        return directory, run_command(*PREDICT_TABLE, *REGRESSION_ARGUMENTS, "--output", "scores.h5")


def test_regression_predicts_in_target_units(regression_run):
    directory, stdout = regression_run
    assert "validation RMSE" in stdout
    with fitlight.open_scores(directory / "scores.h5") as scores:
        assert np.sqrt(np.mean((scores["prediction"][:] - scores["label"][:]) ** 2)) < 12


def test_regression_scores_rank_causal_feature_first(regression_run):
    directory, _ = regression_run
    with fitlight.open_scores(directory / "scores.h5") as scores:
        causal_score, irrelevant_score = scores["scores"][:].mean((0, 1))
    assert causal_score > 20 * abs(irrelevant_score)


def test_default_methods_evaluate_regression(regression_run, tmp_path):
    with enter_project(tmp_path, regression_run[0]):
        assert "occlusion" in run_command("evaluate", "--config", "fit_table.yaml", *QUIET, *REGRESSION_ARGUMENTS)
