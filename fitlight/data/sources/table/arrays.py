"""Reading of series that are already binned, from an .npz or HDF5 file."""

import math
import zipfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Schema, Task
from fitlight.core.series import Series, validate_lengths
from fitlight.data import disk
from fitlight.data.cohort import Cohort, check_cohort_size, check_feature_count
from fitlight.data.labels import LabelClasses, encode_labels, infer_task
from fitlight.data.sources.table.options import TableOptions
from fitlight.data.splits import normalise_split_names
from fitlight.data.summary import summarise_cohort
from fitlight.io.hdf5 import open_hdf5

ARRAY_SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf")
ARRAY_KEYS = ("x", "measured", "lengths", "y", "ids", "feature_names", "groups", "split", "raw", "class_names")
LAZY_ARRAY_KEYS = ("x", "measured", "raw")
"""The arrays shaped [series, time, feature]. From HDF5 they are read in blocks, and never loaded whole."""
SUPPORTED_OPTIONS = {
    "label",
    "label_per",
    "task",
    "step",
    "encoding",
    "prepared",
    "features",
    "exclude",
    "static",
    "context",
    "categorical",
}


def read_arrays(
    path: Path, options: TableOptions, required_features: list[str] | None, training_schema: Schema | None
) -> Cohort:
    """Read the arrays in `path` as a cohort, with only the `required_features` if the file has them all."""
    if unsupported := [
        name for name, value in vars(options).items() if value is not None and name not in SUPPORTED_OPTIONS
    ]:
        raise FitlightError(f"{format_option(unsupported[0])} applies only to tables, but {path} contains arrays")
    if len(options.label_columns) > 1:
        raise FitlightError(
            f"for arrays, {format_option('label')} must name one array, got {options.label!r}: "
            f"stack the labels along its last axis in {path}"
        )
    if isinstance(options.step, str):
        raise FitlightError(f"for arrays, {format_option('step')} must be a number, got {options.step!r}")
    label_key = options.label_columns[0] if options.label else "y"
    with ExitStack() as stack:
        try:
            file = stack.enter_context(
                np.load(path, allow_pickle=False) if path.suffix.lower() == ".npz" else open_hdf5(path)
            )
            arrays = {
                key: file[key] if key in LAZY_ARRAY_KEYS else np.asarray(file[key])
                for key in (*ARRAY_KEYS, label_key)
                if key in file
            }
            dtype_kinds = {key: array.dtype.kind for key, array in arrays.items()}
        except FitlightError:
            raise
        except (OSError, ValueError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
            raise FitlightError(
                f"{path} is damaged, or contains Python objects: save numbers, and text as dtype=str"
            ) from error
        for key in ["x", *(["measured"] if options.prepared else []), *options.label_columns]:
            if key not in arrays:
                raise FitlightError(f"{path} has no array {key!r}")
        for key in arrays.keys() & LAZY_ARRAY_KEYS:
            if dtype_kinds[key] not in "biuf" or arrays[key].shape != arrays["x"].shape:
                raise FitlightError(
                    f"{key!r} in {path} must be numeric and shaped like x, "
                    f"got dtype {arrays[key].dtype} and shape {arrays[key].shape}"
                )
        cohort = _build_unlabelled_cohort(path, arrays, options, required_features, training_schema)
        if label_key in arrays:
            _add_labels(cohort, label_key, arrays, options, training_schema)
    cohort.notes = summarise_cohort(cohort)
    return cohort


def _build_unlabelled_cohort(
    path: Path,
    arrays: dict[str, Any],
    options: TableOptions,
    required_features: list[str] | None,
    training_schema: Schema | None,
) -> Cohort:
    lengths = validate_lengths(arrays["x"].shape, arrays.get("lengths")).numpy()
    series_count, _, feature_count = arrays["x"].shape
    check_cohort_size(lengths, feature_count)

    names = _decode_strings(arrays["feature_names"]).tolist() if "feature_names" in arrays else None
    context = [*(options.static or ()), *(options.context or ())]
    schema = Schema.from_columns(feature_count, names, context, options.categorical or ())
    if training_schema:
        schema = replace(schema, step=training_schema.step, time_unit=training_schema.time_unit)
    if unknown := [name for name in [*(options.features or ()), *(options.exclude or ())] if name not in schema.names]:
        raise FitlightError(f"{path} has no feature {unknown[0]!r}")
    selected = [name for name in options.features or schema.names if name not in (options.exclude or ())]
    if required_features and set(required_features) <= set(selected):
        selected = required_features
    column_by_name = {name: column for column, name in enumerate(schema.names)}
    columns = [column_by_name[name] for name in selected]
    check_feature_count(len(columns))
    schema = replace(
        schema, features=tuple(schema.features[i] for i in columns), step=float(options.step or schema.step)
    )

    strings = {key: _decode_strings(arrays[key]) for key in ("ids", "groups", "split") if key in arrays}
    for key in strings:
        if arrays[key].shape != (series_count,):
            raise FitlightError(
                f"{key!r} in {path} must have one entry for each of the {series_count} series, "
                f"got shape {arrays[key].shape}"
            )
    values, inputs = _concatenate_steps(arrays, lengths, columns, options.prepared)
    ids = strings.get("ids", np.arange(series_count).astype(str))
    cohort = Cohort(schema, ids, lengths, values, inputs=inputs, groups=strings.get("groups"))
    if len(set(ids)) < series_count:
        raise FitlightError(f"'ids' in {path} names a series twice")
    if "split" in strings:
        cohort.splits = normalise_split_names(strings["split"], strings.get("groups", ids), f"'split' in {path}")
    return cohort


def _concatenate_steps(
    arrays: dict[str, Any], lengths: np.ndarray, columns: list[int], is_prepared: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the cohort's `values` and, if `is_prepared`, its `inputs`, without padding and shaped [step, feature]."""
    values = disk.create_temporary_array(lengths.sum(), len(columns))
    inputs = disk.create_temporary_array(*values.shape) if is_prepared else None
    steps = slice(0, 0)
    for rows in disk.iterate_row_slices(len(lengths), math.prod(arrays["x"].shape[1:])):
        x = arrays["x"][rows]
        measured = arrays["measured"][rows] if "measured" in arrays else ~np.isnan(x)
        measured = measured.astype(bool) if np.isin(measured, (0, 1)).all() else measured
        series = Series.from_arrays(x if is_prepared else np.where(measured, x, 0), measured, lengths[rows], rows.start)
        is_valid = series.valid.numpy()
        unpadded_x = series.values.numpy()[is_valid]
        steps = slice(steps.stop, steps.stop + is_valid.sum())
        raw = arrays["raw"][rows][is_valid] if is_prepared and "raw" in arrays else unpadded_x
        values[steps] = np.where(measured[is_valid], raw, np.nan)[:, columns]
        if inputs is not None:
            inputs[steps] = unpadded_x[:, columns]
        disk.release_pages(values, inputs)
    return values, inputs


def _decode_strings(array: np.ndarray) -> np.ndarray:
    """Return the flattened `array` as Unicode strings."""
    return np.array([item.decode() if isinstance(item, bytes) else str(item) for item in array.ravel().tolist()])


def _add_labels(
    cohort: Cohort, name: str, arrays: dict[str, Any], options: TableOptions, training_schema: Schema | None
) -> None:
    """Set the cohort's labels, task and outputs from the array `name`.

    That is shaped [series], [series, output], [series, time] or [series, time, output]. Classes may be strings.
    """
    y = arrays[name]
    is_valid = np.arange(arrays["x"].shape[1]) < cohort.lengths[:, None]
    task = options.task or (training_schema.task if training_schema else None)
    class_names = _decode_strings(arrays["class_names"]).tolist() if "class_names" in arrays else []
    label_per = options.label_per or _infer_label_per(name, y, is_valid.shape, task, training_schema)
    leading_ndim = 2 if label_per == "step" else 1
    if y.shape[:leading_ndim] != is_valid.shape[:leading_ndim] or y.ndim > leading_ndim + 1:
        raise FitlightError(
            f"{name!r} has shape {list(y.shape)}, which is not a label per {label_per} "
            f"for {list(is_valid.shape)} series and steps"
        )
    labels = y[is_valid] if label_per == "step" else y
    labels = labels.reshape(len(labels), -1)
    column_count = labels.shape[1]
    is_text = y.dtype.kind not in "biuf"
    if is_text and column_count > 1:
        raise FitlightError(f"{name!r} contains strings, so it must have one class per {label_per}, got {column_count}")
    if is_text or (column_count == 1 and len(class_names) > 1):
        stored_classes = training_schema.reading.get("classes") if training_schema else None
        strings = _decode_strings(labels).tolist() if is_text else _decode_class_indices(name, labels, class_names)
        classes = LabelClasses.from_counts(name, Counter(filter(None, strings)), task, stored_classes or class_names)
        labels = classes.encode_names(strings)
        schema = classes.update_schema(cohort.schema)
    else:
        values = np.unique(labels[~np.isnan(labels)]).astype(float)
        task = task or infer_task(name, values, bool((values % 1 == 0).all()), column_count)
        class_count = len(training_schema.outputs) if training_schema else None
        labels = encode_labels(labels.astype(np.float32), [name] * column_count, task, class_count)
        outputs = class_names or ([name] if labels.shape[1] == 1 else [f"{name}{i}" for i in range(labels.shape[1])])
        if len(set(outputs)) != labels.shape[1] or len(outputs) != labels.shape[1]:
            raise FitlightError(
                f"'class_names' must have {labels.shape[1]} distinct names, one per output, got {outputs!r:.200}"
            )
        schema = replace(cohort.schema, outputs=tuple(outputs), task=task)
    check_cohort_size(cohort.lengths, labels.shape[1])
    cohort.labels = labels if label_per == "step" else np.repeat(labels, cohort.lengths, 0)
    cohort.schema = replace(schema, label_per=label_per)


def _infer_label_per(
    name: str, y: np.ndarray, padded_shape: tuple[int, ...], task: Task | None, training_schema: Schema | None
) -> Literal["step", "series"]:
    """Return whether `y` has a label per step or per series, given the [series, time] `padded_shape` of x."""
    if y.shape[:2] != padded_shape or (y.ndim == 2 and task == "multilabel"):
        return "series"
    if y.ndim > 2 or task == "binary" or padded_shape[1] == 1 or y.dtype.kind not in "biuf":
        return "step"
    if training_schema and training_schema.outputs:
        return training_schema.label_per
    raise FitlightError(
        f"{name!r} has {padded_shape[1]} columns, as many as there are steps: set {format_option('label_per', 'step')} "
        f"if it has a label per step, or {format_option('label_per', 'series')} if it has {padded_shape[1]} outputs"
    )


def _decode_class_indices(name: str, indices: np.ndarray, class_names: list[str]) -> list[str]:
    """Return the class name for each of the [row, 1] `indices`, or "" for NaN."""
    one_hot = encode_labels(indices.astype(np.float32), [name], "multiclass", len(class_names))
    return np.where(np.isnan(one_hot[:, 0]), "", np.array(class_names)[one_hot.argmax(1)]).tolist()
