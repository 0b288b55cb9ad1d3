"""What a method's models record of their training data, and the schema and attributes of its results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.scoring import ScoringMethod
from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Schema

if TYPE_CHECKING:
    from fitlight.data.module import TrainingData


@runtime_checkable
class HasTrainingData(Protocol):
    """A built-in model, a trained generator, or a background that was made from a data set."""

    trained_on: "TrainingData"


@runtime_checkable
class HasValidation(Protocol):
    """A model that fitlight has trained and validated."""

    validation: dict[str, float]

    def warning(self) -> str | None:
        """Return why scores made with the model should not be trusted, or None."""


@cache
def get_version() -> str:
    """Return the installed version of fitlight."""
    return version("fitlight")


def get_training_data(method: AttributionMethod) -> list["TrainingData"]:
    """Return the training data of the model and then of the generator or background, unless it was bare tensors."""
    sources = (method.original_model, method.distribution)
    return [s.trained_on for s in sources if isinstance(s, HasTrainingData) and not s.trained_on.is_from_tensors]


def resolve_schema(method: AttributionMethod, output_count: int, schema: Schema | None, has_raw: bool) -> Schema:
    """Return the schema of a result, with the task and the context of `method`.

    Args:
        method: The method that produces the result.
        output_count: The model's number of outputs.
        schema: The data's schema. For bare tensors it is None, and that of the training data is used, if there is any.
        has_raw: Whether the result holds raw values. Scaled values do not get the training data's units.
    """
    if schema is None and (training_data := get_training_data(method)):
        schema = replace(training_data[0].schema, reading={})
        if not has_raw and not training_data[0].scaling.is_identity:
            schema = replace(schema, features=tuple(replace(feature, unit="(scaled)") for feature in schema.features))
        if len(schema.outputs) != output_count:
            schema = replace(schema, outputs=())
    schema = schema or Schema.from_columns(len(method.names), method.names)
    output_names = schema.outputs or tuple(f"y{index}" for index in range(output_count))
    if (len(schema.features), len(output_names)) != (len(method.names), output_count):
        raise FitlightError(
            f"the data names {len(schema.features)} features and {len(output_names)} outputs, "
            f"but the model has {len(method.names)} and {output_count}: see {format_option('task')}"
        )
    features = (replace(feature, context=i in method.context_columns) for i, feature in enumerate(schema.features))
    return replace(schema, features=tuple(features), outputs=output_names, task=method.task)


def append_warnings(attributes: Mapping[str, Any], warnings: Sequence[str]) -> dict[str, Any]:
    """Return a copy of a result's `attributes` with `warnings` appended to its own."""
    combined = [*json.loads(attributes.get("warnings", "[]")), *warnings]
    return dict(attributes) | ({"warnings": json.dumps(combined)} if warnings else {})


def build_attributes(method: ScoringMethod, schema: Schema) -> dict[str, Any]:
    """Return the attributes of a result of `method`, as the scores file stores them."""
    sources = (method.original_model, method.distribution)
    warnings = [text for source in sources if isinstance(source, HasValidation) and (text := source.warning())]
    traits = {"method": method.name, "signed": method.signed, "causal": method.causal, "by_output": method.by_output}
    attributes = {"fitlight_version": get_version(), **traits, **method.settings, "subsets": None}
    if "n_samples" in attributes:
        attributes["n_samples"] = attributes["n_samples"] or 0  # 0 stands for adaptive draws.
    attributes |= {"warnings": json.dumps(warnings) if warnings else None, "schema": json.dumps(schema.to_dict())}
    return {
        name: int(value) if isinstance(value, bool) else value
        for name, value in attributes.items()
        if value is not None
    }
