"""Figures of a cohort: the model's reliance on each input, and the mean scores by feature and time."""

import numpy as np

from fitlight.reporting.plots.heatmap import (
    IMPORTANCE_COLORMAP,
    MAX_FEATURE_ROWS,
    draw_colour_bar,
    draw_heatmap,
    set_row_labels,
)
from fitlight.reporting.plots.layout import (
    FIGURE_WIDTH_INCHES,
    Layout,
    compute_column_spans,
    compute_label_margin,
    create_titled_layout,
)
from fitlight.reporting.plots.style import PRIMARY_COLOUR, StyledFigure, shorten_text
from fitlight.reporting.text.cohort import NO_RELIANCE_TEXT, describe_audit
from fitlight.reporting.text.colour_legend import build_colour_legend
from fitlight.reporting.text.story import format_warnings
from fitlight.results.data import ResultData
from fitlight.results.statistics.audit import Audit, compute_audit
from fitlight.results.statistics.ranking import compute_cohort_totals, compute_series_totals, rank_features, rank_items

MIN_MEASUREMENTS = 5
"""The minimum count for a mean per measurement to be drawn. Means of fewer would let noise set the colour scale."""
MAX_AUDIT_ITEMS = 15
KIND_COLOURS = {"value": PRIMARY_COLOUR, "measuring": "#e08214", "static": "#5aae61"}


def plot_cohort(
    result: ResultData, output: int | None = None, groups: dict[str, np.ndarray] | None = None, top: int | None = None
) -> StyledFigure:
    """Plot the audit, if `result` has the attributions of `Why`, above heatmaps of the mean scores.

    Args:
        result: The cohort's result.
        output: The output to plot. By default the audit chooses one, and the heatmaps show the combined scores.
        groups: The [series] masks of the groups to compare in the audit, by name.
        top: The maximum number of rows in the audit and in the heatmaps. By default each has its own limit.
    """
    top = top and min(top, MAX_FEATURE_ROWS)
    cohort_audit = compute_audit(result, output) if "level_value" in result else None
    title = f"{len(result):,} series, by {result.method}{' and Why' if cohort_audit else ''}"
    with create_titled_layout(title, result.schema, format_warnings(result)) as layout:
        if cohort_audit and cohort_audit.names:
            _add_reliance_chart(layout, cohort_audit, groups or {}, top or MAX_AUDIT_ITEMS)
        _add_score_heatmaps(layout, result, output if result.output_scores_name else None, top or MAX_FEATURE_ROWS)
        return layout.finish_figure()


def plot_cohort_ranking(
    result: ResultData, output: int | None, by: str | None, top: int, threshold: float
) -> StyledFigure:
    """Plot the `top` items of the audit, or without `Why`, the `top` features by the method's summed scores.

    `by` and `threshold` are those of `Audit.group_series`.
    """
    cohort_audit = compute_audit(result, output) if "level_value" in result or by else None
    title = f"{len(result):,} series, by {'Why' if cohort_audit else result.method}"
    with create_titled_layout(title, result.schema, format_warnings(result)) as layout:
        if cohort_audit and cohort_audit.names:
            _add_reliance_chart(layout, cohort_audit, cohort_audit.group_series(by, threshold) if by else {}, top)
        elif cohort_audit:
            layout.add_paragraph(NO_RELIANCE_TEXT)
        else:
            means = compute_series_totals(result, output or 0).mean(0)
            features = rank_features(result, means, top)
            names = [result.schema.names[feature] for feature in features]
            (axes,) = layout.add_axes_row(
                0.24 * len(names) + 0.2,
                [(compute_label_margin(names), FIGURE_WIDTH_INCHES - 0.3)],
                above=0.1,
                below=0.5,
            )
            axes.barh(range(len(names)), means[features], color=PRIMARY_COLOUR)
            set_row_labels(axes, names)
            axes.set(
                ylim=(len(names) - 0.4, -0.6),
                xlabel=f"{build_colour_legend(result, output or 0).title}, in total per series",
            )
        return layout.finish_figure()


def _add_reliance_chart(layout: Layout, cohort_audit: Audit, groups: dict[str, np.ndarray], top: int) -> None:
    """Add a bar chart of the `top` items, coloured by group, or without `groups`, by the items' kinds."""
    layout.add_paragraph(f"{describe_audit(cohort_audit)} Lines are 95% intervals over patients.")
    masks = groups or {"": np.ones(len(cohort_audit.result))}
    estimates = {name: cohort_audit.estimate_reliance(mask) for name, mask in masks.items()}
    items = rank_items([estimate.mean for estimate in estimates.values()], top)
    labels = [cohort_audit.labels[item] for item in items]
    kinds = [cohort_audit.kinds[item] for item in items]
    height = len(items) * (0.12 + 0.1 * len(estimates)) + 0.2
    (axes,) = layout.add_axes_row(
        height,
        [(compute_label_margin(labels), FIGURE_WIDTH_INCHES - 0.3)],
        above=0.3 + 0.2 * (len(groups) > 3),
        below=0.4,
    )
    bar_height = 0.76 / len(estimates)
    for index, (name, (mean, half_width)) in enumerate(estimates.items()):
        axes.barh(
            np.arange(len(items)) - 0.38 + (index + 0.5) * bar_height,
            mean[items],
            bar_height,
            xerr=np.nan_to_num([np.minimum(half_width, mean)[items], half_width[items]]),
            color=f"C{index}" if groups else [KIND_COLOURS[kind] for kind in kinds],
            ecolor="#888888",
            label=f" {shorten_text(name, 24)} ({groups[name].sum():,})" if groups else None,
        )
    for kind in () if groups else dict.fromkeys(kinds):
        axes.bar(0, 0, color=KIND_COLOURS[kind], label=kind, width=0)  # An invisible bar adds a legend entry.
    set_row_labels(axes, labels)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=9, borderpad=0)
    axes.set(ylim=(len(items) - 0.4, -0.6), xlim=(0, None), label="reliance")


def _add_score_heatmaps(layout: Layout, result: ResultData, output: int | None, top: int) -> None:
    """Add heatmaps of the mean score per series, which favours frequently measured features, and per measurement."""
    schema = result.schema
    importance, counts, _ = compute_cohort_totals(result, output)
    features = rank_features(result, importance.sum(0), top)
    names = [schema.names[feature] for feature in features]
    min_count = min(MIN_MEASUREMENTS, len(result))
    means_by_title = {
        "In total, per series": np.where(counts > 0, importance, np.nan) / len(result),
        f"Per measurement, of {min_count} or more": np.where(counts >= min_count, importance / counts.clip(1), np.nan),
    }
    time_axis = result.get_time_axis(result.read_array("series", 0))
    has_common_start = not time_axis.origin and (
        "start_time" not in result or len(set(result.read_array("start_time"))) == 1
    )
    origin = float(time_axis.get_coordinates(0)) if has_common_start else 0
    output_suffix = "" if output is None else f" for “{schema.outputs[output]}”"
    layout.add_paragraph(
        f"Mean scores by {result.method}{output_suffix}. Grey has too few measurements.", weight="bold"
    )
    spans = compute_column_spans(2, compute_label_margin(names))
    heatmap_axes = layout.add_axes_row(0.16 * max(len(names), 6), spans, above=0.3)
    colour_bar_axes = layout.add_axes_row(0.08, [(start + 0.3, end - 0.3) for start, end in spans], above=0.25)
    for (title, means), axes, bar_axes in zip(means_by_title.items(), heatmap_axes, colour_bar_axes, strict=True):
        draw_colour_bar(draw_heatmap(axes, means[:, features], schema.step, IMPORTANCE_COLORMAP, origin), bar_axes, "")
        set_row_labels(axes, names if axes is heatmap_axes[0] else [])
        axes.set_title(title)
        axes.set_xlabel(f"{schema.time_unit}{'' if has_common_start else ', from the start'}", fontsize=9, labelpad=1)
