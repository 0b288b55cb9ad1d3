"""Validation of new data against the training data of existing models."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fitlight import Background, FitlightError, Occlusion
from fitlight.core.schema import Schema
from fitlight.data import Cohort
from fitlight.data.module import InMemoryDataModule
from fitlight.data.scaling import Preparation, Scaling
from fitlight.data.training_data import TrainingData, TrainingDistribution
from fitlight.data.validation.compatibility import (
    check_distribution_shift,
    compare_with_training_data,
    format_comparison,
)
from tests.support.stays import make_cohort, make_stays, read_stays

UNIT_CHANGES = [
    (1, "temp", lambda rows: rows.temp * 1.8 + 32),
    (40, "temp", lambda rows: rows.temp.where(rows.stay % 4 > 0, rows.temp * 1.8 + 32)),
    (20, "weight", lambda rows: rows.weight * 2.2),
    (20, "hr", lambda rows: rows.hr / 60),
]


def make_long_stays(count=200, first_id=0):
    return make_stays(count, first_id).melt(["stay", "hour", "died"])


def rename_heart_rate(rows):
    return rows.replace({"variable": {"hr": "Heart Rate"}})


@pytest.fixture(scope="module")
def wide_training_data():
    return read_stays(make_stays()).describe_training_data()


@pytest.fixture(scope="module")
def long_training_data():
    return read_stays(make_long_stays().assign(unit="a")).describe_training_data()


def test_different_step_length_is_rejected():
    data = InMemoryDataModule(make_cohort([[1, 2, 3]], [1]))
    scaling = Preparation(data.cohort.schema.names, 0, 1, "forward").to_scaling()
    with pytest.raises(FitlightError, match="steps of 2 step"):
        data.prepare_for(TrainingData(replace(data.cohort.schema, step=2), scaling, "other"))


@pytest.mark.parametrize("series_count", [1, 20, 40])
def test_small_shift_is_accepted(series_count, wide_training_data):
    rows = make_stays(series_count, 500, seed=1)
    read_stays(rows.assign(hr=rows.hr + 10)).prepare_for(wide_training_data)


@pytest.mark.parametrize(("series_count", "name", "convert_units"), UNIT_CHANGES)
def test_unit_change_is_rejected(series_count, name, convert_units, wide_training_data):
    rows = make_stays(series_count, 500, seed=1).assign(**{name: convert_units})
    with pytest.raises(FitlightError, match=rf"'{name}' seems to be in other units.*checked=\['{name}'\]"):
        read_stays(rows).prepare_for(wide_training_data)


@pytest.mark.parametrize(("series_count", "name", "convert_units"), UNIT_CHANGES)
def test_checked_unit_change_is_accepted(series_count, name, convert_units, wide_training_data):
    rows = make_stays(series_count, 500, seed=1).assign(**{name: convert_units})
    assert read_stays(rows, checked=[name]).prepare_for(wide_training_data).split == "all"


@pytest.mark.parametrize(
    ("modify_rows", "message"),
    [
        (rename_heart_rate, "lacks the models' 'hr', and has 'Heart Rate'"),
        (lambda rows: rows[rows.variable != "hr"], "no series has 'hr', as 100% of the training series did"),
        (lambda rows: rows.assign(unit="b"), "'hr' is in b, but the models read a"),
    ],
    ids=["renamed", "absent", "declared unit"],
)
def test_mismatched_variable_is_rejected(modify_rows, message, long_training_data):
    with pytest.raises(FitlightError, match=message):
        read_stays(modify_rows(make_long_stays(5, 500))).prepare_for(long_training_data)


def test_rename_option_restores_renamed_variable(long_training_data):
    rows = make_long_stays(5, 500)
    actual = read_stays(rename_heart_rate(rows), rename={"heart rate": "hr"}).prepare_for(long_training_data)
    expected = read_stays(rows).prepare_for(long_training_data)
    np.testing.assert_equal(actual.cohort.values, expected.cohort.values)


def test_result_of_new_data_stores_its_shift():
    training_data, new_data = read_stays(make_stays(40)), read_stays(make_stays(4, 500).assign(temp=37.25))
    new_data.tensors()
    explainer = Occlusion(lambda x: x[..., :1], Background(training_data), task="binary", output="logits")
    shift = json.loads(explainer.explain(new_data, why=False).attrs["shift"])
    assert (shift["temp"]["median"], shift["temp"]["training_median"]) == pytest.approx((37.25, 36.9), abs=0.11)


def create_cohort(values):
    """Return a cohort with one feature `x`, and one step for each of `values`."""
    values = np.asarray(values, np.float32)
    return Cohort(Schema.from_columns(1, ["x"]), np.arange(len(values)), np.ones(len(values), int), values[:, None])


def describe_values(values, has_profiles=True):
    cohort = create_cohort(values)
    distribution = TrainingDistribution.from_cohort(cohort, np.arange(len(values)))
    distribution = distribution if has_profiles else replace(distribution, profiles=None)
    return TrainingData(cohort.schema, Scaling.create_identity(1), "", usual=distribution)


NORMAL = np.random.default_rng(0).normal(size=1000)
UREA = 20 * np.exp(0.65 * NORMAL)
BILIRUBIN = np.exp(1.35 * NORMAL)
CALCIUM = np.where(np.arange(1000) % 10, 8.5 + 0.6 * NORMAL, 1.15 + 0.05 * NORMAL)  # A tenth is ionised calcium.
SEX = np.arange(1000) % 2
VALID_SHIFTS = {
    "sickest fifth": (UREA, UREA[NORMAL > 0.85]),
    "later year": (2018 + SEX, [2030] * 50),
    "only ventilated patients": (np.arange(1000) % 20 == 0, [1] * 50),
    "one patient with glucose 600": (110 + 10 * NORMAL, [600]),
    "rare higher count": (np.arange(1000) % 3, [0, 1, 2] * 30 + [3]),
    "longer stays": (np.arange(1000) % 6, np.arange(100) % 8),
    "subgroup without a rare variable": (np.where(NORMAL > 0.5, UREA, np.nan), [np.nan] * 100),
}


@pytest.mark.parametrize(("values", "factor"), [(UREA, 0.357), (BILIRUBIN, 17.1), (CALCIUM, 0.25)])
def test_unit_change_within_training_range_is_rejected_with_its_factor(values, factor):
    with pytest.raises(FitlightError, match="times the training median") as error:
        check_distribution_shift(create_cohort(values * factor), describe_values(values), ())
    assert float(str(error.value).partition(" times")[0].split()[-1]) == pytest.approx(factor, rel=0.02)


@pytest.mark.parametrize(("values", "code"), [(SEX + 1, 2), (2 * SEX - 1, -1), ([0, 1, 9] * 10, 9), ([2], 2)])
def test_unseen_code_is_rejected(values, code):
    with pytest.raises(FitlightError, match=f"'x' has the code {code}, but the training data had only 0, 1"):
        check_distribution_shift(create_cohort(values), describe_values(SEX), ())


@pytest.mark.parametrize(("training_values", "values"), VALID_SHIFTS.values(), ids=VALID_SHIFTS)
def test_valid_shift_is_accepted(training_values, values):
    check_distribution_shift(create_cohort(values), describe_values(training_values), ())


def test_distribution_without_profiles_rejects_values_outside_its_range():
    with pytest.raises(FitlightError, match="nearly all of the training data lay between"):
        check_distribution_shift(create_cohort(UREA * 10), describe_values(UREA, has_profiles=False), ())


def test_profile_does_not_depend_on_the_most_extreme_patients():
    (expected,), (actual,) = (
        describe_values([*range(30), *extremes]).usual.profiles for extremes in ([30, 31, 32], [300, 310, 320])
    )
    assert actual["quantiles"] == expected["quantiles"] != []


def test_profile_of_few_series_stores_only_their_count():
    assert describe_values([0, 1] * 4).usual.profiles == [
        {"series_count": 8, "levels": [], "quantiles": [], "mean": None, "codes": []}
    ]


def test_comparison_has_the_statistics_of_both_cohorts():
    comparison = compare_with_training_data(create_cohort([10, 30, 200, np.nan]), describe_values(np.arange(101)))
    expected = {"share": 0.75, "median": 30, "mean": 80, "outside": 0.333}
    assert comparison == {"x": expected | {"training_share": 1, "training_median": 50, "training_mean": 50}}


def test_comparison_without_profiles_prints_dashes_for_unknown_statistics():
    comparison = compare_with_training_data(create_cohort([10]), describe_values(np.arange(101), has_profiles=False))
    assert " ".join(format_comparison(comparison).splitlines()[-1].split()) == "x - → 10 - → 10 100% → 100% 0%"
