"""The arguments of `Why.explain`, and `Monitor.why`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import fitlight
from fitlight import FitlightError
from tests.support.helpers import assert_close, make_explainer, make_recurrent_model, make_sparse_series
from tests.support.why import BINARY, REGRESSION, make_why

X = torch.tensor([[[1.0, 80], [2, 80], [4, 80], [7, 80]], [[3, 60], [3, 70], [3, 90], [3, 95]]])


def sum_last_step(x):
    return x[:, -1].sum(1)


def make_background():
    return fitlight.Background(
        X.repeat(5, 1, 1) + torch.randn(10, 4, 2), measured="all", feature_names=["lactate", "hr"]
    )


@pytest.fixture(scope="module")
def why():
    torch.manual_seed(0)
    return fitlight.Why(sum_last_step, make_background(), **REGRESSION)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": 3, "end": 3}, "start must be before end"),
        ({"end": 6}, "end must be one step"),
        ({"start": -1}, "start must be one step"),
        ({"start": [1, 2]}, "one for each series"),
        ({"start": 0.5}, "start must be one step"),
        ({"end": 4, "lengths": [6, 6, 6, 3]}, "the series' last"),
        ({"raw": torch.ones(3)}, "raw must be shaped like x"),
        ({"split": "test"}, "are for a data set"),
        ({"series": 0}, "are for a data set"),
        ({"times": range(10, 16), "start": 2}, "2 is not a time of this series"),
        ({"times": range(10, 16), "start": [10, 11]}, "one for each of the 4 series, got 2"),
        ({"n_samples": 3}, "n_samples is not a setting of why"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    x, measured = make_sparse_series()
    with pytest.raises(FitlightError, match=message):
        make_why(make_recurrent_model(), x).explain(x, measured=measured, **arguments)


@pytest.mark.parametrize("units", [{"lactate": "mmol/L"}, ["mmol/L", "bpm"]])
def test_units_appear_in_the_story(why, units):
    assert "lactate 1 → 7 mmol/L added" in why.explain(X, measured="all", start=0, units=units).story(0)


def test_ids_select_the_series(why):
    parts = why.explain(X, measured="all", start=0, ids=["bed 7", "bed 9"])
    assert parts.story("bed 9") == parts.story(1) != parts.story(0)


def test_start_and_end_are_times_when_times_are_given(why):
    parts = why.explain(X, measured="all", times=[10, 12, 14, 16], start=12, end=14)
    assert (parts.start.tolist(), parts.end.tolist()) == ([1, 1], [2, 2])
    assert_close(parts.value, why.explain(X, measured="all", start=1, end=2).value)


def test_one_time_is_converted_with_each_series_times(why):
    parts = why.explain(X, measured="all", times=[[0, 1, 2, 3], [2, 3, 4, 5]], start=2)
    assert parts.start.tolist() == [2, 0]


def test_time_unit_appears_in_the_story(why):
    parts = why.explain(X, measured="all", times=[10, 12, 14, 16], time_unit="hour", start=12)
    assert parts.story(0).startswith("hours 12 to 16:")


def test_timestamps_appear_in_the_story(why):
    times = np.datetime64("2024-03-01T08:00") + np.arange(4) * np.timedelta64(1, "h")
    parts = why.explain(X, measured="all", times=times, start=times[1], end="2024-03-01 11:00")
    assert parts.story(0).startswith("2024-03-01 09:00 to 11:00:")


def test_output_names_appear_in_the_story():
    why = fitlight.Why(lambda x: x[:, -1], make_background(), **REGRESSION)
    parts = why.explain(X, measured="all", start=0, output_names=["acidosis", "tachycardia"])
    assert "acidosis" in parts.story(0)
    assert "tachycardia" in parts.story(1)


def test_settings_apply_to_one_call_only():
    x = torch.randn(6, 3, 2)

    def model(x):
        return x[:, -1, 0] * x[:, -1, 1].square()

    why = make_why(model, x)
    default = why.explain(x, measured="all", start=0).value
    overridden = why.explain(x, measured="all", start=0, solver="shapley").value
    assert_close(overridden, make_why(model, x, solver="shapley").explain(x, measured="all", start=0).value)
    assert (overridden - default).abs().max() > 0.01
    assert torch.equal(why.explain(x, measured="all", start=0).value, default)


def test_feature_names_can_be_given_for_one_call():
    why = make_why(sum_last_step, X.repeat(5, 1, 1) + torch.randn(10, 4, 2), **REGRESSION)
    assert "lactate 1 → 7" in why.explain(X, measured="all", start=0, feature_names=["lactate", "hr"]).story(0)


@pytest.fixture(scope="module")
def dataset_case():
    """Return 20 stays of 6 hourly steps, in which stay i starts at hour 10 * i, and a `Why` for them."""
    rng = np.random.default_rng(0)
    stays = np.arange(20).repeat(6)
    hours = 10 * stays + np.tile(np.arange(6), 20)
    frame = pd.DataFrame({"stay": stays, "hour": hours, "lactate": rng.normal(size=120), "hr": rng.normal(size=120)})
    data = fitlight.read_table(frame, id="stay", time="hour")
    return data, fitlight.Why(sum_last_step, fitlight.Background(data), **REGRESSION)


def test_dataset_is_explained_whole_by_default(dataset_case):
    data, why = dataset_case
    assert sorted(map(int, why.explain(data).ids)) == list(range(20))


def test_split_selects_the_series(dataset_case):
    data, why = dataset_case
    expected = [str(data.cohort.ids[row]) for row in data.get_rows("test")]
    assert 0 < len(expected) < 20
    assert why.explain(data, split="test").ids == expected


def test_dataset_accepts_a_time_for_each_series(dataset_case):
    data, why = dataset_case
    parts = why.explain(data, series=[3, 1], start=[31, 12], end=[35, 14])
    assert parts.ids == ["3", "1"]
    assert (parts.start.tolist(), parts.end.tolist()) == ([1, 2], [5, 4])
    assert parts.story("1") == why.explain(data, series=1, start=12, end=14).story()


def test_tensor_argument_is_rejected_for_a_dataset(dataset_case):
    data, why = dataset_case
    with pytest.raises(FitlightError, match="`units` is for tensors"):
        why.explain(data, units={"hr": "bpm"})


@pytest.fixture(scope="module")
def monitor_case(tmp_path_factory):
    """Return a monitor of the patients `a` and `b` that was saved and restored after each of 7 steps."""
    torch.manual_seed(0)
    state_path = tmp_path_factory.mktemp("monitor") / "state.pt"
    x, measured = make_sparse_series(20, 7)
    explainer = make_explainer("fit", make_recurrent_model(), x)
    background = fitlight.Background(x, measured=measured)
    monitor = fitlight.Monitor(explainer, background)
    for step in range(7):
        monitor.update(x[:2, step], measured=measured[:2, step], patient=["a", "b"], raw=100 * x[:2, step])
        monitor.save(state_path)
        monitor = fitlight.Monitor(explainer, background)
        monitor.restore(state_path)
    return SimpleNamespace(
        x=x, measured=measured, explainer=explainer, background=background, monitor=monitor, state_path=state_path
    )


@pytest.mark.parametrize(("step_count", "start"), [(3, 3), (50, 0), (None, None)])
def test_restored_monitor_matches_why(monitor_case, step_count, start):
    x = monitor_case.x[1:2]
    why = fitlight.Why(monitor_case.explainer.model, monitor_case.background, **BINARY)
    expected = why.explain(x, measured=monitor_case.measured[1:2], start=start, raw=100 * x)
    actual = monitor_case.monitor.why("b", step_count)
    assert_close(actual.value, expected.value)
    assert actual.story() == expected.story()


def test_monitor_why_requires_a_background(monitor_case):
    monitor = fitlight.Monitor(monitor_case.explainer)
    monitor.restore(monitor_case.state_path)
    with pytest.raises(FitlightError, match="needs training series"):
        monitor.why("a")


def test_monitor_why_requires_saved_inputs(monitor_case):
    without_background = fitlight.Monitor(monitor_case.explainer)
    without_background.restore(monitor_case.state_path)
    without_background.save("state.pt")
    monitor = fitlight.Monitor(monitor_case.explainer, monitor_case.background)
    monitor.restore("state.pt")
    with pytest.raises(FitlightError, match="kept no inputs"):
        monitor.why("a")


def test_monitor_why_rejects_an_unknown_patient(monitor_case):
    with pytest.raises(FitlightError, match="no patient"):
        monitor_case.monitor.why("c")


def test_fit_rejects_a_subset_of_context_columns():
    """Only `Why` attributes to static features."""
    x = torch.randn(20, 5, 4)
    explainer = make_explainer("fit", make_recurrent_model(), x, context=[2, 3])
    with pytest.raises(FitlightError, match="subset 'who' holds only statics or context"):
        explainer.attribute(x, measured="all", subsets={"who": [2, 3]})
