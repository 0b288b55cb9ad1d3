"""Selection of a result's series, times and features."""

import pandas as pd
import pytest

import fitlight


@pytest.fixture(scope="module")
def selection(stays_result):
    return stays_result.select(["104", 101], time=(2, 5), features="lactate")


def test_series_are_in_requested_order(selection):
    assert selection.ids == ["104", "101"]


def test_time_range_is_inclusive_and_clipped_to_series_length(selection):
    assert selection["length"].tolist() == [4, 3]


def test_source_times_are_preserved(selection):
    assert selection.to_frame()["time"].tolist() == [2, 4, 2, 4]


def test_scores_are_preserved(stays_result, selection):
    assert selection["scores"][0, 0, 0] == stays_result["scores"][4, 4, 1] > 1


def test_selection_round_trips_through_scores_file(selection):
    selection.save("selection.h5")
    with fitlight.open_scores("selection.h5") as reopened:
        pd.testing.assert_frame_equal(reopened.to_frame(), selection.to_frame())


def test_selecting_whole_series_preserves_story(stays_result):
    assert stays_result.select("104").story("104") == stays_result.story("104")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"series": "9"}, "no series 9"), ({"time": (50, 60)}, "no series has"), ({"features": "x"}, "not one of")],
)
def test_invalid_selection_raises(stays_result, arguments, message):
    with pytest.raises(fitlight.FitlightError, match=message):
        stays_result.select(**arguments)
