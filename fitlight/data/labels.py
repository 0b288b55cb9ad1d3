"""Task inference and label encoding, shared by tables, arrays and MEDS."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Schema, Task

MAX_CLASSES = 1000
MAX_INFERRED_CLASSES = 10
"""A label with more distinct integers than this may be a count, such as a length of stay."""
BOOLEAN_NAME_PAIRS = (
    {"n", "y"},
    {"f", "t"},
    {"no", "yes"},
    {"false", "true"},
    {"neg", "pos"},
    {"negative", "positive"},
)
"""In each pair, the negative class sorts first."""


def infer_task(name: str, values: np.ndarray, is_integer: bool, column_count: int) -> Task:
    """Infer the task of a numeric label.

    Non-negative integers are classes. A negative or large one, such as 999, is more likely a missing-value code.

    Args:
        name: The label's name, for the error message.
        values: Its distinct values, or any more than `MAX_INFERRED_CLASSES` of them.
        is_integer: Whether all its values are integers.
        column_count: The number of label columns.
    """
    if not is_integer:
        return "regression"
    if len(values) > MAX_INFERRED_CLASSES:
        raise FitlightError(
            f"the label {name!r} has over {MAX_INFERRED_CLASSES} distinct integers: "
            f"set {format_option('task', 'regression')} "
            f"if they are amounts, such as a length of stay, or {format_option('task', 'multiclass')} if they are "
            "classes"
        )
    if column_count > 1:
        return "multilabel"
    return "multiclass" if len(values) and values.min() >= 0 and 1 < values.max() < 50 else "binary"


@dataclass(frozen=True)
class LabelClasses:
    """A label whose values are class names. In a binary task, the second of `levels` is the positive class."""

    name: str
    levels: list[str]
    task: Task

    @classmethod
    def from_counts(
        cls,
        name: str,
        counts: Mapping[str, int],
        task: Task | None,
        training_levels: list[str] | None,
        positive_class: str = "",
    ) -> Self:
        """Create the classes from the frequency of each value, ignoring case.

        Args:
            name: The label's name.
            counts: The number of occurrences of each value.
            task: By default binary for two classes, and multiclass otherwise.
            training_levels: The classes of trained models, in their order.
            positive_class: The class to predict in a binary task. By default it is the affirmative one of
                `BOOLEAN_NAME_PAIRS`, or else the rarer one.
        """
        if len(counts) > MAX_CLASSES:
            raise FitlightError(f"the label {name!r} has over {MAX_CLASSES:,} classes: see {format_option('task')}")
        folded_counts: Counter[str] = Counter()
        for value, count in counts.items():
            folded_counts[value.casefold()] += count
        spellings = {value.casefold(): value for value in sorted(counts, reverse=True)}
        levels = training_levels or [spellings[value] for value in sorted(folded_counts)]
        if unknown_values := sorted(folded_counts.keys() - {level.casefold() for level in levels}):
            raise FitlightError(
                f"the label {name!r} holds {spellings[unknown_values[0]]!r}, but the models know {', '.join(levels)}"
            )
        task = task or ("binary" if len(levels) == 2 else "multiclass")
        if task != "multiclass" and (task != "binary" or len(levels) != 2):
            raise FitlightError(f"the label {name!r} has the classes {', '.join(levels):.200}, so it is not {task}")
        if positive_class and (task != "binary" or positive_class.casefold() not in map(str.casefold, levels)):
            raise FitlightError(
                f"{name}={positive_class} must name one of two classes, but they are {', '.join(levels):.200}"
            )
        if task == "binary" and not training_levels:
            first, second = map(str.casefold, levels)
            is_first_rarer = {first, second} not in BOOLEAN_NAME_PAIRS and folded_counts[first] < folded_counts[second]
            is_first_positive = positive_class.casefold() == first if positive_class else is_first_rarer
            levels = levels[::-1] if is_first_positive else levels
        return cls(name, levels, task)

    def update_schema(self, schema: Schema) -> Schema:
        """Return a copy of `schema` with this label's task, output names and classes."""
        names = [level.casefold() for level in self.levels]
        outputs = tuple(f"{self.name}={level}" for level in self.levels)
        if self.task == "binary":
            outputs = (self.name,) if set(names) in BOOLEAN_NAME_PAIRS and names == sorted(names) else outputs[1:]
        return replace(schema, outputs=outputs, task=self.task, reading={**schema.reading, "classes": self.levels})

    def encode_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return [row, output] targets from [row] `indices` into `levels`, which are NaN where unknown."""
        return (
            indices[:, None].astype(np.float32) if self.task == "binary" else encode_one_hot(indices, len(self.levels))
        )

    def encode_names(self, names: Sequence[str]) -> np.ndarray:
        """Return [row, output] targets from class `names`. An empty name is unknown."""
        index_by_name = {level.casefold(): index for index, level in enumerate(self.levels)}
        return self.encode_indices(np.array([index_by_name.get(name.casefold(), np.nan) for name in names]))


def encode_labels(labels: np.ndarray, names: Sequence[str], task: Task, class_count: int | None = None) -> np.ndarray:
    """Validate numeric [row, column] `labels`, which are NaN where unknown, and return [row, output] targets.

    A single column of class indices is one-hot encoded.
    """
    if task == "binary" and len(names) > 1:
        raise FitlightError(f"a binary task has one label column, not {len(names)}")
    has_class_indices = task == "multiclass" and len(names) == 1
    allowed = np.arange((class_count or MAX_CLASSES) if has_class_indices else 2)
    for name, column in zip(names, labels.T, strict=task != "regression"):
        if task != "regression" and len(invalid := column[~np.isnan(column) & ~np.isin(column, allowed)]):
            expected = f"a class from 0 to {allowed[-1]}" if has_class_indices else "0 or 1"
            raise FitlightError(
                f"the label {name!r} holds {invalid[0]:g}, not {expected}: "
                f"see {format_option('missing')} and {format_option('task')}"
            )
    if has_class_indices:
        return encode_one_hot(labels[:, 0], class_count or int(np.nan_to_num(labels).max(initial=1)) + 1)
    return labels.astype(np.float32)


def encode_one_hot(indices: np.ndarray, level_count: int) -> np.ndarray:
    """Return the one-hot encoding of [row] `indices`, shaped [row, level]. A NaN index gives a row of NaN."""
    return np.where(np.isnan(indices)[:, None], np.nan, indices[:, None] == np.arange(level_count)).astype(np.float32)
