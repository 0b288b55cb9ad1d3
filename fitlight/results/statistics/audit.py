"""A model's reliance on its inputs over a cohort: the mean absolute attribution, against a typical patient."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.results.data import ResultData
from fitlight.results.statistics.ranking import MAX_DOMINANT_COUNT, find_dominant_values, rank_items

DEFAULT_THRESHOLD = 0.5
"""The default minimum prediction that counts as an alarm."""
MAX_GROUPS = 6
"""A variable with more distinct values is split at its median."""


class Estimate(NamedTuple):
    """Means over series, and the half-widths of their 95% intervals, clustered by patient. Both are [item]."""

    mean: np.ndarray
    margin: np.ndarray


class Grouping(NamedTuple):
    """The arguments of `Audit.group_series`."""

    by: str
    threshold: float = DEFAULT_THRESHOLD

    def describe_groups(self) -> str:
        """Return `by`, and for alarms the `threshold`."""
        return f"alarm at {self.threshold:g}" if self.by == "alarm" else self.by


@dataclass(frozen=True)
class Audit:
    """The attributions of one output for all series, with the items in descending order of reliance.

    An item is a feature's values, its observation mask, or a static feature. Its entry in `kinds` is "value",
    "measuring" or "static", respectively.
    """

    result: ResultData
    output: int
    names: list[str]
    kinds: list[str]
    attributions: np.ndarray
    """[series, item]."""
    magnitudes: np.ndarray
    """[series, item]: their absolute values."""
    patient_indices: np.ndarray
    """[series]."""
    predictions: np.ndarray
    """[series]: the predictions that the attributions explain."""
    statics: dict[str, np.ndarray]
    """The [series] values of each static feature, by its name."""

    @property
    def labels(self) -> list[str]:
        """The items' display names."""
        return [
            f"measuring {name}" if kind == "measuring" else name
            for name, kind in zip(self.names, self.kinds, strict=True)
        ]

    @property
    def static_variables(self) -> list[str]:
        """The names of the static features, in which the one-hot columns of a category count once."""
        return list(dict.fromkeys(name.partition("=")[0] for name in self.statics))

    def estimate_reliance(self, weights: np.ndarray) -> Estimate:
        """Estimate each item's mean magnitude in one group of series, or its difference between two groups.

        Args:
            weights: [series]: 1 or True in the group, -1 in a group whose mean is subtracted, and otherwise 0.
        """
        from scipy.special import stdtrit

        mean = np.zeros(len(self.names))
        residuals = np.zeros((self.patient_indices.max() + 1, len(self.names)))
        for sign in (1, -1):
            if (mask := weights == sign).any():
                group = self.magnitudes[mask]
                mean += sign * group.mean(0)
                np.add.at(residuals, self.patient_indices[mask], sign * (group - group.mean(0)) / len(group))
        patient_count = len(np.unique(self.patient_indices[weights != 0]))
        standard_error = np.sqrt(np.square(residuals).sum(0) * patient_count / max(patient_count - 1, 1))
        return Estimate(mean, stdtrit(patient_count - 1, 0.975) * standard_error)

    def find_dominant_series(self, item: int) -> tuple[list[str], float] | None:
        """Return the ids of the series that dominate the total of `item`, and their fraction of it, or None."""
        magnitudes = self.magnitudes[:, item]
        rows = rank_items([magnitudes], MAX_DOMINANT_COUNT)
        dominant = find_dominant_values(magnitudes[rows], magnitudes.sum(), len(magnitudes))
        return dominant and ([self.result.ids[row] for row in rows[: dominant[0]]], dominant[1])

    def group_series(self, by: str, threshold: float) -> dict[str, np.ndarray]:
        """Return a boolean [series] mask for each non-empty group, by the group's name.

        Args:
            by: "label", "alarm" (true against false alarms), or the name of a static feature.
            threshold: The minimum prediction that counts as an alarm.
        """
        is_static = by not in ("label", "alarm") or by in self.static_variables
        groups = self._group_by_static(by) if is_static else self._group_by_label(by, threshold)
        empty_names = [name for name, mask in groups.items() if not mask.any()]
        if len(groups) - len(empty_names) < 2:
            cause = (
                f": there are no {empty_names[0]} with {format_option('threshold', threshold, prefix='')}"
                if by == "alarm" and not is_static
                else ""
            )
            raise FitlightError(f"{format_option('by', by, prefix='')} gives fewer than two groups of series{cause}")
        return {name: mask for name, mask in groups.items() if name not in empty_names}

    def _group_by_label(self, by: str, threshold: float) -> dict[str, np.ndarray]:
        """Group by "label" or by "alarm". Labels per step are reduced to their maximum over time."""
        if "label" not in self.result:
            raise FitlightError(f"{format_option('by', by, prefix='')} needs labels, and {self.result.name} has none")
        label = self.result.compute_max_over_time("label")[:, self.output]
        if by == "label":
            return _group_by_value(self.result.schema.outputs[self.output], label)
        if self.result.schema.task == "regression":
            raise FitlightError(f"{format_option('by', by, prefix='')} needs a classification task, got regression")
        is_alarm = self.predictions >= threshold
        return {"true alarms": is_alarm & (label == 1), "false alarms": is_alarm & (label == 0)}

    def _group_by_static(self, by: str) -> dict[str, np.ndarray]:
        """Group by the static feature, or the one-hot encoded category, whose name is `by` in any letter case."""
        matches = [
            name for name in self.statics if by.casefold() in (name.casefold(), name.partition("=")[0].casefold())
        ]
        if not matches:
            choices = ", ".join(self.static_variables) or "there is none"
            raise FitlightError(
                f"{format_option('by', prefix='')} must be label, alarm or a static feature ({choices}), not {by}"
            )
        return (
            _group_by_value(matches[0], self.statics[matches[0]])
            if len(matches) == 1
            else {name: self.statics[name] == 1 for name in matches}
        )


def _group_by_value(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Return a [series] mask per distinct value, or with more than `MAX_GROUPS`, one per side of the median."""
    levels = np.unique(values[~np.isnan(values)])
    if len(levels) <= MAX_GROUPS:
        return {f"{name} {level:g}": values == level for level in levels}
    median = np.nanmedian(values)
    return {f"{name} up to {median:.4g}": values <= median, f"{name} above {median:.4g}": values > median}


def _read_static_values(result: ResultData) -> dict[str, np.ndarray]:
    """Return the [series] values of each context feature that is constant within every series, by its name."""
    context = result.schema.context
    blocks = []
    is_varying = np.zeros(len(context), bool)
    for (values,) in result.iterate_blocks("values") if context else ():
        blocks.append(np.fmax.reduce(values[..., context], 1))
        is_varying |= (blocks[-1] > np.fmin.reduce(values[..., context], 1)).any(0)
    return {
        result.schema.names[feature]: np.concatenate([block[:, column] for block in blocks])
        for column, feature in enumerate(context)
        if not is_varying[column]
    }


def compute_audit(result: ResultData, output: int | None = None) -> Audit:
    """Compute the audit of `output`: by default the one whose predictions differ most from a typical patient's.

    Items whose attributions are all 0 are omitted.
    """
    if "level_value" not in result:
        raise FitlightError(
            f"{result.name} lacks the attributions of Why: explain again with Why, and select no times or features"
        )
    value = result["level_value"][:]
    measuring = result["level_measuring"][:]
    difference = (value + measuring).sum(1)
    output = int(np.abs(difference).mean(0).argmax()) if output is None else output
    statics = _read_static_values(result)
    items: dict[tuple[str, str], np.ndarray] = {}
    for feature, feature_name in enumerate(result.schema.names):
        name = feature_name.partition("=")[0] or feature_name  # The one-hot columns of a category form one item.
        for kind, array in (("static" if feature_name in statics else "value", value), ("measuring", measuring)):
            items[name, kind] = items.get((name, kind), 0) + array[:, feature, output]
    attributions = np.stack(list(items.values()), 1).astype(float)
    order = [item for item in rank_items([np.abs(attributions).mean(0)]) if attributions[:, item].any()]
    names, kinds = zip(*items, strict=True)
    patients = result["patient"][:] if "patient" in result else np.arange(len(result))
    return Audit(
        result,
        output,
        names=[names[item] for item in order],
        kinds=[kinds[item] for item in order],
        attributions=attributions[:, order],
        magnitudes=np.abs(attributions[:, order]),
        patient_indices=np.unique(patients, return_inverse=True)[1],
        predictions=result["level_typical"][:, output] + difference[:, output],
        statics=statics,
    )
