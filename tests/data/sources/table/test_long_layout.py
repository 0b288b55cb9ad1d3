"""Tables with one row per reading."""

from pathlib import Path

import numpy as np
import pytest

from fitlight import FitlightError
from tests.support.tables import REFERENCE_BODY, REFERENCE_FEATURES, assert_reference_cohort, make_table

LONG_CSV = "stay,hour,variable,value,unit\n" + "\n".join(
    f"{fields[0]},{fields[1]},{name},{fields[column]},unit"
    for fields in (line.split(",") for line in REFERENCE_BODY.splitlines())
    for column, name in ((5, "ward"), (2, "hr"), (3, "température"))
)
LABELS_CSV = "Died;Stay;age;days\n0;7;45;3\n1;007;61;9\n1;999;20;1\n"
UNITS_TEMPLATE = "stay,hour,variable,value,Unit\n1,0,temp,37,C\n1,1,temp,38,{}\n1,0,hr,80,bpm\n1,1,hr,82,\n"


def test_long_table_is_joined_with_the_labels_file():
    Path("labels.csv").write_text(LABELS_CSV)
    data = make_table(LONG_CSV, label="died", labels="labels.csv", features=["hr", "température", "age", "ward"])
    assert_reference_cohort(data.cohort)


def test_variable_and_value_columns_may_have_any_name():
    Path("labels.csv").write_text(LABELS_CSV)
    text = LONG_CSV.replace("variable,value", "k,v")
    data = make_table(text, variable="k", value="v", labels="labels.csv", static=["age"])
    assert data.cohort.schema.names == ["hr", "température", *REFERENCE_FEATURES[3:], "age"]


def test_additional_column_is_a_feature_only_if_static():
    text = "stay,hour,variable,value,unit,age,nurse,died\n1,0,temp,37,C,61,A,1\n1,1,temp,38,C,61,B,1\n"
    cohort = make_table(text, label="died").cohort
    features = [(feature.name, feature.unit, feature.context) for feature in cohort.schema.features]
    assert features == [("temp", "C", False), ("age", "", True)]
    assert "Not used: nurse." in cohort.notes


def test_variable_names_that_differ_in_case_are_rejected():
    with pytest.raises(FitlightError, match="both 'HR' and 'hr'"):
        make_table("stay,hour,variable,value\na,0,HR,3\na,1,hr,4\n").read()


def test_variable_with_two_units_is_rejected():
    with pytest.raises(FitlightError, match="'temp' has the units C and Celsius"):
        make_table(UNITS_TEMPLATE.format("Celsius")).read()


def test_excluded_unit_column_is_not_checked():
    assert make_table(UNITS_TEMPLATE.format("Celsius"), exclude=["unit"]).cohort.values[:, 0].tolist() == [80, 82]


def test_units_are_case_insensitive():
    cohort = make_table(UNITS_TEMPLATE.format("c")).cohort
    assert cohort.schema.names == ["hr", "temp"]
    assert not np.isnan(cohort.values).any()
