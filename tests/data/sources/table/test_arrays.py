"""Arrays in .npz and HDF5 files."""

import h5py
import numpy as np
import pytest

from fitlight import FitlightError
from fitlight.data import Table

X = np.array([[[1, 5], [np.nan, 5], [3, 5]], [[np.nan, 7], [4, 7], [9, 9]]])
INTEGER_LABEL_ARRAYS = {"x": np.ones((60, 2, 1)), "y": np.arange(60)}


def make_array_table(arrays, file_name="data.npz", **options):
    """Write `arrays` to `file_name`, and return an unread `Table` for it."""
    if file_name.endswith(".npz"):
        np.savez(file_name, **arrays)
    else:
        with h5py.File(file_name, "w") as file:
            file.update(arrays)
    return Table(file_name, **options)


@pytest.mark.parametrize("file_name", ["data.npz", "data.h5"])
def test_raw_arrays_are_imputed_and_scaled(file_name):
    arrays = {
        "x": X,
        "lengths": [3, 2],
        "y": [1, 0],
        "ids": ["007", "é"],
        "feature_names": ["hr", "age"],
        "split": ["train", "test"],
    }
    data = make_array_table(arrays, file_name, static=["age"])
    batch = next(data.batches("all"))
    assert batch.ids == ["007", "é"]
    assert data.cohort.schema.context == [1]
    assert data.cohort.schema.label_per == "series"
    assert batch.values[..., 0].tolist() == [[-1, -1, 1], [0, 2, 0]]
    assert batch.labels[0, :, 0].tolist() == [1, 1, 1]


def test_prepared_arrays_are_not_modified():
    imputed = np.nan_to_num(X, nan=-3)
    data = make_array_table({"x": imputed, "measured": (~np.isnan(X)).astype(int), "raw": 10 * imputed}, prepared=True)
    batch = next(data.batches("all"))
    np.testing.assert_equal(batch.values.numpy(), imputed)
    np.testing.assert_equal(batch.raw.numpy(), 10 * X)


@pytest.mark.parametrize(
    ("y", "task", "label_per", "output_count"),
    [
        ([0, 2], "multiclass", "series", 3),
        (np.eye(2, 3)[..., None], "binary", "step", 1),
        (np.ones((2, 3, 4)), "multilabel", "step", 4),
    ],
)
def test_task_is_inferred_from_labels(y, task, label_per, output_count):
    cohort = make_array_table({"x": X, "y": y}).cohort
    assert (cohort.schema.task, cohort.schema.label_per) == (task, label_per)
    assert cohort.labels.shape == (6, output_count)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"data": X}, {}, "no array 'x'"),
        ({"x": X[0]}, {}, r"\[series, time, feature\]"),
        ({"x": X}, {"prepared": True}, "no array 'measured'"),
        ({"x": X, "measured": X > 0}, {"prepared": True}, "input is nan"),
        ({"x": X, "y": [1, 0, 1]}, {}, "not a label per series"),
        ({"x": X, "y": np.eye(2, 3)}, {}, "3 columns, as many as there are steps: set label_per='step'"),
        (INTEGER_LABEL_ARRAYS, {}, r"task\W+regression.*task\W+multiclass"),
        ({"x": X, "ids": ["a", "a"]}, {}, "twice"),
        ({"x": X, "ids": np.array(["a", None])}, {}, "Python objects"),
        ({"x": X, "a": [0, 1], "b": [1, 0]}, {"label": ["a", "b"]}, "must name one array"),
        ({"x": X}, {"missing": [-1]}, "`missing` applies only to tables"),
        ({"x": np.ones((1, 4, 5001))}, {}, "5,001 features, and the limit is 5,000"),
    ],
)
def test_invalid_arrays_are_rejected(arrays, options, message):
    with pytest.raises(FitlightError, match=message):
        make_array_table(arrays, **options).read()


@pytest.fixture
def multi_block_arrays(monkeypatch):
    """Random arrays that are read in several blocks."""
    monkeypatch.setattr("fitlight.data.disk.MAX_BLOCK_ELEMENTS", 50)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(9, 5, 3))
    return {"x": x, "measured": rng.random(x.shape) < 0.7, "lengths": rng.integers(1, 6, 9), "raw": 10 * x}


@pytest.mark.parametrize("prepared", [False, True])
def test_hdf5_is_read_in_blocks_into_a_memory_map(multi_block_arrays, prepared):
    cohort = make_array_table(multi_block_arrays, "data.h5", prepared=prepared, features=["x2", "x0"]).cohort
    assert isinstance(cohort.values, np.memmap)
    assert (cohort.inputs is not None) == prepared
    is_valid = np.arange(5) < multi_block_arrays["lengths"][:, None]
    expected = np.where(multi_block_arrays["measured"], multi_block_arrays["raw" if prepared else "x"], np.nan)
    np.testing.assert_allclose(cohort.values, expected[is_valid][:, [2, 0]], 1e-6)


@pytest.mark.parametrize("prepared", [False, True])
def test_error_in_a_later_block_names_the_global_series_index(multi_block_arrays, prepared):
    multi_block_arrays["x"][7, 0, 1] = np.inf
    multi_block_arrays["measured"][7, 0, 1] = True
    with pytest.raises(FitlightError, match="inf at series 7, step 0, feature 1"):
        make_array_table(multi_block_arrays, "data.h5", prepared=prepared).read()


@pytest.mark.parametrize(("label_per", "output_count"), [("step", 1), ("series", 3)])
def test_label_per_resolves_an_ambiguous_label_shape(label_per, output_count):
    assert make_array_table({"x": X, "y": np.eye(2, 3)}, label_per=label_per).cohort.labels.shape == (6, output_count)


def test_integers_may_be_regression_targets():
    assert make_array_table(INTEGER_LABEL_ARRAYS, task="regression").cohort.labels[-1].tolist() == [59]


def test_integers_may_be_classes():
    assert len(make_array_table(INTEGER_LABEL_ARRAYS, task="multiclass").cohort.schema.outputs) == 60


@pytest.mark.parametrize(
    ("arrays", "expected_outputs", "expected_last_label"),
    [
        ({"y": [0, 2], "class_names": ["mild", "severe", "fatal"]}, ("y=mild", "y=severe", "y=fatal"), [0, 0, 1]),
        ({"y": [0, 1], "class_names": ["home", "died"]}, ("y=died",), [1]),
        ({"y": [["a", "b", "c"], ["a", "a", "B"]]}, ("y=a", "y=B", "y=c"), [0, 1, 0]),
        ({"y": [[0, 1], [1, 1]], "class_names": ["aki", "sepsis"]}, ("aki", "sepsis"), [1, 1]),
    ],
)
def test_class_names_become_output_names(arrays, expected_outputs, expected_last_label):
    cohort = make_array_table({"x": X, **arrays}).cohort
    assert cohort.schema.outputs == expected_outputs
    assert cohort.labels[-1].tolist() == expected_last_label
