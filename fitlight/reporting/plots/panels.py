"""Panels shared by the figures of one series: the prediction, the heatmaps and the ground truth."""

import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from fitlight.core.errors import FitlightError
from fitlight.reporting.plots.heatmap import (
    DIRECTION_COLORMAP,
    IMPORTANCE_COLORMAP,
    MAX_FEATURE_ROWS,
    downsample_steps,
    draw_colour_bar,
    draw_heatmap,
    set_row_labels,
)
from fitlight.reporting.plots.layout import (
    CHARACTER_WIDTH_INCHES,
    FIGURE_WIDTH_INCHES,
    Layout,
    compute_column_spans,
    create_titled_layout,
)
from fitlight.reporting.plots.style import (
    CAPTION_COLOUR,
    DECREASE_COLOUR,
    INCREASE_COLOUR,
    PRIMARY_COLOUR,
    shorten_text,
)
from fitlight.reporting.text.attribution import get_prediction_noun
from fitlight.reporting.text.colour_legend import build_colour_legend
from fitlight.reporting.text.story import format_warnings
from fitlight.results.interval_attribution import IntervalAttribution
from fitlight.results.series_view import SeriesView
from fitlight.results.time_axis import TimeRange

PANEL_RIGHT_INCHES = FIGURE_WIDTH_INCHES - 1.35
"""The right edge of panels that have annotations at their right."""
MAX_STACKED_FEATURES = 8
"""The maximum number of features for which heatmaps are stacked. With more, they are side by side."""
MAX_LEGEND_ENTRIES = 9


class HeatmapPanel(NamedTuple):
    """The contents of one heatmap."""

    axes_label: str
    cells: np.ndarray
    """[time, feature]: NaN where not measured."""
    title: str
    legend: str
    colormap: Colormap


def build_heatmap_panel(series: SeriesView, use_direction: bool = False) -> HeatmapPanel:
    """Return the panel of the series' scores, or with `use_direction` that of its `direction` array."""
    cells = series.arrays["direction"][..., series.output] if use_direction else series.scores
    title, legend, is_direction = build_colour_legend(series.result, series.output, use_direction)
    return HeatmapPanel(
        "direction" if use_direction else "importance",
        np.where(np.isnan(series.arrays["values"]), np.nan, cells),
        title,
        legend,
        DIRECTION_COLORMAP if is_direction else IMPORTANCE_COLORMAP,
    )


def create_series_layout(
    views: Sequence[SeriesView], with_why: bool = False, notes: Sequence[str] = ()
) -> AbstractContextManager[Layout]:
    """Return the layout for `views` of one series, headed by its id, methods, statics, `notes` and any warnings."""
    methods = " and ".join(view.result.method for view in views) + (" and Why" if with_why else "")
    title = "  ·  ".join([f"Series {views[0].id}, by {methods}", *views[0].describe_statics()[:24], *notes])
    return create_titled_layout(
        title, views[0].schema, list(dict.fromkeys(line for view in views for line in format_warnings(view.result)))
    )


def find_visible_steps(series: SeriesView, time: TimeRange | None) -> slice:
    """Return the steps within `time`, or all steps for None. Raise `FitlightError` if the range contains none."""
    steps = series.time_axis.find_steps(time, len(series.prediction))
    if time and steps.start == steps.stop:
        raise FitlightError(
            f"`time` from {time[0]} to {time[1]} contains no step of series {series.id}, "
            f"which has {series.time_axis.format_interval(0, len(series.prediction) - 1)}"
        )
    return steps


def rank_features(views: Sequence[SeriesView], steps: slice) -> list[int]:
    """Return the indices of the top `MAX_FEATURE_ROWS` dynamic features in `steps`, weighting `views` equally."""
    importance = 1e-30 * views[0].measured[steps].any(0)  # Ties favour measured features.
    for view in views:
        # Squaring ranks one large score above many small ones.
        squares = np.square(view.scores[steps].astype(float))
        importance = importance + squares.sum(0) / (squares.sum() or 1)
    order = np.argsort(-importance, kind="stable").tolist()
    return [feature for feature in order if feature not in views[0].schema.context][:MAX_FEATURE_ROWS]


def set_time_limits(axes: Axes, series: SeriesView, steps: slice) -> None:
    """Limit the x axis to `steps`, with a margin of half a step."""
    axes.set_xlim(*series.time_axis.get_coordinates(np.array([steps.start - 0.5, steps.stop - 0.5])))
    axes.locator_params("x", steps=[1, 2, 5, 10])


def add_prediction(
    layout: Layout,
    series: SeriesView,
    episodes: Sequence[IntervalAttribution],
    steps: slice,
    left: float,
    right: float = PANEL_RIGHT_INCHES,
) -> None:
    """Append a panel of each output's prediction over time, with `episodes` shaded and numbered."""
    outputs = series.schema.outputs
    extra_legend_rows = (min(len(outputs), MAX_LEGEND_ENTRIES) - 1) // 3
    (axes,) = layout.add_axes_row(1.4, [(left, right)], above=0.35 + 0.2 * extra_legend_rows, below=0.15)
    times = series.coordinates
    expected = series.arrays.get("expected_prediction", series.prediction)
    for output, name in enumerate(outputs):
        axes.plot(
            times,
            series.prediction[:, output],
            marker="." if len(times) == 1 else "",
            label="model" if len(outputs) == 1 else f" {shorten_text(name, 24)}",
            color=PRIMARY_COLOUR if len(outputs) == 1 else None,
            linewidth=2 if output == series.output else 0.9,
        )
    if len(outputs) == 1 and "expected_prediction" in series.arrays:
        axes.plot(
            times,
            expected,
            color="#e08214",
            linewidth=0.7,
            zorder=1,
            label="expected, knowing which tests were made but not their results",
        )
    for number, episode in enumerate(episodes, 1):
        first, last = episode.clip_steps(steps)
        if first < last:
            colour = INCREASE_COLOUR if episode.change > 0 else DECREASE_COLOUR
            axes.axvspan(times[first], times[last], color=colour, alpha=0.12, linewidth=0)
            axes.text(
                times[[first, last]].mean(),
                0.98,
                str(number),
                weight="bold",
                color=colour,
                transform=axes.get_xaxis_transform(),
                ha="center",
                va="top",
            )
    if series.schema.task != "regression":
        peak = max(series.prediction[steps].max(), expected[steps].max(), 0.01)
        axes.set_ylim(-0.03 * peak, 1.22 * peak)
        axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= min(1, 1.22 * peak)])
    axes.legend(
        handles=axes.lines[:MAX_LEGEND_ENTRIES],
        loc="lower right",
        bbox_to_anchor=((FIGURE_WIDTH_INCHES - 0.1 - left) / (right - left), 1),
        ncols=3,
        frameon=False,
        fontsize=8.5,
        borderpad=0,
        columnspacing=1,
        handlelength=1.2,
    )
    axes.grid(axis="y", color="#e6e6e6")
    axes.set(ylabel=get_prediction_noun(series.schema, 0).split(" of ")[0], label="risk")
    set_time_limits(axes, series, steps)


def add_heatmaps(
    layout: Layout,
    series: SeriesView,
    panels: Sequence[HeatmapPanel],
    steps: slice,
    features: list[int],
    left: float,
    side_by_side: bool,
) -> None:
    """Append `panels` with their colour bars: side by side, or stacked and aligned with the prediction."""
    origin = float(series.time_axis.get_coordinates(steps.start))
    height = max(0.16 * len(features), 0.25 * min(len(features), MAX_STACKED_FEATURES))
    for row_panels in [panels] if side_by_side else [[panel] for panel in panels]:
        spans = compute_column_spans(len(row_panels), left) if side_by_side else [(left, PANEL_RIGHT_INCHES)]
        line_length = int((spans[0][1] - spans[0][0] + 0.2) / CHARACTER_WIDTH_INCHES)
        titles = [textwrap.fill(panel.title, line_length) for panel in row_panels]
        row = layout.add_axes_row(height, spans, above=0.4 + 0.17 * max(title.count("\n") for title in titles))
        legends = [textwrap.fill(panel.legend, line_length) for panel in row_panels]
        bars = layout.add_axes_row(
            0.08,
            [(start + 0.3, end - 0.3) for start, end in spans],
            above=0.22,
            below=0.42 + 0.17 * max(legend.count("\n") for legend in legends),
        )
        for panel, title, legend, axes, bar in zip(row_panels, titles, legends, row, bars, strict=True):
            image = draw_heatmap(axes, panel.cells[steps][:, features], series.schema.step, panel.colormap, origin)
            draw_colour_bar(image, bar, legend)
            set_row_labels(axes, [series.schema.names[feature] for feature in features] if axes is row[0] else [])
            axes.set(title=title, label=panel.axes_label)
            axes.set_xlabel(series.time_axis.axis_label, fontsize=9, labelpad=1)
    if np.isnan(panels[0].cells[steps][:, features]).any():
        layout.add_paragraph("Grey was not measured.", left, size=9, color=CAPTION_COLOUR)


def add_ground_truth(layout: Layout, series: SeriesView, steps: slice, features: list[int], left: float) -> None:
    """Append a heatmap of a simulator's ground-truth importance."""
    (axes,) = layout.add_axes_row(0.16 * len(features) + 0.2, [(left, PANEL_RIGHT_INCHES)])
    cells = np.maximum(series.arrays["truth"], 0.2 * series.arrays.get("truth_active", 0))[steps][:, features]
    start, end = series.time_axis.get_coordinates(np.array([steps.start - 0.5, steps.stop - 0.5]))
    axes.imshow(
        downsample_steps(cells).T,
        "Greys",
        vmin=0,
        vmax=1,
        aspect="auto",
        interpolation="nearest",
        extent=(start, end, len(features) - 0.5, -0.5),
    )
    set_row_labels(axes, [series.schema.names[feature] for feature in features])
    axes.set(title="Ground truth: black where a feature takes over, pale while it is active", label="truth")
