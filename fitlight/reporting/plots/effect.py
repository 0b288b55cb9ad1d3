"""Dependence plots: a feature's value against its attribution, over the cohort."""

import textwrap

import numpy as np
from matplotlib.axes import Axes

from fitlight.core.errors import FitlightError
from fitlight.reporting.plots.layout import compute_column_spans, create_titled_layout
from fitlight.reporting.plots.style import CAPTION_COLOUR, PRIMARY_COLOUR, StyledFigure, format_feature_label
from fitlight.reporting.text.attribution import get_prediction_noun
from fitlight.reporting.text.colour_legend import build_colour_legend
from fitlight.reporting.text.story import format_warnings
from fitlight.results.data import ResultData
from fitlight.results.statistics.audit import compute_audit

MAX_SAMPLED_POINTS = 5000
QUANTILE_BIN_COUNT = 10


def plot_effect(result: ResultData, feature_index: int, output: int | None) -> StyledFigure:
    """Return a figure with a point per series from `Why`, and a point per measurement from the method's scores.

    The first panel is omitted if `result` has no attributions from `Why`, and the second if the feature is static.
    """
    feature = result.schema.features[feature_index]
    has_why = "level_value" in result
    if output is None:
        output = compute_audit(result).output if has_why else 0
    quantity = get_prediction_noun(result.schema, output)
    name = format_feature_label(feature)
    panels = []
    if has_why:
        panels.append(
            (
                "Each series, by Why",
                name if feature.context else f"{name}, mean so far",
                f"added to the {quantity}, against a typical patient",
                _compute_series_means(result, feature_index, output),
                result["level_value"][:, feature_index, output],
            )
        )
    if not feature.context:
        y_label = (
            f"moved the {quantity}, against what was expected"
            if "direction" in result
            else build_colour_legend(result, output).title.lower()
        )
        panels.append(
            (f"Each measurement, by {result.method}", name, y_label, *_read_measurements(result, feature_index, output))
        )
    if not panels:
        raise FitlightError(f"`feature` {feature.name} is static, and only Why attributes to it: explain with why=True")
    with create_titled_layout(
        f"{feature.name}: value against effect, over {len(result):,} series", result.schema, format_warnings(result)
    ) as layout:
        row = layout.add_axes_row(3.0, compute_column_spans(len(panels), 1.1, gap=1.1), below=0.55)
        for axes, (title, x_label, y_label, values, effects) in zip(row, panels, strict=True):
            _draw_dependence(axes, values, effects)
            axes.set(title=title, xlabel=textwrap.fill(x_label, 42), ylabel=textwrap.fill(y_label, 38))
        layout.add_paragraph("Orange joins the mean effects of tenths of the values.", size=9, color=CAPTION_COLOUR)
        return layout.finish_figure()


def _compute_series_means(result: ResultData, feature: int, output: int) -> np.ndarray:
    """Return each series' mean of `feature` up to its `level_step`, shaped [series]. It is NaN without measurements."""
    means = []
    for values, level_step in result.iterate_blocks("values", "level_step"):
        column = np.where(np.arange(values.shape[1]) <= level_step[:, output, None], values[..., feature], np.nan)
        counts = (~np.isnan(column)).sum(1)
        means.append(np.where(counts, np.nansum(column, 1) / counts.clip(1), np.nan))
    return np.concatenate(means)


def _read_measurements(result: ResultData, feature: int, output: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the effects of all measurements of `feature`, each shaped [measurement]."""
    array_name = "direction" if "direction" in result else result.output_scores_name or "scores"
    blocks = []
    for values, effects in result.iterate_blocks("values", array_name):
        measured = ~np.isnan(values[..., feature])
        feature_effects = effects[..., feature] if array_name == "scores" else effects[..., feature, output]
        blocks.append((values[..., feature][measured], feature_effects[measured]))
    values, effects = map(np.concatenate, zip(*blocks, strict=True))
    return values, np.abs(effects) if result.signed and not result.has_directions else effects


def _draw_dependence(axes: Axes, values: np.ndarray, effects: np.ndarray) -> None:
    """Draw a scatter plot, and a line through the mean of each quantile bin, or of each value if there are few."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    values = values[order]
    effects = effects[order]
    axes.axhline(0, color="#999999", linewidth=0.8)
    # Subsample evenly, but always include the largest effects.
    sample = np.union1d(
        np.arange(0, len(values), len(values) // MAX_SAMPLED_POINTS + 1), np.argsort(np.abs(effects))[-200:]
    )
    axes.scatter(
        values[sample], effects[sample], 7, PRIMARY_COLOUR, alpha=0.35, linewidths=0, rasterized=len(sample) > 1000
    )
    if len(values) >= 2 * QUANTILE_BIN_COUNT:
        bins = np.searchsorted(np.quantile(values, np.arange(1, QUANTILE_BIN_COUNT) / QUANTILE_BIN_COUNT), values)
        _, bins, counts = np.unique(
            values if len(np.unique(values)) <= QUANTILE_BIN_COUNT else bins, return_inverse=True, return_counts=True
        )
        axes.plot(
            np.bincount(bins, values) / counts, np.bincount(bins, effects) / counts, "o-", color="#e08214", markersize=3
        )
    if len(values) and values[0] > 0 and values[-1] > 20 * np.median(values):
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
