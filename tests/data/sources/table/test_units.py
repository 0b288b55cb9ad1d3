"""Detection of unit columns."""

import pandas as pd
import pytest

from fitlight import FitlightError, read_table

LONG_ROWS = {"stay": 1, "hour": [0, 0, 1, 1], "variable": ["temp", "hr"] * 2, "value": [37, 80, 38, 82]}


def read_long_table(columns, **options):
    return read_table(pd.DataFrame(LONG_ROWS | columns), id="stay", time="hour", **options).cohort


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("unit_concept_id", [586323, 8541, 9289, 8541]),
        ("result_unit", ["C", None, "F", None]),
        ("Unit of measure", ["Grad", "Schläge", "Kelvin", "Schläge"]),
        ("Einheit", ["°C", "1/min", "°F", "1/min"]),
    ],
)
def test_two_units_are_rejected_in_any_unit_column(name, units):
    with pytest.raises(FitlightError, match=f"'temp' has the units {units[0]} and {units[2]}.*'{name}' in `exclude`"):
        read_long_table({name: units})


def test_omop_unit_is_the_source_value():
    cohort = read_long_table({"unit_concept_id": [586323, 8541, 0, 8541], "unit_source_value": ["C", "bpm"] * 2})
    assert [feature.unit for feature in cohort.schema.features] == ["bpm", "C"]


def test_care_unit_and_sex_are_not_units():
    cohort = read_long_table({"care_unit": ["MICU", "MICU", "CCU", "CCU"], "sex": "F"})
    assert cohort.schema.names == ["hr", "temp", "sex=F"]


def test_unit_column_of_another_value_column_is_ignored():
    cohort = read_long_table({"valueuom": ["C", "bpm"] * 2, "rateuom": ["mL/h", "mL/h", "mg/min", "mL/h"]})
    assert [feature.unit for feature in cohort.schema.features] == ["bpm", "C"]


def test_two_units_are_rejected_in_a_wide_table():
    frame = pd.DataFrame({"stay": 1, "hour": [0, 1], "temp": [37, 98.6], "Temp Unit": ["C", "F"]})
    with pytest.raises(FitlightError, match="'temp' has the units C and F"):
        read_table(frame, id="stay", time="hour")
