"""The JSON data that the page's scripts render. Its sentences and rankings are those of the text and the figures."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.reporting.text.attribution import (
    build_term_rows,
    describe_attribution,
    describe_term,
    format_attribution_value,
    get_prediction_noun,
)
from fitlight.reporting.text.cohort import describe_audit
from fitlight.reporting.text.colour_legend import build_colour_legend
from fitlight.reporting.text.story import CAVEAT, build_stories, format_series_heading, format_warnings
from fitlight.results.data import ResultData
from fitlight.results.interval_attribution import IntervalAttribution
from fitlight.results.series_view import SeriesView
from fitlight.results.statistics.audit import Audit, compute_audit
from fitlight.results.statistics.ranking import compute_series_totals, rank_features, rank_items

MAX_ITEMS = 60
"""The maximum number of items, per output, by whose effects the series can be sorted."""
MAX_CHART_ITEMS = 20
MAX_WATERFALL_TERMS = 6
MAX_GROUPINGS = 12


def build_metadata(result: ResultData, outputs: Sequence[int]) -> dict[str, Any]:
    """Return the names, units, legends and warnings that all views share."""
    schema = result.schema
    colour_modes = ["score", "direction"] if "direction" in result else ["score"]
    return {
        "features": [{"name": feature.name, "unit": feature.unit} for feature in schema.features],
        "outputs": [
            {
                "name": schema.outputs[output],
                "subject": get_prediction_noun(schema, output),
                "colours": {
                    mode: build_colour_legend(result, output, mode == "direction")._asdict() for mode in colour_modes
                },
            }
            for output in outputs
        ],
        "allOutputs": len(schema.outputs),
        "unit": schema.time_unit,
        "step": schema.step,
        "method": f"{result.method} and Why" if "level_value" in result else result.method,
        "bounded": schema.task != "regression",
        "labelled": "label" in result,
        "caveat": CAVEAT,
        "warnings": format_warnings(result),
        "total": len(result),
    }


def build_cohort_payload(
    result: ResultData, output: int, selected_by: str, threshold: float
) -> tuple[dict[str, Any], np.ndarray]:
    """Return the cohort's chart for `output`, and the [series, item] effects that it summarises.

    The chart has bars for each grouping, where "" is no grouping, and the indices of the items that it draws.
    The groupings include `selected_by`, and that by alarm uses `threshold`.
    """
    if "level_value" in result:
        cohort_audit = compute_audit(result, output)
        bars = {"": _build_bars(cohort_audit, {"all": np.ones(len(result), bool)})}
        candidates = ["label", "alarm", *cohort_audit.static_variables][:MAX_GROUPINGS]
        for by in filter(None, [selected_by, *(by for by in candidates if by.casefold() != selected_by.casefold())]):
            with suppress(FitlightError):
                bars[by] = _build_bars(cohort_audit, cohort_audit.group_series(by, threshold))
        chart = {
            "words": f"{describe_audit(cohort_audit)} Lines are 95% intervals over patients.",
            "items": cohort_audit.labels[:MAX_ITEMS],
            "kinds": cohort_audit.kinds[:MAX_ITEMS],
        }
        effects = cohort_audit.attributions[:, :MAX_ITEMS]
    else:
        totals = compute_series_totals(result, output)
        features = rank_features(result, totals.mean(0), MAX_ITEMS)
        bars = {
            "": [{"name": "all", "mean": _round_values(totals.mean(0)[features], 3), "margin": [0] * len(features)}]
        }
        chart = {
            "words": f"{build_colour_legend(result, output).title}, in total per series. "
            "Without Why, statics and measuring are not shown.",
            "items": [result.schema.names[feature] for feature in features],
            "kinds": ["value"] * len(features),
        }
        effects = totals[:, features]
    rankings = {by: rank_items([group["mean"] for group in groups], MAX_CHART_ITEMS) for by, groups in bars.items()}
    return {**chart, "by": bars, "rankings": rankings}, effects


def _build_bars(cohort_audit: Audit, groups: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """Return the label, and the [item] means and margins, of each group."""
    estimates = {f"{name} ({mask.sum():,})": cohort_audit.estimate_reliance(mask) for name, mask in groups.items()}
    return [
        {
            "name": name,
            "mean": _round_values(mean[:MAX_ITEMS], 3),
            "margin": _round_values(np.nan_to_num(margin[:MAX_ITEMS]), 2),
        }
        for name, (mean, margin) in estimates.items()
    ]


def build_series_payload(
    views: Sequence[SeriesView], effects: Sequence[np.ndarray], row: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a series' entry in the list of stays, and the data of its detail view, which has only measured cells.

    Args:
        views: The series, once for each of the page's outputs.
        effects: The cohort's [series, item] effects, for each of those outputs.
        row: The series' index in `effects`.
    """
    series = views[0]
    step_count = len(series.prediction)
    measured_steps = {
        feature: np.flatnonzero(series.measured[:, feature])
        for feature in np.flatnonzero(series.measured.any(0)).tolist()
    }

    def round_measured_cells(cells: np.ndarray, digits: int) -> list[list[float]]:
        return [_round_values(cells[steps, feature], digits) for feature, steps in measured_steps.items()]

    summaries = []
    outputs = []
    for view, output_effects in zip(views, effects, strict=True):
        episodes = view.get_episodes()
        level = view.get_level()
        summaries.append(_summarise_output(view, episodes, output_effects[row]))
        expected = view.arrays.get("expected_prediction")
        direction = view.arrays.get("direction")
        outputs.append(
            {
                "heading": format_series_heading(view),
                "prediction": _round_values(view.prediction[:, view.output], 3),
                "expected": None if expected is None else _round_values(expected[:, view.output], 3),
                "accounts": [_build_waterfall(attribution) for attribution in (*episodes, level) if attribution],
                "stories": [] if level else build_stories(view),
                "score": round_measured_cells(view.scores, 2),
                "direction": None if direction is None else round_measured_cells(direction[..., view.output], 2),
            }
        )
    return {"id": series.id, "steps": step_count, "outputs": summaries}, {
        "facts": series.describe_statics(),
        "axis": series.time_axis.axis_label,
        "origin": float(series.time_axis.get_coordinates(0)),
        "times": [series.time_axis.format_step(step) for step in range(step_count)]
        if series.time_axis.origin
        else None,
        "features": list(measured_steps),
        "gaps": [np.diff(steps, prepend=0).tolist() for steps in measured_steps.values()],
        "values": round_measured_cells(series.arrays["values"], 5),
        "outputs": outputs,
    }


def _summarise_output(view: SeriesView, episodes: list[IntervalAttribution], effects: np.ndarray) -> dict[str, Any]:
    """Return the sort keys of a series in the list of stays, with its [item] `effects`, and its largest episode."""
    prediction = view.prediction[:, view.output]
    last, peak, span = _round_values(np.array([prediction[-1], prediction.max(), np.ptp(prediction)]), 3)
    label = float(np.fmax.reduce(view.arrays["label"][:, view.output])) if "label" in view.arrays else np.nan
    episode = max(episodes, key=lambda episode: abs(episode.change), default=None)
    causes = (
        "; ".join(describe_term(episode, term) for term in episode.get_terms() if term.is_main_cause) if episode else ""
    )
    return {
        "last": last,
        "peak": peak,
        "span": span,
        "label": None if np.isnan(label) else round(label, 4),
        "reason": f"{'Rose' if episode.change > 0 else 'Fell'}: {causes or 'no new value'}" if episode else "",
        "effects": [float(f"{effect:.2g}") for effect in effects.tolist()],
    }


def _build_waterfall(attribution: IntervalAttribution) -> dict[str, Any]:
    """Return the story and the waterfall of `attribution`. Each number is followed by its display text."""
    return {
        "start": attribution.start,
        "end": attribution.end,
        "story": describe_attribution(attribution),
        "ends": [
            [float(f"{value:.6g}"), format_attribution_value(attribution, value)]
            for value in (attribution.before, attribution.after)
        ],
        "rows": [
            [kind, text, float(f"{value:.3g}"), format_attribution_value(attribution, value, "+")]
            for kind, text, value in build_term_rows(attribution, MAX_WATERFALL_TERMS)
        ],
    }


def _round_values(array: np.ndarray, digits: int) -> list[float]:
    """Round `array` to `digits` significant digits. Whole numbers become `int`, which is shorter in JSON."""
    rounded = (float(f"{value:.{digits}g}") for value in array.tolist())
    return [int(value) if value.is_integer() else value for value in rounded]
