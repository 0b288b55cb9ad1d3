"""The main figure of one series: its prediction, its episodes' attributions, and the method's scores."""

from fitlight.reporting.plots.episodes import draw_episode_panel, select_episode_rows
from fitlight.reporting.plots.layout import compute_label_margin
from fitlight.reporting.plots.panels import (
    MAX_STACKED_FEATURES,
    PANEL_RIGHT_INCHES,
    add_ground_truth,
    add_heatmaps,
    add_prediction,
    build_heatmap_panel,
    create_series_layout,
    find_visible_steps,
    rank_features,
    set_time_limits,
)
from fitlight.reporting.plots.style import CAPTION_COLOUR, StyledFigure
from fitlight.reporting.text.attribution import describe_attribution
from fitlight.results.series_view import SeriesView
from fitlight.results.time_axis import TimeRange


def plot_series(series: SeriesView, time: TimeRange | None = None, features: list[int] | None = None) -> StyledFigure:
    """Return the figure of `series`. By default it covers all steps and the most important features."""
    steps = find_visible_steps(series, time)
    episodes = series.get_episodes()
    level = series.get_level()
    visible_features = features or rank_features([series], steps)
    visible_episodes = {
        number: episode
        for number, episode in enumerate(episodes, 1)
        if episode.end > steps.start and (episode.start or 0) < steps.stop - 1
    }
    rows = select_episode_rows(series, [*visible_episodes.values()], visible_features, features is not None)
    left = compute_label_margin(
        [*(series.schema.names[feature] for feature in visible_features), *(row.label for row in rows)]
    )
    hidden_count = len(series.schema.features) - len(series.schema.context) - len(visible_features)
    notes = [f"{hidden_count} less important features not shown"] if features is None and hidden_count else []
    with create_series_layout([series], with_why=level is not None, notes=notes) as layout:
        for number, episode in visible_episodes.items():
            layout.add_paragraph(f"{number}.  {describe_attribution(episode)}")
        if level and steps.start <= level.end < steps.stop:
            layout.add_paragraph(f"At {describe_attribution(level)}", color=CAPTION_COLOUR)
        add_prediction(layout, series, episodes, steps, left)
        (episode_axes,) = layout.add_axes_row(0.4 * len(rows), [(left, PANEL_RIGHT_INCHES)], below=0.35)
        draw_episode_panel(episode_axes, series, [*visible_episodes.values()], rows, steps)
        set_time_limits(episode_axes, series, steps)
        panels = [build_heatmap_panel(series)]
        if "direction" in series.arrays:
            panels.append(build_heatmap_panel(series, use_direction=True))
        side_by_side = len(visible_features) > MAX_STACKED_FEATURES and len(panels) > 1
        add_heatmaps(layout, series, panels, steps, visible_features, left, side_by_side)
        if "truth" in series.arrays:
            add_ground_truth(layout, series, steps, visible_features, left)
        return layout.finish_figure()
