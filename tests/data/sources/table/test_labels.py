"""A table's labels, and inference of their task."""

from pathlib import Path

import numpy as np
import pytest

from fitlight import FitlightError
from tests.support.tables import REFERENCE_CSV, make_table

LABELLED_CSV = "stay,hour,x,a,b,stage\ns,0,5,0,1,mild\ns,1,6,1,,severe\ns,3,7,1,0,mild\n"
INTEGER_LABEL_CSV = "stay,hour,x,y\n" + "".join(f"{i},0,{i}.5,{i}\n" for i in range(60))


def test_several_binary_columns_are_a_multilabel_task():
    cohort = make_table(LABELLED_CSV, label=["a", "b"], exclude=["stage"]).cohort
    assert (cohort.schema.task, cohort.schema.label_per) == ("multilabel", "step")
    assert cohort.schema.names == ["x"]
    np.testing.assert_equal(cohort.labels, [[0, 1], [1, np.nan], [np.nan, np.nan], [1, 0]])


def test_multiclass_label_is_one_hot_encoded():
    cohort = make_table(LABELLED_CSV, label="stage", task="multiclass").cohort
    assert cohort.schema.outputs == ("stage=mild", "stage=severe")
    assert cohort.labels[1].tolist() == [0, 1]


def test_labels_file_with_times_is_binned_per_step():
    Path("labels.csv").write_text("stay,hour,y\ns,3.5,1\ns,0,0\ns,9,1\n")
    cohort = make_table(LABELLED_CSV, label="y", labels="labels.csv").cohort
    np.testing.assert_equal(cohort.labels[:, 0], [0, np.nan, np.nan, 1])


@pytest.mark.parametrize(
    ("classes", "label", "expected_output"),
    [
        ("YNN", "y", "y"),
        ("YYN", "y", "y"),
        ("tff", "y", "y"),
        ("211", "y", "y=2"),
        ("abb", "y", "y=a"),
        ("aab", "y=A", "y=a"),
    ],
)
def test_two_classes_are_a_binary_task(classes, label, expected_output):
    text = "stay,hour,x,y\n" + "".join(f"{i},0,{i}.5,{name}\n" for i, name in enumerate(classes))
    cohort = make_table(text, label=label).cohort
    assert (cohort.schema.task, cohort.schema.outputs) == ("binary", (expected_output,))
    assert cohort.labels[:, 0].tolist() == [name == classes[0] for name in classes]


def test_many_distinct_integers_require_an_explicit_task():
    with pytest.raises(FitlightError, match=r"task\W+regression.*task\W+multiclass"):
        make_table(INTEGER_LABEL_CSV, label="y").read()


def test_integers_may_be_regression_targets():
    assert make_table(INTEGER_LABEL_CSV, label="y", task="regression").cohort.labels[-1].tolist() == [59]


def test_integers_may_be_classes():
    assert len(make_table(INTEGER_LABEL_CSV, label="y", task="multiclass").cohort.schema.outputs) == 60


def test_absent_label_column_is_rejected():
    with pytest.raises(FitlightError, match="no column 'dead'"):
        make_table(REFERENCE_CSV, label="dead").read()


def test_negative_binary_label_is_rejected():
    with pytest.raises(FitlightError, match="'died' holds -1"):
        make_table(REFERENCE_CSV.replace(",1\n", ",-1\n"), label="died").read()
