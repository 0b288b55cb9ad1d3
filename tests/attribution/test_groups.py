"""Clustering of correlated features."""

import pytest
import torch

import fitlight


@pytest.fixture
def background():
    first, second, third = torch.randn(50, 10, 3).unbind(-1)
    x = torch.stack([first, second.exp(), -first, third, second, first], -1)
    measured = torch.rand(x.shape) < 0.8
    return fitlight.Background(x.where(measured, 99), measured=measured, feature_names=list("abcdef"), context=["f"])


def test_groups_hold_rank_correlated_features(background):
    assert sorted(fitlight.find_groups(background, 3).values()) == [["a", "c"], ["b", "e"], ["d"]]


def test_single_group_holds_all_features_except_context(background):
    assert fitlight.find_groups(background, 1) == {"S1": list("abcde")}


def test_group_count_above_feature_count_is_rejected(background):
    with pytest.raises(fitlight.FitlightError, match=r"group count must be in \[1, 5\].* got 6"):
        fitlight.find_groups(background, 6)
