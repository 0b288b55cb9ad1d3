"""The ranking that the cohort's text, figures and page share."""

import json

import numpy as np

from fitlight.core.schema import Feature, Schema
from fitlight.results.data import ResultData
from fitlight.results.statistics.ranking import rank_features, rank_items


def test_items_are_ranked_by_highest_group_mean():
    assert rank_items([np.array([3, 0, 2]), np.array([3, 4, 2])], 2) == [1, 0]


def test_tied_items_keep_original_order():
    assert rank_items([np.arange(40) % 2]) == [*range(1, 40, 2), *range(0, 40, 2)]


def test_context_features_are_omitted_before_truncation():
    schema = Schema((Feature("age", context=True), Feature("hr"), Feature("lactate"), Feature("ph")))
    result = ResultData({}, {"schema": json.dumps(schema.to_dict())})
    assert rank_features(result, np.array([9, 1, 3, 2]), 2) == [2, 3]
