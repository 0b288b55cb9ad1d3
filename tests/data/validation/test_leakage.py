"""Label leakage through identifiers, columns, observation masks and series lengths."""

import numpy as np
import pandas as pd
import pytest

from fitlight import BlackBox, FitlightError
from fitlight.core.schema import Feature, Schema
from fitlight.data import Cohort
from fitlight.data.validation.leakage import check_label_leakage
from tests.support.stays import make_stays, read_stays

IDENTIFIER_COLUMNS = {
    "patient_id": lambda rows: rows.stay // 3,
    "PatientID": lambda rows: rows.stay // 3,
    "patientunitstayid": lambda rows: rows.stay,
    "who": lambda rows: "Surname " + rows.stay.map(lambda stay: "".join(chr(97 + int(digit)) for digit in str(stay))),
    "chart": lambda rows: 40_000_000 + 977 * rows.stay,
    "pt": lambda rows: "Surname " + (rows.stay // 5).map(lambda patient: chr(0x4E00 + patient)),
    "pat": lambda rows: rows.stay,
    "X": lambda rows: rows.index + 1,
}
LEAKS = {
    "length": (lambda rows: rows[(rows.hour < 3) | (rows.died == 0)], "length leaks the label 'died'"),
    "to": (
        lambda rows: rows.assign(to=np.where(rows.died, "morgue", np.where(rows.stay % 2, "home", "ward"))),
        "the column 'to' leaks",
    ),
    "code": (lambda rows: rows.assign(code=np.where(rows.died, 2, 1 + 2 * (rows.stay % 2))), "column 'code' leaks"),
    "gone": (lambda rows: rows.assign(gone=rows.died * (rows.hour == 5)), "the column 'gone' leaks"),
    "left": (lambda rows: rows.assign(left=rows.hr.where(rows.died == 1)), "whether 'left' is recorded leaks"),
    "copy": (lambda rows: rows.assign(copy=rows.died + rows.temp / 100), "the column 'copy' leaks"),
}


@pytest.mark.parametrize("name", IDENTIFIER_COLUMNS)
def test_identifier_column_is_rejected_without_printing_its_values(name):
    with pytest.raises(FitlightError, match=rf"'{name}' is an identifier.*(--data\.|`)group") as error:
        read_stays(make_stays().assign(**{name: IDENTIFIER_COLUMNS[name]}))
    assert "Surname" not in str(error.value)


@pytest.mark.parametrize("name", IDENTIFIER_COLUMNS)
def test_excluded_identifier_column_is_accepted(name):
    rows = make_stays().assign(**{name: IDENTIFIER_COLUMNS[name]})
    assert read_stays(rows, exclude=[name]).cohort.schema.names == ["hr", "temp", "weight"]


def test_features_that_resemble_identifiers_are_accepted():
    rows = make_stays(600)
    rows = rows.assign(age=18 + rows.stay % 72, lipid=1.5, opioid=rows.stay % 2)
    rows = rows.assign(platelets=150_000 + 1000 * (rows.index % 97), hospital_id=rows.stay % 3)
    assert len(read_stays(rows, categorical=["hospital_id"]).cohort.schema.names) == 10


@pytest.mark.parametrize("name", LEAKS)
def test_leak_prevents_training(name):
    add_leak, message = LEAKS[name]
    with pytest.raises(FitlightError, match=rf"{message}.*checked=\['{name}'\]"):
        BlackBox.for_data(read_stays(add_leak(make_stays())))


@pytest.mark.parametrize("name", LEAKS)
def test_checked_leak_allows_training(name):
    add_leak, _ = LEAKS[name]
    assert BlackBox.for_data(read_stays(add_leak(make_stays()), checked=[name])).schema.outputs == ("died",)


@pytest.fixture
def step_labelled_rows():
    return make_stays().assign(died=lambda rows: rows.died * (rows.hour > 3))


def test_step_labels_without_leak_allow_training(step_labelled_rows):
    BlackBox.for_data(read_stays(step_labelled_rows))


def test_leak_of_step_labels_is_detected(step_labelled_rows):
    with pytest.raises(FitlightError, match="the column 'flag' leaks"):
        BlackBox.for_data(read_stays(step_labelled_rows.assign(flag=step_labelled_rows.died)))


def test_leak_of_regression_labels_is_detected_by_rank_correlation():
    with pytest.raises(FitlightError, match=r"'weight' leaks the label 'died' \(rank correlation 1.000"):
        BlackBox.for_data(read_stays(make_stays().assign(died=lambda rows: rows.weight**2)))


@pytest.fixture(scope="module")
def outcome_rows():
    """One row per stay, whose time is after the last reading and depends on the label."""
    outcomes = make_stays(40).groupby("stay", as_index=False)[["died", "weight"]].first()
    return outcomes.assign(hour=9 + 200 * outcomes.died)


@pytest.fixture(scope="module")
def tables(outcome_rows):
    wide = pd.concat([make_stays(40).drop(columns="died"), outcome_rows])
    return {"wide": wide, "long": wide.melt(["stay", "hour", "weight"]).dropna()}


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_label_row_does_not_extend_series(layout, tables, outcome_rows):
    cohort = read_stays(tables[layout]).cohort
    assert set(cohort.lengths) == {6}
    assert cohort.labels[::6, 0].tolist() == outcome_rows.died.tolist()


def test_label_row_does_not_extend_series_of_new_data_without_label_option(tables):
    rows = tables["long"]
    data = read_stays(rows[rows.variable != "died"], label=None)
    data.inputs = read_stays(rows[1:]).inputs
    del data.origins
    assert set(data.prepare_for(read_stays(rows).describe_training_data()).cohort.lengths) == {6}


def test_trailing_rows_without_measurements_do_not_shorten_series():
    rows = make_stays(40).assign(hr=lambda rows: rows.hr.where(rows.hour < 4), temp=np.nan)
    assert set(read_stays(rows).cohort.lengths) == {6}


def check_static_column(column, labels, task="binary"):
    """Run the leakage check on one-step series with a static feature `x`."""
    schema = Schema((Feature("x", context=True),), ("y",), task, "series")
    rows = np.arange(len(labels))
    values, labels = (np.asarray(array, np.float32)[:, None] for array in (column, labels))
    check_label_leakage(Cohort(schema, rows, np.ones(len(rows), int), values, labels), rows, ())


ROWS = np.arange(300)
STATIC_LEAKS = {
    "one of 12 levels": (np.where(ROWS[:160] % 4, ROWS[:160] % 11, 4.5), ROWS[:160] % 4 == 0),
    "32 stays": (ROWS[:32] < 5, ROWS[:32] < 5),
    "1% prevalence": (ROWS < 3, ROWS < 3),
    "recorded in 40% of stays": (np.where(ROWS % 5 < 2, ROWS < 60, np.nan), ROWS < 60),
}


@pytest.mark.parametrize(("column", "labels"), STATIC_LEAKS.values(), ids=STATIC_LEAKS)
def test_static_leak_is_detected(column, labels):
    with pytest.raises(FitlightError, match="the column 'x' leaks"):
        check_static_column(column, labels)


@pytest.mark.parametrize(
    ("column", "labels"),
    [(ROWS[:20], ROWS[:20] < 2), (ROWS[:45], ROWS[:45] % 3 == 0), (ROWS[:8] < 4, ROWS[:8] < 4)],
    ids=["two extreme positives", "one level per stay", "eight stays"],
)
def test_separation_by_chance_is_accepted(column, labels):
    check_static_column(column, labels)


def test_earlier_measurement_of_regression_target_is_accepted():
    rng = np.random.default_rng(0)
    weights = rng.normal(80, 20, 300)
    check_static_column(weights, weights + rng.normal(0, 2, 300), "regression")


def test_rounded_regression_target_is_detected():
    hours = np.random.default_rng(0).uniform(0, 200, 300)
    with pytest.raises(FitlightError, match="the column 'x' leaks"):
        check_static_column(hours // 24, hours, "regression")
