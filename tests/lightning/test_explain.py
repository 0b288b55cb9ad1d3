"""The `Why` that `ExplainModule` runs with an explainer."""

import re

import numpy as np
import pytest

import fitlight
from fitlight.reporting.text.story import build_step_stories
from fitlight.results.series_view import SeriesView
from tests.support.commands import enter_project, parse_table_rows, run_command, write_scores_file
from tests.support.helpers import make_explainer, make_recurrent_model, make_sparse_series


def test_mask_effect_ranks_first_with_background_sampled_from_loader():
    x, measured = make_sparse_series(60, 12, 2, measured_fraction=0.15)
    model = fitlight.Window(lambda window: 5 * window[:, -1, 3] + 0.02 * window[:, -1, 0] - 4, 1)
    write_scores_file(make_explainer("fit", model, x, reads_mask=True), x, measured, batch_size=16)
    assert parse_table_rows(run_command("show", "scores.h5"))[1][:2] == ["x1", "measuring"]


def test_step_summary_verb_matches_prediction_sign():
    x, measured = make_sparse_series(40, 12)
    write_scores_file(make_explainer("fit", make_recurrent_model(), x), x, measured, batch_size=16, why=False)
    with fitlight.open_scores("scores.h5") as scores:
        summaries = [line for series_id in scores.ids for line in build_step_stories(SeriesView(scores, series_id), 11)]
    matches = [match for line in summaries if (match := re.search(r"risk (\S+) → (\S+); .* (raised|lowered)", line))]
    assert 100 < len(matches) < len(summaries)
    for before, after, verb in (match.groups() for match in matches):
        assert before == after or (float(after) >= float(before)) == (verb == "raised")


@pytest.fixture(scope="module", params=["multiclass", "multilabel", "regression"])
def multi_output_run(request, tmp_path_factory):
    """Return the scores file, the explainer, the inputs and the mask, for a model with three outputs."""
    with enter_project(tmp_path_factory.mktemp(request.param)) as directory:
        x, measured = make_sparse_series(6, 10)
        output = "values" if request.param == "regression" else "logits"
        explainer = make_explainer(
            "occlusion", make_recurrent_model(output_count=3), x, task=request.param, output=output
        )
        write_scores_file(explainer, x, measured, batch_size=4)
    return directory / "scores.h5", explainer, x, measured


def test_stored_attributions_of_each_output_match_why(multi_output_run):
    scores_path, explainer, x, measured = multi_output_run
    why = fitlight.Why.for_same_model(explainer, explainer.background)
    attributions = []
    with fitlight.open_scores(scores_path) as scores:
        for row, output_index in np.ndindex(3, 3):
            series = SeriesView(scores, str(row), output_index)
            attributions += [(row, stored) for stored in (*series.get_episodes(), series.get_level())]
    assert len(attributions) > 15
    for row, stored in attributions:
        parts = why.explain(x[row, None], measured=measured[row, None], start=stored.start, end=stored.end)
        expected = parts.get_attribution(0, stored.output)
        np.testing.assert_allclose(
            [*stored.value, stored.before, stored.held], [*expected.value, expected.before, expected.held], atol=1e-4
        )


def test_show_prints_only_selected_output(multi_output_run):
    stdout = run_command("show", multi_output_run[0], "--series", "0", "--of", "y1", "--figure", "series.png")
    assert "of y1" in stdout
    assert "of y0" not in stdout
    assert "of y2" not in stdout
