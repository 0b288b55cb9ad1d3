"""Feature selection and type inference."""

import numpy as np
import pandas as pd
import pytest

from fitlight import FitlightError, read_table
from tests.support.tables import REFERENCE_CSV, make_table


@pytest.fixture(scope="module")
def mixed_type_table(tmp_path_factory):
    text = "stay,hour,lab,vent,mode,sex\na,0,,,1,F\na,1.1,,1,3,F\na,1.5,7,0,2,F\nb,0,,0,1,M\n"
    path = tmp_path_factory.mktemp("table") / "data.csv"
    return make_table(text, str(path), categorical=["mode"], val_share=0, test_share=0, cache=None)


def test_categorical_columns_are_one_hot_encoded(mixed_type_table):
    assert mixed_type_table.cohort.schema.names == ["lab", "vent", "mode=1", "mode=2", "mode=3", "sex=M"]


def test_lab_measured_once_is_not_static(mixed_type_table):
    assert mixed_type_table.cohort.schema.context == [5]


def test_discrete_features_take_the_last_reading_of_a_step(mixed_type_table):
    expected = [[np.nan, np.nan, 1, 0, 0, 0], [7, 0, 0, 1, 0, 0]]
    np.testing.assert_equal(mixed_type_table.cohort.values[:2], expected)


def test_binary_feature_is_imputed_with_a_valid_value(mixed_type_table):
    assert len(next(mixed_type_table.batches("all")).values[0, :, 1].unique()) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "died", "features": ["hr", "Died"]}, "is the label"),
        ({"static": ["hr"]}, "'hr' is static, but varies within series 007"),
        ({"ranges": {"pulse": (0, 1)}}, "names 'pulse'"),
    ],
)
def test_invalid_feature_option_is_rejected(options, message):
    with pytest.raises(FitlightError, match=message):
        make_table(REFERENCE_CSV, **options).read()


def test_duplicate_column_is_rejected():
    with pytest.raises(FitlightError, match="twice"):
        make_table(REFERENCE_CSV.replace("age", "hr")).read()


def test_table_above_the_feature_limit_is_rejected():
    frame = pd.DataFrame(np.ones((4, 5001))).add_prefix("x").assign(stay=1, hour=range(4))
    with pytest.raises(FitlightError, match="5,001 features, and the limit is 5,000"):
        read_table(frame, id="stay", time="hour")


OXYGEN_CATEGORIES = ["none", "2 L", "mask", "ventilator"]


def read_oxygen_codes(oxygen):
    frame = pd.DataFrame({"stay": 1, "hour": range(len(oxygen)), "oxygen": oxygen})
    preparation = {"features": ["oxygen"], "mean": 0, "scale": 1, "fill": "forward"}
    return read_table(frame, id="stay", time="hour", categorical=["oxygen"], preparation=preparation)


def test_pandas_categorical_is_read_as_its_codes():
    data = read_oxygen_codes(pd.Categorical(["ventilator", "none", None, "2 L"], OXYGEN_CATEGORIES))
    np.testing.assert_equal(data.cohort.values[:, 0], [3, 0, np.nan, 1])


def test_new_data_gets_the_codes_of_the_training_data():
    schema = read_oxygen_codes(pd.Categorical(["mask", "none"], OXYGEN_CATEGORIES)).cohort.schema
    new_data = read_oxygen_codes(pd.Categorical(["mask", "ventilator"])).copy_with(training_schema=schema)
    assert new_data.read().values[:, 0].tolist() == [2, 3]


def test_text_without_codes_is_rejected_where_a_model_reads_codes():
    with pytest.raises(FitlightError, match="pass the integer codes"):
        read_oxygen_codes(["mask", "ventilator"])


def test_names_may_be_integers():
    frame = pd.DataFrame({"stay": 1, "hour": [0, 1, 0], "variable": [220045, 220045, 618], "value": [80, 900, 12]})
    options = {"features": np.array([220045, 618]), "ranges": {220045: (20, 300)}}
    cohort = read_table(frame, id="stay", time="hour", **options).cohort
    assert cohort.schema.names == ["220045", "618"]
    np.testing.assert_equal(cohort.values, [[80, 12], [np.nan, np.nan]])
