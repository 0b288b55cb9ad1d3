"""The cohort audit that `fitlight show` prints from the stored `Why` attributions."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray

import fitlight
from fitlight.results.statistics.audit import compute_audit
from tests.support.commands import (
    PREDICT_TABLE,
    QUIET,
    STAYS_DATA,
    build_risk_project,
    enter_project,
    parse_table_rows,
    run_command,
    write_stays_table,
)

SHOW = ["show", "scores.h5"]
T_QUANTILE_19_DEGREES = 2.093
"""The 97.5% quantile of Student's t for the 20 patients of the table."""


@pytest.fixture
def dataset(tmp_path, tmp_path_factory):
    """Return the contents of `scores.h5`, in a copy of the risk project."""
    with enter_project(tmp_path, build_risk_project(tmp_path_factory)):
        yield xarray.load_dataset("scores.h5")


@pytest.fixture
def lab_magnitudes(dataset):
    """Return the absolute contribution of the value of `lab`, for each series."""
    return np.abs(dataset.level_value.sel(feature="lab").values[:, 0])


@pytest.fixture
def died(dataset):
    return dataset.label.values[:, 0, 0] == 1


@pytest.mark.parametrize(("cause", "contribution_type"), [("hr", "value"), ("sex", "static"), ("lab", "measuring")])
def test_true_cause_of_label_ranks_first(cause, contribution_type):
    write_stays_table(cause, stay_count=300)
    data = [*STAYS_DATA, "--data.exclude", "[patient]", "--data.checked", "[sex]"]
    training = ["--model.reads_mask", "true", "--trainer.max_epochs", "12"]
    run_command("fit", "--config", "blackbox_table.yaml", *data, *QUIET, *training)
    assert fitlight.BlackBox.load(next(Path().rglob("best.ckpt"))).validation["auroc"] > 0.9
    run_command(*PREDICT_TABLE, *data, "--generator", "mean", "--output", "scores.h5")
    assert parse_table_rows(run_command(*SHOW))[1][:2] == [cause, contribution_type]


def test_grouping_by_static_feature_prints_group_means(dataset, lab_magnitudes):
    is_male = dataset["values"].sel(feature="sex=M").values[:, 0] == 1
    rows = parse_table_rows(run_command(*SHOW, "--by", "sex", "--figure", "groups.png"))
    assert rows[0] == ["feature", "kind", "sex=M 0", "sex=M 1", "first minus second"]
    (lab_row,) = (row for row in rows if row[:2] == ["lab", "value"])
    expected = [lab_magnitudes[~is_male].mean(), lab_magnitudes[is_male].mean()]
    assert [float(cell.split()[0]) for cell in lab_row[2:4]] == pytest.approx(expected, abs=1e-3)


def test_grouping_by_alarm_counts_false_alarms(dataset, died):
    false_alarm_count = ((dataset.prediction.values[:, -1, 0] >= 0.2) & ~died).sum()
    assert f"false alarms: {false_alarm_count} series" in run_command(*SHOW, "--by", "alarm", "--threshold", "0.2")


def test_grouping_by_label_counts_positive_series(died):
    assert f"died 1: {died.sum()} series" in run_command(*SHOW, "--by", "label")


def test_confidence_margin_is_clustered_by_patient(lab_magnitudes):
    with fitlight.open_scores("scores.h5") as scores:
        result = compute_audit(scores)
        margin = result.estimate_reliance(np.ones(40)).margin[result.names.index("lab")]
    standard_error = lab_magnitudes.reshape(20, 2).mean(1).std(ddof=1) / np.sqrt(20)
    assert margin == pytest.approx(T_QUANTILE_19_DEGREES * standard_error, rel=1e-3)


def test_rank_dominated_by_outlier_is_flagged(dataset):
    with h5py.File("scores.h5", "r+") as file:
        file["level_value"][7, 1, 0] = 50
        step = int(np.flatnonzero(~np.isnan(file["values"][7, :, 1]))[0])
        file["scores"][7, step, 1] = 1000
    why_row, scores_row = (row for row in parse_table_rows(run_command(*SHOW)) if row[0] == "lab")
    assert re.fullmatch(r"9\d% of it is from series s7", why_row[-1])
    assert why_row[3].startswith("0.0")
    assert re.fullmatch(r"\d+% of it is from 1 reading", scores_row[-1])


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--by", "hr"], r"a static feature \(sex\), not hr"),
        (["--by", "alarm", "--threshold", "2"], "there are no true alarms"),
    ],
)
def test_invalid_grouping_is_rejected(arguments, pattern, dataset):
    with pytest.raises(SystemExit, match=pattern):
        run_command(*SHOW, *arguments)
