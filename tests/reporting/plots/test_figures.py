"""The figures of a `Result`."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

import fitlight
from tests.support.frames import BINARY_LOGITS, get_figure_text, get_fit_result, get_unscaled_data, predict_from_lactate

EXPECTED_TITLES = {
    "series": "by fit and Why",
    "cohort": "120 series, by fit",
    "waterfall": "by Why",
    "ranking": "series, by Why",
    "ranking_without_why": "by occlusion",
    "signal": "by fit",
    "comparison": "by fit and occlusion",
}


@pytest.fixture(scope="module")
def figures():
    data = get_unscaled_data()
    result = get_fit_result()
    occlusion = fitlight.Occlusion(predict_from_lactate, fitlight.Background(data), **BINARY_LOGITS)
    occlusion_result = occlusion.explain(data, why=False)
    return {
        "series": result.plot("100", time=(0, 4), features=["lactate"]),
        "cohort": result.plot(),
        "waterfall": result.plot_waterfall("100", 1),
        "ranking": result.plot_ranking("label"),
        "ranking_without_why": occlusion_result.plot_ranking(),
        "signal": result.plot_signal("100"),
        "comparison": result.plot_beside(occlusion_result, "100"),
    }


@pytest.mark.parametrize("name", EXPECTED_TITLES)
def test_plot_returns_figure_titled_with_method(figures, name):
    assert isinstance(figures[name], Figure)
    assert EXPECTED_TITLES[name] in get_figure_text(figures[name])


def test_figures_are_at_most_900_pixels_wide(figures):
    assert max(figure.get_figwidth() * figure.dpi for figure in figures.values()) <= 900


def test_heatmap_is_limited_to_requested_times_and_features(figures):
    (heatmap,) = (axes for axes in figures["series"].axes if axes.get_label() == "importance")
    assert heatmap.get_xlim() == (-0.5, 4.5)
    assert heatmap.images[0].get_array().shape == (1, 5)


def test_effect_plot_has_why_panel_and_peaks_at_high_lactate():
    series_axes, measurement_axes = get_fit_result().plot_effect("lactate").axes
    values, effects = measurement_axes.collections[0].get_offsets().T
    assert "Why" in series_axes.get_title("left")
    assert 5.9 < values[effects.argmax()] < 6.1


def test_pdf_embeds_truetype_fonts(figures):
    figures["waterfall"].savefig("waterfall.pdf")
    pdf = Path("waterfall.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
