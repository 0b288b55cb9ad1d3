"""The options of `Table` and `read_table`, and reading of new data for trained models."""

from contextlib import chdir

import numpy as np
import pytest

from fitlight import FitlightError, read_table
from fitlight.core.errors import use_command_line_options
from tests.support.tables import REFERENCE_CSV, make_reference_frame, make_table


def test_unknown_option_is_rejected():
    with pytest.raises(FitlightError, match="no option 'lable'"):
        read_table(make_reference_frame(), lable="died")


def test_table_without_id_or_duration_is_rejected():
    with pytest.raises(FitlightError, match=r"requires `id` .* For one long recording, set `duration`"):
        read_table(make_reference_frame(), time="hour")


def test_error_names_the_command_line_option_under_the_command():
    with use_command_line_options(), pytest.raises(FitlightError, match=r"set --data.missing '\[-999\]'"):
        make_table("stay,hour,x\n1,0,80\n1,1,-999\n").read()


@pytest.fixture(scope="module")
def training_data(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("table")):
        return make_table(REFERENCE_CSV, label="died", missing=[-999], step=2).describe_training_data()


def test_new_data_is_read_like_the_training_data(training_data):
    text = "WARD,died,Age,stay,hr,hour,Température,extra\nicu,?,70,n,-999,0,36,free text\nICU,?,70,n,75,2,36,\n"
    cohort = make_table(text).prepare_for(training_data).cohort
    assert cohort.schema.features == training_data.schema.features
    assert cohort.labels is None
    np.testing.assert_equal(cohort.values, [[np.nan, 36, 70, 0, 1, 0], [75, 36, 70, 0, 1, 0]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (REFERENCE_CSV.replace("CCU", "ER"), {}, "'ER', but the models know only"),
        (REFERENCE_CSV.replace("hr", "p"), {}, "no column 'hr'"),
        (REFERENCE_CSV, {"ranges": {"hrr": (0, 300)}}, "an option names 'hrr'"),
    ],
    ids=["unknown level", "missing feature", "unknown column in option"],
)
def test_incompatible_new_data_is_rejected(training_data, text, options, message):
    with pytest.raises(FitlightError, match=message):
        make_table(text, **options).prepare_for(training_data)
