"""Ids, units, times and labels passed to `explain` with tensors."""

import warnings

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import fitlight
from tests.support.frames import BINARY_LOGITS

RAW_VALUES = torch.tensor([[[80.0, 2]] * 4, [[80, 2], [80, 2], [80, 6], [80, 6]]])
INPUTS = RAW_VALUES - 4
TIMES = pd.date_range("2024-03-05 13:00", periods=4, freq="30min")


@pytest.fixture(scope="module")
def explainer():
    torch.manual_seed(0)
    background = fitlight.Background(INPUTS, measured="all", feature_names=["心拍数", "乳酸"])
    return fitlight.DeltaSHAP(lambda x: x[:, -1, 1], background, **BINARY_LOGITS)


@pytest.fixture(scope="module")
def result(explainer):
    return explainer.explain(
        INPUTS,
        measured="all",
        why=True,
        ids=["Müller 7", "山田"],
        raw=RAW_VALUES,
        units={"乳酸": "mmol/L"},
        times=TIMES,
        labels=[0, 1],
    )


def test_story_uses_ids_times_raw_values_and_units(result):
    assert "2024-03-05 13:30 to 14:00: risk 0.12 → 0.88. 乳酸 2 → 6 mmol/L" in result.story("山田")


def test_to_frame_uses_timestamps(result):
    assert result.to_frame()["time"].unique().tolist() == list(TIMES)


def test_non_latin_names_render_without_missing_glyphs(result):
    with warnings.catch_warnings(action="error"):
        Figure.savefig(result.plot("山田"), "figure.png")  # The subclass would suppress the glyph warnings.


@pytest.mark.parametrize(
    ("name", "value"),
    [("ids", ["a", "a"]), ("times", [0, 1, 3, 4]), ("units", ["mg"]), ("labels", [0, 2]), ("split", "test")],
)
def test_invalid_metadata_error_names_argument(explainer, name, value):
    with pytest.raises(fitlight.FitlightError, match=name):
        explainer.explain(INPUTS, measured="all", **{name: value})
