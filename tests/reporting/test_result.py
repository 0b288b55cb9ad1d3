"""Stories, tables and warnings of a `Result`."""

import numpy as np
import pytest

import fitlight
from fitlight.__main__ import main
from tests.support.frames import BINARY_LOGITS, get_figure_text, get_fit_result, get_unscaled_data, make_stays_frame


def test_ids_match_source(stays_result):
    assert stays_result.ids == [str(100 + stay) for stay in range(120)]


def test_accurate_model_has_no_warnings(stays_result):
    assert not stays_result.warnings


def test_story_uses_source_times_and_values(stays_result):
    assert "hours 1 to 2: risk 0.12 → 0.88. lactate 1.99 → 6" in stays_result.story(100)


def test_to_frame_matches_source_measurements(stays_result):
    frame = stays_result.to_frame()
    source = make_stays_frame().melt(["stay", "hour", "age", "died"], var_name="feature").dropna()
    joined = frame.merge(source, left_on=["series", "time", "feature"], right_on=["stay", "hour", "feature"])
    assert len(joined) == len(frame) == len(source)
    np.testing.assert_allclose(joined[["value_x", "age_x", "label"]], joined[["value_y", "age_y", "died"]], rtol=1e-6)


def test_to_xarray_is_indexed_by_source_times(stays_result):
    dataset = stays_result.to_xarray()
    assert float(dataset["values"].sel(series="100", time=2, feature="lactate")) == pytest.approx(6, abs=0.05)
    assert np.isnan(dataset["scores"].sel(series="101", time=5)).all()


def test_ranking_starts_with_model_input():
    assert get_fit_result().ranking()["feature"][0] == "lactate"


def test_repr_includes_series_count():
    assert "120 series" in repr(get_fit_result())


def test_html_repr_includes_stories():
    assert "lactate 2" in get_fit_result()._repr_html_()


def test_model_and_generator_warnings_appear_in_every_report(capsys):
    data = get_unscaled_data()
    generator = fitlight.fit_generator(data, kind="mean")
    generator.validation = {"loss": 2.0, "random_walk": 1.0}
    result = fitlight.FIT(lambda x: 4 - x[:, -1, 1], generator, **BINARY_LOGITS).explain(data)
    result.save("scores.h5")
    main(["show", "scores.h5", "--series", "100"])
    figures = (result.plot("100"), result.plot(), result.plot_waterfall("100"), result.plot_effect("hr"))
    texts = [capsys.readouterr().out, repr(result), result._repr_html_(), result.story("100")]
    for text in (*texts, *map(get_figure_text, figures)):
        assert "no better than a random walk" in text
        assert "cannot be told from chance" in text
