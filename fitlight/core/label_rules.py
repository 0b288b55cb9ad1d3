"""The labelling rules of the known-causes experiment. `Why` was designed on one half, and the other was held out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class HourlyReadings(NamedTuple):
    """The [stay, hour, feature] input of a rule. Before a first measurement values are NaN, so comparisons fail."""

    names: list[str]
    latest_values: np.ndarray
    measured: np.ndarray

    def get_value(self, name: str, lag: int = 0) -> np.ndarray:
        """Return the latest measurement of `name` as of `lag` hours ago, shaped [stay, hour]."""
        return _apply_lag(self.latest_values[..., self.names.index(name)], lag, np.nan)

    def was_measured(self, name: str, hours: int) -> np.ndarray:
        """Return whether `name` was measured in the last `hours` hours, shaped [stay, hour]."""
        return np.any([_apply_lag(self.measured[..., self.names.index(name)], lag, False) for lag in range(hours)], 0)


def _apply_lag(array: np.ndarray, lag: int, fill_value: float) -> np.ndarray:
    return np.pad(array, [(0, 0), (lag, 0)], constant_values=fill_value)[:, : array.shape[1]]


class Rule(NamedTuple):
    """A [stay, hour] label as a function of `features`. Its description is part of the data fingerprint."""

    category: str
    description: str
    features: list[str]
    predicate: Callable[[HourlyReadings], np.ndarray]


DESIGN_RULES = {
    "low_pressure": Rule("threshold", "SysABP < 95", ["SysABP"], lambda x: x.get_value("SysABP") < 95),
    "shock": Rule(
        "AND",
        "MAP < 70 and lactate > 2",
        ["MAP", "Lactate"],
        lambda x: (x.get_value("MAP") < 70) & (x.get_value("Lactate") > 2),
    ),
    "rising_pulse": Rule(
        "trend", "HR up by over 20 in 4 hours", ["HR"], lambda x: x.get_value("HR") - x.get_value("HR", 4) > 20
    ),
    "tachycardia": Rule(
        "duration",
        "HR > 110 for 3 hours",
        ["HR"],
        lambda x: np.all([x.get_value("HR", lag) > 110 for lag in range(3)], 0),
    ),
    "late_fever": Rule("delay", "Temp > 38, 3 hours ago", ["Temp"], lambda x: x.get_value("Temp", 3) > 38),
    "lactate_ordered": Rule(
        "order", "lactate tested in the last 3 hours", ["Lactate"], lambda x: x.was_measured("Lactate", 3)
    ),
    "old": Rule("static", "age ≥ 80", ["Age"], lambda x: x.get_value("Age") >= 80),
}
HELD_OUT_RULES = {
    "acidosis": Rule("threshold", "pH < 7.32", ["pH"], lambda x: x.get_value("pH") < 7.32),
    "coma_on_oxygen": Rule(
        "AND",
        "GCS ≤ 8 and FiO2 ≥ 0.55",
        ["GCS", "FiO2"],
        lambda x: (x.get_value("GCS") <= 8) & (x.get_value("FiO2") >= 0.55),
    ),
    "falling_pressure": Rule(
        "trend",
        "NISysABP down by over 25 in 3 hours",
        ["NISysABP"],
        lambda x: x.get_value("NISysABP", 3) - x.get_value("NISysABP") > 25,
    ),
    "oliguria": Rule(
        "duration",
        "Urine < 35 for 4 hours",
        ["Urine"],
        lambda x: np.all([x.get_value("Urine", lag) < 35 for lag in range(4)], 0),
    ),
    "late_glucose": Rule("delay", "Glucose > 160, 4 hours ago", ["Glucose"], lambda x: x.get_value("Glucose", 4) > 160),
    "magnesium_ordered": Rule("order", "Mg tested in the last 2 hours", ["Mg"], lambda x: x.was_measured("Mg", 2)),
    "tall": Rule("static", "height > 178 cm", ["Height"], lambda x: x.get_value("Height") > 178),
}
RULES = DESIGN_RULES | HELD_OUT_RULES
