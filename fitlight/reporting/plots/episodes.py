"""The episode panel: one row per feature, with its readings drawn over its attribution in each episode."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from fitlight.reporting.plots.heatmap import set_row_labels
from fitlight.reporting.plots.style import DECREASE_COLOUR, INCREASE_COLOUR, PRIMARY_COLOUR, shorten_text
from fitlight.reporting.text.attribution import format_attribution_value
from fitlight.reporting.text.tables import format_measurement
from fitlight.results.interval_attribution import IntervalAttribution
from fitlight.results.series_view import SeriesView

MAX_RANKED_ROWS = 8
"""The maximum number of rows, except for those of main causes and of requested features."""
MIN_LABELLED_FRACTION = 0.08
"""The smallest attribution that gets a text label, as a fraction of its episode's change in prediction."""


class EpisodeRow(NamedTuple):
    """A row of the panel. `kind` is that of an `AttributionTerm`."""

    kind: str
    feature: int
    label: str


def select_episode_rows(
    series: SeriesView, episodes: Sequence[IntervalAttribution], features: Sequence[int], only_features: bool
) -> list[EpisodeRow]:
    """Return the rows with the largest total attribution first, and then those of the remaining `features`.

    With `only_features`, return all rows of `features` and no others. Otherwise return the first `MAX_RANKED_ROWS`,
    and any later row that is a main cause of an episode.
    """
    totals: dict[tuple[str, int], float] = {}
    terms = [term for episode in episodes for term in episode.get_terms()]
    for term in terms:
        totals[term.kind, term.feature] = totals.get((term.kind, term.feature), 0) + abs(term.attribution)
    ranked = sorted((key for key in totals if totals[key] > 0.01 * max(totals.values())), key=lambda key: -totals[key])
    main_causes = {(term.kind, term.feature) for term in terms if term.is_main_cause}
    candidates = dict.fromkeys([*ranked, *(("value", feature) for feature in features)])
    return [
        EpisodeRow(kind, feature, ("" if kind == "value" else "measuring ") + series.schema.names[feature])
        for rank, (kind, feature) in enumerate(candidates)
        if (feature in features if only_features else rank < MAX_RANKED_ROWS or (kind, feature) in main_causes)
    ]


def draw_episode_panel(
    axes: Axes, series: SeriesView, episodes: Sequence[IntervalAttribution], rows: Sequence[EpisodeRow], steps: slice
) -> None:
    """Draw `rows`, shading each episode by the row's attribution. Each row's value range is printed at its right."""
    max_attribution = max(
        (abs(term.attribution) for episode in episodes for term in episode.get_terms()[:1]), default=1
    )
    for y, row in enumerate(rows):
        for episode in episodes:
            attribution = float((episode.value if row.kind == "value" else episode.measuring)[row.feature])
            start, end = series.time_axis.get_coordinates(np.array(episode.clip_steps(steps)))
            colour = INCREASE_COLOUR if attribution > 0 else DECREASE_COLOUR
            axes.fill_between(
                [start, end], y - 0.5, y + 0.5, color=colour, alpha=0.5 * abs(attribution) / max_attribution, lw=0
            )
            if abs(attribution) >= MIN_LABELLED_FRACTION * abs(episode.change):
                axes.text(
                    (start + end) / 2,
                    y - 0.44,
                    format_attribution_value(episode, attribution, "+"),
                    ha="center",
                    va="top",
                    size=9,
                    weight="bold",
                    color=colour,
                    bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.8},
                )
        summary = _draw_readings(axes, series, row, y, steps)
        axes.text(1.008, y, summary, transform=axes.get_yaxis_transform(), va="center", size=8, color="#444444")
    axes.hlines(np.arange(len(rows)) - 0.5, 0, 1, transform=axes.get_yaxis_transform(), color="#dddddd", linewidth=0.7)
    set_row_labels(axes, [row.label for row in rows])
    title = "What drove the episodes: Why's parts, over the readings" if episodes else "Readings of the top features"
    axes.set(ylim=(len(rows) - 0.5, -0.5), title=title, label="drivers")
    axes.set_xlabel(series.time_axis.axis_label, fontsize=9, labelpad=1)


def _draw_readings(axes: Axes, series: SeriesView, row: EpisodeRow, y: int, steps: slice) -> str:
    """Draw a row's readings, scaled to its height, and return their range as text.

    A "measuring" row has a tick for each reading instead, and its text is the number of readings.
    """
    column = series.arrays["values"][steps, row.feature]
    times = series.coordinates[steps][~np.isnan(column)]
    values = column[~np.isnan(column)]
    if row.kind == "measuring" or not len(values):
        axes.plot(times, np.full(len(times), y + 0.2), "|", color=PRIMARY_COLOUR, markersize=8)
        return f"{len(times)} time{'' if len(times) == 1 else 's'}" if len(times) else "not measured"
    low, high = values.min(), values.max()
    heights = y + 0.04 - 0.7 * (values - (low + high) / 2) / ((high - low) or 1)
    axes.step([*times, series.coordinates[steps][-1]], [*heights, heights[-1]], where="post", color="#7f99b0", lw=0.8)
    axes.plot(times, heights, ".", color=PRIMARY_COLOUR, markersize=4 if len(series.coordinates) < 100 else 2)
    unit = shorten_text(series.schema.features[row.feature].unit, 7)
    return (
        f"{format_measurement(low)} to {format_measurement(high)} {unit}"
        if high > low
        else f"{format_measurement(low)} {unit}"
    )
