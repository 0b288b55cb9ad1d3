"""Figures of a generator's skill, calibration and forecasts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fitlight.core.schema import Feature, Schema
from fitlight.reporting.plots.heatmap import MAX_FEATURE_ROWS, set_row_labels
from fitlight.reporting.plots.layout import (
    FIGURE_WIDTH_INCHES,
    compute_column_spans,
    compute_label_margin,
    create_titled_layout,
)
from fitlight.reporting.plots.style import (
    CAPTION_COLOUR,
    INCREASE_COLOUR,
    PRIMARY_COLOUR,
    StyledFigure,
    format_feature_label,
)
from fitlight.results.time_axis import TimeAxis


class Forecast(NamedTuple):
    """One feature's measurements and forecast quantiles, in the feature's unit."""

    feature: Feature
    values: np.ndarray
    """[time]: NaN where not measured."""
    quantiles: np.ndarray
    """[5, time]: at 5%, 25%, 50%, 75% and 95%."""


def plot_generator_quality(
    title: str, schema: Schema, table: Mapping[str, np.ndarray], warnings: Sequence[str]
) -> StyledFigure:
    """Return a figure of the skill and the interval coverage of the most frequently measured features.

    `table` holds the columns of a `GeneratorReport`.
    """
    features = np.argsort(-table["measurements"], kind="stable")[:MAX_FEATURE_ROWS]
    features = features[np.argsort(-table["skill"][features], kind="stable")]
    labels = [f"{table['feature'][feature]} ({table['measurements'][feature]:,})" for feature in features]
    rows = np.arange(len(features))
    with create_titled_layout(title, schema, warnings) as layout:
        layout.add_paragraph(
            "Skill is the share of a random walk's error (CRPS) that the generator removes. If it is calibrated, its "
            "intervals hold 50% and 90% of the values; a discrete feature has none. In brackets, the measurements.",
            color=CAPTION_COLOUR,
        )
        skill_axes, coverage_axes = layout.add_axes_row(
            0.17 * len(rows) + 0.2, compute_column_spans(2, compute_label_margin(labels), gap=0.4), above=0.3
        )
        skills = table["skill"][features]
        skill_axes.barh(
            rows, skills.clip(-1), color=[PRIMARY_COLOUR if skill > 0 else INCREASE_COLOUR for skill in skills]
        )
        skill_axes.axvline(0, color="#999999", linewidth=0.8)
        skill_axes.set_title("Skill: 0 is a random walk's")
        for percent, colour in ((50, "#e08214"), (90, PRIMARY_COLOUR)):
            coverage_axes.axvline(percent / 100, color=colour, linewidth=0.8)
            coverage_axes.plot(table[f"within_{percent}"][features], rows, "o", color=colour, markersize=4)
        coverage_axes.set(
            title="Share within the 50% and 90% intervals", xlim=(-0.02, 1.02), xticks=[0, 0.25, 0.5, 0.75, 0.9, 1]
        )
        coverage_axes.grid(axis="y", color="#eeeeee")
        for axes in (skill_axes, coverage_axes):
            set_row_labels(axes, labels if axes is skill_axes else [""] * len(labels))
            axes.set_ylim(len(rows) - 0.4, -0.6)
        return layout.finish_figure()


def plot_forecasts(
    title: str, time_axis: TimeAxis, forecasts: Sequence[Forecast], warnings: Sequence[str]
) -> StyledFigure:
    """Return a figure with one panel per forecast: its median and intervals, and the measured values."""
    with create_titled_layout(title, time_axis.schema, warnings) as layout:
        layout.add_paragraph(
            "Each step's forecast from earlier steps: its median, and 50% and 90% intervals. Dots were measured.",
            color=CAPTION_COLOUR,
        )
        for feature, values, (lower_90, lower_50, median, upper_50, upper_90) in forecasts:
            (axes,) = layout.add_axes_row(1.1, [(0.8, FIGURE_WIDTH_INCHES - 0.2)], above=0.35, below=0.15)
            times = time_axis.get_coordinates(np.arange(len(values)))
            for lower, upper in ((lower_90, upper_90), (lower_50, upper_50)):
                axes.fill_between(times, lower, upper, step="mid", color="#7fb8d9", alpha=0.4, linewidth=0)
            axes.step(times, median, where="mid", color="#2166ac", linewidth=1)
            is_outside = (values < lower_90) | (values > upper_90)
            axes.scatter(times, values, 12, np.where(is_outside, INCREASE_COLOUR, PRIMARY_COLOUR).tolist(), zorder=3)
            axes.set(title=format_feature_label(feature), label=feature.name)
        axes.set_xlabel(time_axis.axis_label)
        layout.add_paragraph("Red lies outside the 90% interval.", 0.8, size=9, color=CAPTION_COLOUR, above=0.3)
        return layout.finish_figure()
