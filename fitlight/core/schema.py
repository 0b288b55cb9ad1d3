"""The schema of a data set's features and labels. Checkpoints and scores files store it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

import numpy as np

from fitlight.core.errors import FitlightError

Task = Literal["binary", "multiclass", "multilabel", "regression"]
Columns = Sequence[int | str]
VALUE_FLAG = 1
MEASURING_FLAG = 2
"""The bit flags in `named`: a feature's values, or its observation mask, are a main cause."""
SECONDS_PER_UNIT = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
"""The number of seconds in each unit of clock time."""


@dataclass(frozen=True)
class Feature:
    """One input column. A `context` column, such as age, is input to both models and is never resampled.

    A `categorical` column contains codes, so it is only assigned values that occur in the data. An `event` is 1 in the
    steps in which it occurs, and the model's input is 0 in the others.
    """

    name: str
    unit: str = ""
    context: bool = False
    categorical: bool = False
    event: bool = False


@dataclass(frozen=True)
class Schema:
    """The features of a data set, its labels, and the length of a step in `time_unit`s."""

    features: tuple[Feature, ...]
    outputs: tuple[str, ...] = ()
    task: Task = "binary"
    label_per: Literal["step", "series"] = "step"
    step: float = 1.0
    time_unit: str = "step"
    reading: dict[str, Any] = field(default_factory=dict)
    """JSON-serialisable options with which the source was read, so that new data can be read the same way."""

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def context(self) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.context]

    @property
    def categorical(self) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.categorical]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Restore a schema from the result of `to_dict`, or from its JSON round trip."""
        features = tuple(Feature(**feature) for feature in stored["features"])
        return cls(**{**stored, "features": features, "outputs": tuple(stored["outputs"])})

    @classmethod
    def from_columns(
        cls, width: int, names: Sequence[str] | None = None, context: Columns = (), categorical: Columns = ()
    ) -> Self:
        """Create the schema of a plain tensor with `width` columns, which are named x0, x1, ... by default."""
        names = [f"x{index}" for index in range(width)] if names is None else [str(name) for name in names]
        if len(names) != width or len(set(names)) != width:
            raise FitlightError(f"x has {width} features, so feature_names needs {width} different names: got {names}")
        context_indices = find_columns(context, names, "context")
        categorical_indices = find_columns(categorical, names, "categorical")
        return cls(
            tuple(
                Feature(name, context=index in context_indices, categorical=index in categorical_indices)
                for index, name in enumerate(names)
            )
        )


def find_columns(columns: Columns, names: Sequence[str], argument_name: str) -> list[int]:
    """Return the sorted, distinct indices in `names` of `columns`, each of which is a name or an index."""
    if isinstance(columns, str | int) or getattr(columns, "ndim", 1) != 1:
        raise FitlightError(
            f"{argument_name} must list columns of x, by index or by name, got {' '.join(repr(columns).split()):.40}"
        )
    indices = set()
    for column in columns.tolist() if hasattr(columns, "tolist") else columns:
        if isinstance(column, str) and column in names:
            indices.add(names.index(column))
        elif (
            isinstance(column, int | np.integer) and not isinstance(column, bool) and -len(names) <= column < len(names)
        ):
            indices.add(int(column) % len(names))
        else:
            raise FitlightError(
                f"{argument_name} names {column!r}, which is not one of the features: {', '.join(names)}"
            )
    return sorted(indices)
