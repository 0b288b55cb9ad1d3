"""Side-by-side comparison of two methods' scores for one series."""

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.reporting.plots.layout import FIGURE_WIDTH_INCHES, compute_label_margin
from fitlight.reporting.plots.panels import (
    add_heatmaps,
    add_prediction,
    build_heatmap_panel,
    create_series_layout,
    find_visible_steps,
    rank_features,
)
from fitlight.reporting.plots.style import StyledFigure
from fitlight.results.series_view import SeriesView
from fitlight.results.time_axis import TimeRange


def plot_comparison(
    first: SeriesView, second: SeriesView, time: TimeRange | None, features: list[int] | None
) -> StyledFigure:
    """Return a figure of the prediction above one heatmap for each view. The views must have equal predictions."""
    is_comparable = first.schema.names == second.schema.names and first.prediction.shape == second.prediction.shape
    if not is_comparable or not np.allclose(first.prediction, second.prediction, rtol=1e-3, atol=1e-3):
        raise FitlightError(f"the two results differ in the features, steps or predictions of series {first.id}")
    steps = find_visible_steps(first, time)
    features = features or rank_features([first, second], steps)
    left = compute_label_margin(first.schema.names[feature] for feature in features)
    with create_series_layout([first, second]) as layout:
        add_prediction(layout, first, [], steps, left, FIGURE_WIDTH_INCHES - 0.2)
        add_heatmaps(
            layout,
            first,
            [build_heatmap_panel(first), build_heatmap_panel(second)],
            steps,
            features,
            left,
            side_by_side=True,
        )
        return layout.finish_figure()
