"""Explaining a data set: scaling, series and time arguments, and progress."""

import logging

import pytest
import torch

import fitlight
from fitlight.core import progress
from tests.support.frames import (
    BINARY_LOGITS,
    COLUMN_ROLES,
    get_fit_explainer,
    get_unscaled_data,
    make_stays_frame,
    predict_from_lactate,
)
from tests.support.helpers import assert_close


@pytest.fixture(scope="module")
def scaled_data():
    return fitlight.read_table(make_stays_frame(), **COLUMN_ROLES)


@pytest.fixture(scope="module")
def scaled_explainer(scaled_data):
    torch.manual_seed(0)
    generator = fitlight.fit_generator(scaled_data, kind="carry_forward")
    return fitlight.FIT(lambda x: x[:, -1, 1], generator, **BINARY_LOGITS)


@pytest.fixture(scope="module")
def tensor_result(scaled_data, scaled_explainer):
    tensors = scaled_data.tensors()
    return scaled_explainer.explain(tensors.values[:6], measured=tensors.measured[:6], lengths=tensors.lengths[:6])


@pytest.fixture(scope="module")
def unexported_data():
    """Return scaled data on which `tensors()` was never called. That call disables the scaling checks."""
    return fitlight.read_table(make_stays_frame(), **COLUMN_ROLES)


@pytest.fixture(scope="module")
def mean_generator(unexported_data):
    torch.manual_seed(0)
    return fitlight.fit_generator(unexported_data, kind="mean")


def test_new_data_uses_training_scaling_and_feature_order(scaled_explainer, tensor_result):
    frame = make_stays_frame(6)[["stay", "hour", "age", "lactate", "hr"]]
    new_data = fitlight.read_table(frame, id="stay", time="hour")
    assert_close(scaled_explainer.explain(new_data).scores, tensor_result.scores)


def test_story_marks_scaled_values(tensor_result):
    assert "(scaled)" in tensor_result.story(0)


def test_model_of_raw_values_rejects_scaled_data(unexported_data, mean_generator):
    with pytest.raises(fitlight.FitlightError, match="better from raw values"):
        fitlight.FIT(predict_from_lactate, mean_generator, **BINARY_LOGITS).explain(unexported_data)


def test_custom_model_on_scaled_data_logs_input_hint(unexported_data, mean_generator, caplog):
    logging.getLogger("fitlight").addHandler(caplog.handler)
    fitlight.FIT(lambda x: x[:, -1, 1], mean_generator, **BINARY_LOGITS).explain(unexported_data, why=False)
    assert "data.tensors()" in caplog.text


def test_why_accepts_series_ids_and_source_times():
    data = get_unscaled_data()
    why = fitlight.Why(predict_from_lactate, fitlight.Background(data), **BINARY_LOGITS)
    parts = why.explain(data, series=["102", "100"], start=-1, end=3)
    assert parts.story("100").startswith("hours -1 to 3: risk 0.12 → 0.88. lactate 2")


def test_progress_bar_is_hidden_before_delay(capsys):
    explainer = get_fit_explainer()
    capsys.readouterr()
    explainer.explain(get_unscaled_data(), split="test")
    assert not capsys.readouterr().err


def test_progress_bar_is_shown_after_delay(monkeypatch, capsys):
    explainer = get_fit_explainer()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    explainer.explain(get_unscaled_data(), split="test")
    assert "/24 " in capsys.readouterr().err
