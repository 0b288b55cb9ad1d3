"""Telling identifiers from features by their values."""

import numpy as np
import pytest

from fitlight.core.schema import Schema
from fitlight.data import Cohort
from fitlight.data.sources.table.identifiers import describe_repeated_statics, is_numeric_identifier, is_text_identifier

STAYS = np.arange(2000.0)


@pytest.mark.parametrize(
    "numbers",
    [STAYS[:130], STAYS // 3, 1000 + 3 * STAYS, 40_000_000 + 977 * STAYS[:20], 1e20 + 1e6 * STAYS[:20]],
    ids=["serial", "three stays each", "with gaps", "long", "beyond int64"],
)
def test_assigned_numbers_are_identifiers(numbers):
    assert is_numeric_identifier(numbers)


@pytest.mark.parametrize("series_count", [50, 400, 2000])
@pytest.mark.parametrize(("low", "high", "resolution"), [(161, 294, 1), (40, 180, 1), (1, 366, 1), (150, 451, 1000)])
def test_uniform_measurements_are_not_identifiers(low, high, resolution, series_count):
    numbers = np.random.default_rng(0).integers(low, high, series_count) * float(resolution)
    assert not is_numeric_identifier(numbers)


@pytest.mark.parametrize("stay_count", [1, 2, 3])
def test_names_with_few_stays_each_are_identifiers(stay_count):
    assert is_text_identifier(STAYS[:90] // stay_count)


@pytest.mark.parametrize(("level_count", "series_count"), [(12, 40), (45, 2000)])
def test_categories_are_not_identifiers(level_count, series_count):
    assert not is_text_identifier(STAYS[:series_count] % level_count)


@pytest.mark.parametrize(("stay_count", "expected"), [(1, False), (2, True)])
def test_equal_statics_suggest_a_group_only_for_readmissions(stay_count, expected):
    statics = np.random.default_rng(0).normal([65, 80, 170], [15, 20, 10], (200, 3)).round().repeat(stay_count, 0)
    schema = Schema.from_columns(3, context=[0, 1, 2])
    cohort = Cohort(schema, np.arange(len(statics)), np.ones(len(statics), int), statics)
    assert bool(describe_repeated_statics(cohort)) == expected
