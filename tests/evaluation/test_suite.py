"""The drop tests and the ground-truth metrics, against reference loops."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

from fitlight import FitlightError
from fitlight.core.series import Series
from fitlight.evaluation import suite
from tests.support.evaluation import make_scored_case, predict_risk, run_suite
from tests.support.helpers import make_binary_fit, make_explainer

SUBSETS = {"g": [0, 2]}


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    return make_scored_case()


def compute_drop_metrics(before, after, labels):
    before = np.array(before)
    after = np.array(after)
    return {
        "auroc": roc_auc_score(labels, before) - roc_auc_score(labels, after),
        "accuracy": ((before > 0.5) == labels).mean() - ((after > 0.5) == labels).mean(),
        "change": np.abs(after - before).mean(),
    }


def rank_cells(batch, scores, row, start):
    """Return the measured (step, feature) cells of one series from `start` on, by descending score."""
    cells = [(step, feature) for step, feature in batch.measured[row].nonzero().tolist() if step >= start]
    return sorted(cells, key=lambda cell: -scores[row][cell])


def drop_cells(x, measured, cells, carry):
    """Return a copy of [time, feature] `x` with `cells` replaced by the previous values."""
    x = x.clone()
    for step, feature in sorted(cells):
        later_steps = [later for later in range(step + 1, len(x)) if measured[later, feature]]
        stop = len(x) if carry == "end" or not later_steps else later_steps[0]
        x[step:stop, feature] = x[step - 1, feature]
    return x


@pytest.mark.parametrize("carry", ["end", "one"])
def test_percentile_and_top_k_drops_match_reference_loops(carry, case):
    batch, model, explainer, scores = case
    actual = run_suite(explainer, batch, start=2, k=[3], percentile=80, carry=carry, movers=10)
    all_cells = sorted(
        (-scores[row][cell], row, cell) for row in range(20) for cell in rank_cells(batch, scores, row, 2)
    )
    above_percentile = all_cells[: round(0.2 * len(all_cells))]
    labels = batch.labels[:, 0, 0].numpy()
    before = []
    ranges = []
    after = {"percentile": [], "top_3": []}
    for row, length in enumerate(batch.lengths):
        x = batch.values[row, :length]
        top_cells = []
        for step, feature in rank_cells(batch, scores, row, 2):
            follows_dropped_cell = any(cell[1] == feature and cell[0] < step for cell in top_cells)
            if len(top_cells) < 3 and not (carry == "end" and follows_dropped_cell):
                top_cells.append((step, feature))
        percentile_cells = [cell for _, cell_row, cell in above_percentile if cell_row == row]
        for name, cells in (("top_3", top_cells), ("percentile", percentile_cells)):
            after[name].append(predict_risk(model, drop_cells(x, batch.measured[row], cells, carry)))
        before.append(predict_risk(model, x))
        ranges.append(np.ptp([predict_risk(model, x[: step + 1]) for step in range(length)]))
    movers = np.argsort(ranges)[-10:]
    expected = {name: compute_drop_metrics(before, risks, labels) for name, risks in after.items()}
    expected["top_3_movers"] = compute_drop_metrics(
        np.array(before)[movers], np.array(after["top_3"])[movers], labels[movers]
    )
    for name, metrics in expected.items():
        assert {key: actual[f"{name}/{key}"] for key in metrics} == pytest.approx(metrics, abs=1e-6)


@pytest.fixture(scope="module")
def simulation(case):
    """Return a batch with a label at each step, its ground truth, and its metrics."""
    torch.manual_seed(0)
    batch = replace(case.batch, labels=torch.randint(2, (20, 9, 1)).float())
    truth = torch.eye(4)[torch.randint(4, (20, 9))].bool() & (torch.rand(20, 9, 1) < 0.4) & batch.measured
    return batch, truth, run_suite(case.explainer, batch, {"changes": truth}, "step", start=2)


def test_cell_drop_matches_reference_loop(case, simulation):
    batch, _, actual = simulation
    before = []
    after = []
    labels = []
    for row in range(20):
        step, feature = rank_cells(batch, case.scores, row, 2)[0]
        prefix = batch.values[row, : step + 1]
        before.append(predict_risk(case.model, prefix))
        after.append(predict_risk(case.model, drop_cells(prefix, batch.measured[row], [(step, feature)], "one")))
        labels.append(batch.labels[row, step, 0])
    expected = compute_drop_metrics(before, after, np.array(labels))
    assert {key: actual[f"cell/{key}"] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("name", "first_step"), [("changes", 0), ("later", 1)])
def test_ground_truth_metrics_match_scikit_learn(name, first_step, case, simulation):
    batch, truth, actual = simulation
    is_scored = batch.valid & (torch.arange(9) >= first_step)
    truth = truth[is_scored]
    scores = case.scores[is_scored]
    expected = {
        "auroc": roc_auc_score(truth.flatten(), scores.flatten()),
        "auprc": average_precision_score(truth.flatten(), scores.flatten()),
        "which": (scores[truth] == scores.amax(1)[truth.any(1)]).float().mean().item(),
    }
    assert {key: actual[f"{name}/{key}"] for key in expected} == pytest.approx(expected, abs=1e-6)


def run_subset_drops(case, **settings):
    explainer = make_binary_fit(case.model, case.explainer.generator, subsets=SUBSETS, **settings)
    return run_suite(explainer, replace(case.batch, labels=None), drops=[], start=2)


@pytest.fixture(scope="module")
def subset_metrics(case):
    return run_subset_drops(case)


def test_subset_is_dropped_from_its_top_step(case, subset_metrics):
    batch, model, explainer, _ = case
    explainer = make_binary_fit(model, explainer.generator, subsets=SUBSETS)
    scores = explainer.attribute(batch.values, measured=batch.measured, lengths=batch.lengths)[..., 0]
    changes = []
    for row, length in enumerate(batch.lengths):
        eligible_steps = [step for step in range(2, length) if batch.measured[row, step, [0, 2]].any()]
        top_step = max(eligible_steps, key=lambda step: scores[row, step])
        x = batch.values[row, :length]
        dropped = drop_cells(x, batch.measured[row], [(top_step, 0), (top_step, 2)], "end")
        changes.append(abs(predict_risk(model, dropped) - predict_risk(model, x)))
    expected = pytest.approx(np.mean(changes), abs=1e-6)
    assert subset_metrics["subset g/change"] == expected
    assert subset_metrics["subset g/random/change"] != expected


def test_auroc_is_omitted_without_labels(subset_metrics):
    assert "subset g/auroc" not in subset_metrics


def test_random_subset_step_is_independent_of_scores(case, subset_metrics):
    metrics = run_subset_drops(case, reference="previous")
    assert metrics["subset g/random/change"] == subset_metrics["subset g/random/change"]


def test_random_subset_step_depends_on_seed(case, subset_metrics):
    assert run_subset_drops(case, seed=1)["subset g/random/change"] != subset_metrics["subset g/random/change"]


def test_tied_scores_perform_like_random_scores():
    """The model sums feature 0, so breaking ties by position would select the best cell to drop."""
    x = torch.randn(300, 12, 3).cumsum(1)
    batch = Series.from_arrays(x, "all")

    def model(x):
        return x[:, :, :1].sum(1) / 20

    explainers = {name: make_explainer(name, model, x) for name in ("random", "blind")}
    explainers["tied"] = make_explainer("change", model, x)
    explainers["tied"].score = lambda forward: {"scores": torch.ones(*forward.x.shape, 1)}
    changes = {
        name: run_suite(explainer, batch, drops=["top_k"], k=[1], start=1)["top_1/change"]
        for name, explainer in explainers.items()
    }
    assert changes["tied"] == pytest.approx(changes["random"], rel=0.35)
    assert changes["blind"] > 3 * changes["tied"]


@pytest.mark.parametrize(
    ("name", "value"), [("start", 0), ("percentile", 100), ("k", [3, 0]), ("movers", 0), ("resamples", 10_001)]
)
def test_invalid_setting_is_named_with_its_value(name, value):
    with pytest.raises(FitlightError, match=f"^{name} must be .*, got {re.escape(str(value))}$"):
        suite.SuiteSettings(**{name: value})
