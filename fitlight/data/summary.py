"""The summary of a cohort that is logged after its source has been read."""

from collections.abc import Mapping, Sequence

import numpy as np

from fitlight.core.schema import Feature
from fitlight.data.cohort import Cohort
from fitlight.data.disk import iterate_blocks


def format_name_list(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def summarise_cohort(
    cohort: Cohort, remarks: Sequence[str] = (), dropped_counts: Mapping[str, int] | None = None
) -> np.ndarray:
    """Return lines that summarise the series, each variable's type, measured fraction and range, and the labels.

    Args:
        cohort: The cohort to summarise.
        remarks: Lines to insert after the first.
        dropped_counts: The number of out-of-range readings that were dropped, by variable.
    """
    descriptions = _describe_variables(cohort, dropped_counts or {})
    width = min(max(24, *map(len, descriptions)), 48)
    lines = [
        f"{len(cohort.lengths):,} series of {cohort.lengths.min():,} to {cohort.lengths.max():,} steps "
        f"of {cohort.schema.step:g} {cohort.schema.time_unit}.",
        *remarks,
        f"{'feature':<{width}} {'kind':<19} {'measured':>8}  range",
        *(f"{name:<{width}} {description}" for name, description in descriptions.items()),
    ]
    if cohort.labels is not None:
        labels = cohort.labels[cohort.starts] if cohort.schema.label_per == "series" else cohort.labels
        block_sums = [(np.nansum(block, 0, float), (~np.isnan(block)).sum(0)) for _, block in iterate_blocks(labels)]
        totals, counts = np.sum(block_sums, 0)
        means = [
            f"{name} {mean:.3g}" for name, mean in zip(cohort.schema.outputs, totals / counts.clip(1), strict=True)
        ]
        lines.append(
            f"Labels: {cohort.schema.task}, per {cohort.schema.label_per}, {counts.sum() / labels.size:.0%} known; "
            f"mean of {format_name_list(means)}."
        )
    return np.array(lines)


def _describe_variables(cohort: Cohort, dropped_counts: Mapping[str, int]) -> dict[str, str]:
    """Return each variable's row of the summary, by name. The one-hot columns of a variable share one row."""
    block_statistics = [
        ((~np.isnan(block)).sum(0), np.fmin.reduce(block), np.fmax.reduce(block))
        for _, block in iterate_blocks(cohort.values)
    ]
    counts, minima, maxima = zip(*block_statistics, strict=True)
    fractions = np.sum(counts, 0) / len(cohort.values)
    variables = cohort.schema.reading.get("kinds", {})
    descriptions = {}
    for feature, fraction, low, high in zip(
        cohort.schema.features, fractions, np.fmin.reduce(minima), np.fmax.reduce(maxima), strict=True
    ):
        name = feature.name if feature.name in variables or not variables else feature.name.partition("=")[0]
        properties = variables.get(name, {})
        value_range = f"{low:g} to {high:g} {feature.unit}".strip() if fraction else "never measured"
        remark = f" ({dropped_counts[name]:,} out of range dropped)" if name in dropped_counts else ""
        descriptions[name] = (
            f"{_format_variable_type(feature, properties):<19} {fraction:>8.1%}  "
            f"{', '.join(properties.get('levels', ())) or value_range}{remark}"
        )
    return descriptions


def _format_variable_type(feature: Feature, properties: Mapping[str, object]) -> str:
    prefix = "static " if properties.get("static", feature.context) else ""
    if properties.get("levels") or feature.categorical:
        return f"{prefix}categorical"
    value_type = "binary" if properties.get("binary", "=" in feature.name) else "numeric"
    return prefix + ("event" if feature.event else value_type)
