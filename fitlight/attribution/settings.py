"""Validation of a setting against its type annotation."""

import math
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from fitlight.core.errors import FitlightError


class Range(NamedTuple):
    """The inclusive bounds of a number."""

    low: float
    high: float = math.inf


class LeftOpenRange(Range):
    """A range that excludes its lower bound."""


Seed = Annotated[int, Range(0)]
SampleCount = Annotated[int, Range(1, 100_000)]
Horizon = Annotated[int, Range(1, 1000)]
PermutationCount = Annotated[int, Range(1, 10_000)]
Proportion = Annotated[float, LeftOpenRange(0, 1)]


def check_setting(name: str, value: Any, annotation: Any) -> None:
    """Raise `FitlightError` if `value` violates an `annotation` of `bool`, a `Literal`, or a number with a `Range`.

    Each of those may be optional. Other annotations are not checked.
    """
    if NoneType in get_args(annotation):
        if value is None:
            return
        annotation = get_args(annotation)[0]
    if annotation is bool:
        annotation = Literal[True, False]
    if get_origin(annotation) is Literal and value not in get_args(annotation):
        raise FitlightError(f"{name} must be {' or '.join(map(repr, get_args(annotation)))}, got {value!r}")
    if get_origin(annotation) is Annotated:
        number_type, bounds = get_args(annotation)
        is_left_open = isinstance(bounds, LeftOpenRange)
        is_number = isinstance(value, Integral if number_type is int else Real) and math.isfinite(value)
        if not (is_number and bounds.low <= value <= bounds.high) or (is_left_open and value == bounds.low):
            lower = f"{'an integer' if number_type is int else 'a number'} {'>' if is_left_open else '>='} {bounds.low}"
            upper = f" and <= {bounds.high}" if bounds.high < math.inf else ""
            raise FitlightError(f"{name} must be {lower}{upper}, got {value!r}")
