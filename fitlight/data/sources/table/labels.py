"""A table's labels, and inference of their task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Schema
from fitlight.data.labels import MAX_CLASSES, MAX_INFERRED_CLASSES, LabelClasses, encode_labels, infer_task
from fitlight.data.sources.table.features import FeatureBlock
from fitlight.data.sources.table.readings import Readings
from fitlight.data.sources.table.rows import SortedRows
from fitlight.data.sources.table.source import TableSource
from fitlight.data.sources.table.variables import Variable


@dataclass(frozen=True)
class Labels:
    """The label variables, converted to numbers or class indices, and the schema with their task and outputs."""

    variables: list[Variable]
    schema: Schema
    classes: LabelClasses | None

    def bin_partition(self, partition: int, row_steps: dict[SortedRows, np.ndarray], lengths: np.ndarray) -> np.ndarray:
        """Return the partition's labels, shaped [step, output], from each file's [row] step indices."""
        if self.schema.label_per == "step":
            columns = [
                variable.load_partition(partition).get_last_per_step(row_steps[variable.rows], int(lengths.sum()))
                for variable in self.variables
            ]
        else:
            columns = [
                np.repeat(variable.load_partition(partition).get_last_per_series(len(lengths)), lengths)
                for variable in self.variables
            ]
        return self.classes.encode_indices(columns[0]) if self.classes else np.stack(columns, 1)


def read_labels(
    source: TableSource, variables: list[Variable], schema: Schema, counts_are_regression_targets: bool
) -> Labels:
    """Infer the task of the label `variables`, and validate them.

    Args:
        source: The table and its options.
        variables: One label of any task, several binary labels, or several regression targets.
        schema: The schema of the features.
        counts_are_regression_targets: Whether a label with more than two distinct integers is a regression target.
    """
    training_schema = source.training_schema
    first = variables[0]
    task = source.options.task or (training_schema.task if training_schema else None)
    stored_classes = training_schema.reading.get("classes") if training_schema else None
    positive_class = source.options.label_columns[0][len(source.label_names[0]) + 1 :]
    has_classes = task == "multiclass" or bool(positive_class or stored_classes)
    has_classes |= len(variables) == 1 and task != "regression" and first.is_text
    if not has_classes:
        variables = [variable.convert_to_numbers("error") for variable in variables]
        values = {float(value) for variable in variables for value in variable.count_values(MAX_INFERRED_CLASSES)}
        are_integers = all(variable.statistics.is_integer for variable in variables)
        may_be_classes = are_integers and not (counts_are_regression_targets and len(values) > 2)
        inferred_task = task or infer_task(first.name, np.array(list(values)), may_be_classes, len(variables))
        has_classes = inferred_task == "multiclass"
    classes = None
    if has_classes:
        if len(variables) > 1:
            raise FitlightError(f"a class label must be one column, got {len(variables)}")
        classes = LabelClasses.from_counts(
            first.name, first.count_values(MAX_CLASSES), task, stored_classes, positive_class
        )
        variables = [first.apply_transform(partial(Readings.encode_levels, levels=classes.levels))]
        schema = classes.update_schema(schema)
    else:
        schema = replace(schema, outputs=tuple(variable.name for variable in variables), task=inferred_task)
        # These calls only validate: first the column count, then every reading, as binning keeps only a step's last.
        encode_labels(np.zeros((0, len(variables))), schema.outputs, inferred_task)
        for readings in chain(*variables):
            encode_labels(readings.numbers[:, None], [readings.name], inferred_task)

    is_constant = not source.windows and all(variable.statistics.first_varying_series is None for variable in variables)
    constant_label_per = training_schema.label_per if training_schema else "series"
    label_per = source.options.label_per or (constant_label_per if is_constant else "step")
    if label_per == "step":
        for variable in variables:
            source.check_has_times(variable)
    return Labels(variables, replace(schema, label_per=label_per), classes)


class LabelOnlyRows:
    """The rows that contain only a label, before or after all the measurements of their series.

    Such a row has the time of the outcome, so a series that extended to it would leak the outcome through its length.
    A label that fills every row of a series has no such rows.
    """

    def __init__(self, source: TableSource, labels: Sequence[Variable], blocks: Sequence[FeatureBlock]) -> None:
        self.rows = source.rows
        self.labels = [label.apply_transform(Readings.encode_strings) for label in labels if label.rows is self.rows]
        self.first_measured_rows = np.full(len(source.ids), np.inf)
        self.last_measured_rows = np.full(len(source.ids), -1.0)
        for block in blocks:
            if self.labels and block.variable.rows is self.rows and not block.type_info["static"]:
                self.first_measured_rows = np.minimum(
                    self.first_measured_rows, block.variable.statistics.first_timed_rows
                )
                self.last_measured_rows = np.maximum(self.last_measured_rows, block.variable.statistics.last_timed_rows)

    def find_rows(self, partition: int) -> np.ndarray:
        """Return the indices of the partition's label-only rows."""
        series_slice = self.rows.partitions[partition]
        row_indices = [np.zeros(0, int)]
        for label in self.labels:
            readings = label.load_partition(partition)
            is_sparse = (label.statistics.reading_counts < self.rows.row_counts)[series_slice] | (not label.is_column)
            is_before = readings.rows < self.first_measured_rows[series_slice][readings.series]
            is_after = readings.rows > self.last_measured_rows[series_slice][readings.series]
            row_indices.append(readings.rows[(is_before | is_after) & is_sparse[readings.series]])
        return np.concatenate(row_indices)
