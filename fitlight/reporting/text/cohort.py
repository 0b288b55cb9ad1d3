"""The text overview of a cohort: the audit, the series with the largest changes, and the method's summed scores."""

from collections.abc import Iterator

import numpy as np

from fitlight.reporting.text.attribution import choose_decimals, get_prediction_noun
from fitlight.reporting.text.story import CAVEAT, build_main_story, format_warnings
from fitlight.reporting.text.tables import escape_unprintable, format_bounds, format_fixed, format_table
from fitlight.results.data import ResultData
from fitlight.results.series_view import SeriesView
from fitlight.results.statistics.audit import Audit, Estimate
from fitlight.results.statistics.ranking import compute_cohort_totals, find_dominant_values, rank_features, rank_items

NO_RELIANCE_TEXT = "The model gives every series the prediction of a typical patient: it relies on nothing."


def iterate_overview(
    result: ResultData, audit: Audit | None, groups: dict[str, np.ndarray], max_rows: int, output: int | None
) -> Iterator[str]:
    """Yield the paragraphs of the overview.

    Args:
        result: The cohort's result.
        audit: Its audit, or None for a result without `Why`.
        groups: The [series] masks of the groups to compare, by name. It is empty for no comparison.
        max_rows: The maximum number of rows in each table and list.
        output: The output to describe. By default each story is of the output with the widest range in its series.
    """
    yield "{:,} series × {:,} steps × {:,} features. {}".format(*result["scores"].shape, CAVEAT)
    yield from format_warnings(result)
    if audit is None:
        yield "This result was made without Why, so it cannot show what the model owes to statics or to measuring."
    elif not audit.names:
        yield NO_RELIANCE_TEXT
    else:
        yield escape_unprintable(describe_audit(audit))
        yield _format_group_table(audit, groups, max_rows) if groups else _format_reliance_table(audit, max_rows)
    story_lines = [
        escape_unprintable(f"  {series_id}  {build_main_story(SeriesView(result, series_id, output))}")
        for series_id in result.most_moved(max_rows, output)
    ]
    yield "\n".join(["The series that moved most, each with its largest move:", *story_lines])
    scored_output = output if result.output_scores_name else None
    suffix = "" if scored_output is None else escape_unprintable(f" for {result.schema.outputs[scored_output]}")
    yield f"The measurements' scores by {result.method}{suffix}, summed:"
    yield _format_totals_table(result, max_rows, scored_output)


def describe_audit(audit: Audit) -> str:
    """Return the sentence that introduces the table or the chart of `audit`."""
    schema = audit.result.schema
    adjective = "highest" if schema.label_per == "step" and schema.task != "regression" else "last"
    return (
        f"What the model relies on: how far each part moves a series' {adjective} "
        f"{get_prediction_noun(schema, audit.output)} "
        "from a typical patient's, on average."
    )


def _format_estimate(estimate: Estimate, item: int, decimals: int, sign: str = "") -> tuple[str, str]:
    """Format the mean of `item` and its interval. Without `sign` it is a magnitude, so the interval is clipped at 0."""
    mean = estimate.mean[item]
    margin = estimate.margin[item]
    bounds = (mean - margin if sign else max(mean - margin, 0), mean + margin)
    return format_fixed(mean, decimals, sign), format_bounds(bounds, sign, decimals) if np.isfinite(margin) else "–"


def _format_reliance_table(audit: Audit, max_rows: int) -> str:
    """Return a table of the items with the highest reliance over all series, and the fraction of each kind."""
    estimate = audit.estimate_reliance(np.ones(len(audit.result)))
    decimals = choose_decimals(estimate.mean[0]) + 1
    rows = []
    for item in rank_items([estimate.mean], max_rows):
        dominant = audit.find_dominant_series(item)
        note = f"{dominant[1]:.0%} of it is from series {', '.join(dominant[0])}" if dominant else ""
        rows.append([audit.names[item], audit.kinds[item], *_format_estimate(estimate, item, decimals), note])
    fractions = {
        kind: estimate.mean[np.array(audit.kinds) == kind].sum() / estimate.mean.sum()
        for kind in ("value", "measuring", "static")
    }
    summary = "In all: values {value:.0%}, measuring {measuring:.0%}, statics {static:.0%}.".format(**fractions)
    return f"{_format_table_with_notes(['feature', 'kind', 'mean size', '95%, over patients'], rows)}\n\n{summary}"


def _format_group_table(audit: Audit, groups: dict[str, np.ndarray], max_rows: int) -> str:
    """Return a table of the items with the highest reliance in any group. Two groups also get their difference."""
    columns = [(name, audit.estimate_reliance(mask), "") for name, mask in groups.items()]
    group_means = [estimate.mean for _, estimate, _ in columns]
    decimals = choose_decimals(np.max(group_means)) + 1
    if len(groups) == 2:
        first, second = groups.values()
        columns.append(("first minus second", audit.estimate_reliance(first.astype(int) - second), "+"))
    header = ["feature", "kind", *(name for name, _, _ in columns)]
    rows = [
        [
            audit.names[item],
            audit.kinds[item],
            *("{} ({})".format(*_format_estimate(estimate, item, decimals, sign)) for _, estimate, sign in columns),
        ]
        for item in rank_items(group_means, max_rows)
    ]
    summary = "; ".join(
        f"{name}: {mask.sum():,} series, mean {get_prediction_noun(audit.result.schema, audit.output)} "
        f"{audit.predictions[mask].mean():.2g}"
        for name, mask in groups.items()
    )
    return f"{format_table(header, rows)}\n\n{escape_unprintable(summary)}. In brackets, 95% intervals over patients."


def _format_totals_table(result: ResultData, max_rows: int, output: int | None) -> str:
    """Return a table of the measured features with the highest summed importance, for `output` or for all."""
    totals = compute_cohort_totals(result, output)
    importance = totals.importance.sum(0)
    counts = totals.measurement_counts.sum(0)
    rows = []
    for feature in [index for index in rank_features(result, importance) if counts[index]][:max_rows]:
        dominant = find_dominant_values(totals.top_scores[:, feature], importance[feature], counts[feature])
        note = f"{dominant[1]:.0%} of it is from {dominant[0]} reading{'s' * (dominant[0] > 1)}" if dominant else ""
        rows.append(
            [
                result.schema.names[feature],
                f"{importance[feature] / len(result):.3g}",
                f"{importance[feature] / counts[feature]:.3g}",
                f"{counts[feature]:,.0f}",
                note,
            ]
        )
    return _format_table_with_notes(["feature", "per series", "per measurement", "measurements"], rows)


def _format_table_with_notes(header: list[str], rows: list[list[str]]) -> str:
    """Return a table whose last column, which `header` excludes, is titled "note", or omitted if it is empty."""
    has_notes = any(row[-1] for row in rows)
    return format_table([*header, "note"], rows) if has_notes else format_table(header, [row[:-1] for row in rows])
