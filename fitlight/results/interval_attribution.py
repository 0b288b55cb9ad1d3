"""The attribution of one change in a prediction: the input of stories, tables and waterfall charts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fitlight.core.schema import MEASURING_FLAG, VALUE_FLAG, Schema
from fitlight.results.time_axis import TimeAxis


class AttributionTerm(NamedTuple):
    """The attribution to one feature's values ("value") or to its observation mask ("measuring")."""

    kind: Literal["value", "measuring"]
    feature: int
    attribution: float
    is_main_cause: bool


@dataclass(frozen=True)
class IntervalAttribution:
    """The additive decomposition of `after - before`, for one series and one output.

    The fields have the names and meanings of those of `Parts`. `value`, `measuring`, `named` and `rate` are [feature].
    """

    schema: Schema
    time_axis: TimeAxis
    output: int
    start: int | None
    """None if `before` is the prediction for the baseline, a typical patient."""
    end: int
    before: float
    after: float
    rest: float
    held: float
    value: np.ndarray
    measuring: np.ndarray
    named: np.ndarray
    values: np.ndarray
    """[time, feature]: the whole series, unscaled, and NaN where not measured."""
    rate: np.ndarray
    value_by_step: np.ndarray | None = None
    measuring_by_step: np.ndarray | None = None
    """[time, feature]: the per-step attributions that sum to `value` and `measuring`, if available."""

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def steps(self) -> slice:
        """The steps after `start`, up to and including `end`."""
        return slice(0 if self.start is None else self.start + 1, self.end + 1)

    def clip_steps(self, visible: slice) -> tuple[int, int]:
        """Return `start` and `end`, limited to the `visible` steps. Without overlap, the first exceeds the second."""
        return max(self.start or 0, visible.start), min(self.end, visible.stop - 1)

    def get_terms(self) -> list[AttributionTerm]:
        """Return the non-zero terms, in order of decreasing magnitude."""
        return self._terms

    @cached_property
    def _terms(self) -> list[AttributionTerm]:
        flags = self.named.astype(int).tolist()
        terms = [
            AttributionTerm("value", feature, float(attribution), bool(flags[feature] & VALUE_FLAG))
            for feature, attribution in enumerate(self.value.tolist())
        ]
        terms += [
            AttributionTerm("measuring", feature, float(attribution), bool(flags[feature] & MEASURING_FLAG))
            for feature, attribution in enumerate(self.measuring.tolist())
        ]
        return sorted((term for term in terms if term.attribution), key=lambda term: -abs(term.attribution))
