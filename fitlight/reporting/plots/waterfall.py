"""Waterfall chart of an `IntervalAttribution`."""

from collections.abc import Sequence

from fitlight.reporting.plots.layout import (
    CHARACTER_WIDTH_INCHES,
    FIGURE_WIDTH_INCHES,
    create_titled_layout,
    estimate_text_width,
)
from fitlight.reporting.plots.style import (
    DECREASE_COLOUR,
    INCREASE_COLOUR,
    PRIMARY_COLOUR,
    StyledFigure,
    shorten_labels,
)
from fitlight.reporting.text.attribution import (
    build_term_rows,
    describe_attribution,
    format_attribution_value,
    get_prediction_noun,
)
from fitlight.results.interval_attribution import IntervalAttribution


def plot_waterfall(
    interval: IntervalAttribution, top: int = 10, title_prefix: str = "", warnings: Sequence[str] = ()
) -> StyledFigure:
    """Return a figure that goes from `interval.before` to `interval.after`, with a bar for each of the `top` terms."""
    rows = build_term_rows(interval, top)
    labels = [
        "a typical patient" if interval.start is None else interval.time_axis.format_step(interval.start),
        *shorten_labels([label for _, label, _ in rows], 58),
        interval.time_axis.format_step(interval.end),
    ]
    with create_titled_layout(
        f"{title_prefix}by Why" if title_prefix else "By Why", interval.schema, warnings
    ) as layout:
        layout.add_paragraph(describe_attribution(interval))
        left = 0.25 + 0.92 * CHARACTER_WIDTH_INCHES * max(map(estimate_text_width, labels))
        (axes,) = layout.add_axes_row(0.3 * len(labels), [(left, FIGURE_WIDTH_INCHES - 0.2)], above=0.1, below=0.5)
        totals = [interval.before]
        for y, (kind, _, attribution) in enumerate(rows, 1):
            sign_colour = INCREASE_COLOUR if attribution > 0 else DECREASE_COLOUR
            axes.barh(
                y,
                attribution,
                height=0.66,
                left=totals[-1],
                color="#9aa5af" if kind in ("others", "rest") else sign_colour,
                hatch="///" if kind == "measuring" else None,
                edgecolor="white",
                linewidth=0,
            )
            axes.annotate(
                format_attribution_value(interval, attribution, "+"),
                (totals[-1] + max(attribution, 0), y),
                (4, 0),
                textcoords="offset points",
                va="center",
            )
            totals.append(totals[-1] + attribution)
        axes.vlines(totals, range(len(totals)), range(1, len(totals) + 1), color="#777777", linewidth=0.7)
        axes.set_yticks(range(len(labels)), labels)
        for y, value in ((0, interval.before), (len(totals), interval.after)):
            axes.plot(value, y, "o", color=PRIMARY_COLOUR)
            axes.annotate(
                format_attribution_value(interval, value),
                (value, y),
                (8, 0),
                textcoords="offset points",
                va="center",
                weight="bold",
            )
            axes.get_yticklabels()[y].set_fontweight("bold")
        x_range = (max(totals) - min(totals)) or 1e-3
        axes.set(
            xlim=(min(totals) - 0.04 * x_range, max(totals) + 0.16 * x_range),
            ylim=(len(totals) + 0.6, -0.6),
            xlabel=get_prediction_noun(interval.schema, interval.output),
        )
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        return layout.finish_figure()
