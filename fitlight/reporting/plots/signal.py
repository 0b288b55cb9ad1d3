"""Line plots of one series' readings, with each reading coloured by its score."""

import textwrap

import numpy as np
from matplotlib.cm import ScalarMappable

from fitlight.reporting.plots.heatmap import create_sqrt_norm, draw_colour_bar
from fitlight.reporting.plots.layout import FIGURE_WIDTH_INCHES
from fitlight.reporting.plots.panels import (
    add_prediction,
    build_heatmap_panel,
    create_series_layout,
    find_visible_steps,
    rank_features,
    set_time_limits,
)
from fitlight.reporting.plots.style import PRIMARY_COLOUR, StyledFigure, format_feature_label
from fitlight.results.series_view import SeriesView
from fitlight.results.time_axis import TimeRange

DEFAULT_FEATURE_COUNT = 4
PANEL_SPAN_INCHES = (0.8, FIGURE_WIDTH_INCHES - 0.2)


def plot_signal(series: SeriesView, time: TimeRange | None, features: list[int] | None) -> StyledFigure:
    """Return a figure of the prediction above one line plot per feature: by default, the most important features."""
    steps = find_visible_steps(series, time)
    features = features or rank_features([series], steps)[:DEFAULT_FEATURE_COUNT]
    panel = build_heatmap_panel(series)
    colour_scale = ScalarMappable(create_sqrt_norm(panel.cells[steps][:, features]), panel.colormap)
    times = series.coordinates[steps]
    with create_series_layout([series]) as layout:
        add_prediction(layout, series, [], steps, *PANEL_SPAN_INCHES)
        for index in features:
            feature = series.schema.features[index]
            (axes,) = layout.add_axes_row(1.0, [PANEL_SPAN_INCHES], above=0.35, below=0.15)
            values = series.arrays["values"][steps, index]
            scores = panel.cells[steps, index]
            measured = np.flatnonzero(~np.isnan(values))
            axes.plot(times[measured], values[measured], color="#7f99b0", linewidth=1, zorder=1)
            order = measured[np.argsort(np.abs(scores[measured]))]  # The largest scores are drawn last, on top.
            axes.scatter(
                times[order],
                values[order],
                s=14 + 110 * np.abs(scores[order]) / colour_scale.get_clim()[1],
                c=colour_scale.to_rgba(scores[order]),
                edgecolors=PRIMARY_COLOUR,
                linewidths=0.4,
            )
            axes.set(
                title=format_feature_label(feature) + ("" if len(measured) else ": not measured"),
                label=feature.name,
                ymargin=0.15,
            )
            set_time_limits(axes, series, steps)
        axes.set_xlabel(series.time_axis.axis_label)
        (bar,) = layout.add_axes_row(0.08, [(2.4, FIGURE_WIDTH_INCHES - 1.8)], above=0.45, below=0.55)
        draw_colour_bar(colour_scale, bar, textwrap.fill(f"{panel.title}: {panel.legend}", 95))
        return layout.finish_figure()
