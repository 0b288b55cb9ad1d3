"""An `IntervalAttribution` as text: a story for clinicians, and a table whose rows sum to the prediction's change."""

import math

import numpy as np

from fitlight.core.schema import Schema
from fitlight.reporting.text.tables import format_fixed, format_measurement, format_table
from fitlight.results.interval_attribution import AttributionTerm, IntervalAttribution

REST_LABEL = "earlier values and the passing of time"
COUNT_RATIO_TOLERANCE = 0.15
"""A measurement count within this fraction of the expected count is described as neither higher nor lower."""


def get_prediction_noun(schema: Schema, output: int) -> str:
    """Return the noun for the prediction of `output`, such as "risk" or "chance of sepsis"."""
    noun = {"regression": "prediction", "multiclass": "chance"}.get(schema.task, "risk")
    return noun if len(schema.outputs) <= 1 else f"{noun} of {schema.outputs[output]}"


def choose_decimals(change: float) -> int:
    """Return the number of decimal places that shows two significant digits of `change`, clamped to [2, 6]."""
    return min(6, max(2, 1 - math.floor(math.log10(abs(change) + 1e-12))))


def format_attribution_value(attribution: IntervalAttribution, value: float, sign: str = "") -> str:
    """Format a prediction or a term, with the precision that the change and the largest term of `attribution` need."""
    scale = max(abs(attribution.change), *(abs(term.attribution) for term in attribution.get_terms()[:1]), 0)
    return format_fixed(value, 0 if scale >= 100 else 1 if scale >= 10 else choose_decimals(scale), sign)


def describe_term(attribution: IntervalAttribution, term: AttributionTerm) -> str:
    """Describe the values or the measurements of the feature of `term`, in the data's units."""
    feature = attribution.schema.features[term.feature]
    steps = attribution.steps
    column = attribution.values[:, term.feature]
    new_values = column[steps][~np.isnan(column[steps])]
    if term.kind == "measuring" or feature.event:
        return _describe_measurement_count(attribution, term, len(new_values))
    earlier_values = column[: steps.start][~np.isnan(column[: steps.start])]
    if not len(new_values):
        return f"{feature.name} not recorded"
    if "=" in feature.name and new_values.min() == new_values.max() == 1 and not len(earlier_values):
        return feature.name
    if len(earlier_values) and attribution.value_by_step is not None:
        peak = column[steps][np.argmax(attribution.value_by_step[steps, term.feature] / term.attribution)]
        return f"{feature.name} {_format_trajectory(earlier_values[-1], peak, new_values[-1])} {feature.unit}".strip()
    low, high = format_measurement(new_values.min()), format_measurement(new_values.max())
    text = f"{feature.name} {low if low == high else f'between {low} and {high}'} {feature.unit}".strip()
    return text if attribution.start is None else f"{text} (first measured)"


def _format_trajectory(first: float, peak: float, last: float) -> str:
    """Format "first → last", including `peak`, the value that contributed most, if it is well outside their range."""
    overshoot = max(peak - max(first, last), min(first, last) - peak)
    values = [first, peak, last] if overshoot > 0.2 * abs(last - first) else [first, last]
    texts = [format_measurement(value) for value in values]
    return " → ".join(texts if len(set(texts)) == len(set(values)) else [f"{value:.6g}" for value in values])


def _describe_measurement_count(attribution: IntervalAttribution, term: AttributionTerm, count: int) -> str:
    """Describe the `count` of a feature's measurements in the interval, against the expected count."""
    feature = attribution.schema.features[term.feature]
    if feature.context:
        return f"{feature.name} {'being' if count else 'not being'} recorded"
    expected = float(attribution.rate[term.feature]) * (attribution.steps.stop - attribution.steps.start)
    if feature.event:
        return (
            f"{feature.name} in {count or 'no'} step{'s' * (count > 1)} "
            f"(usually {expected:.{choose_decimals(expected) - 1}f})"
        )
    if count and (timing := _describe_measurement_timing(attribution, term, count / max(expected, 1e-9))):
        return timing
    frequency = {0: "not measured", 1: "measured once", 2: "measured twice"}.get(count, f"measured {count} times")
    return f"{feature.name} {frequency} (usually {expected:.{0 if expected >= 2.95 else 1 if expected >= 0.1 else 2}f})"


def _describe_measurement_timing(
    attribution: IntervalAttribution, term: AttributionTerm, count_ratio: float
) -> str | None:
    """Describe when a feature was measured, or return None if the number of its measurements explains `term`.

    The number would mislead if, for example, it is high and the attribution comes from unmeasured steps.
    `count_ratio` is that number divided by the expected one.
    """
    name = attribution.schema.names[term.feature]
    steps = attribution.steps
    fallback = f"the timing of {name}'s measurements"
    if attribution.measuring_by_step is None:
        return fallback if abs(count_ratio - 1) < COUNT_RATIO_TOLERANCE else None
    fractions = attribution.measuring_by_step[steps, term.feature] / term.attribution
    measured_steps = np.flatnonzero(~np.isnan(attribution.values[steps, term.feature]))
    if fractions[measured_steps].sum() >= 0.5:
        peak_step = measured_steps[fractions[measured_steps].argmax()]
        text = f"{name} measured at {attribution.time_axis.format_step(steps.start + peak_step)}"
        return None if count_ratio > 1 + COUNT_RATIO_TOLERANCE else text if fractions[peak_step] >= 0.5 else fallback
    if count_ratio < 1 - COUNT_RATIO_TOLERANCE:
        return None
    text = f"{name} not measured after {attribution.time_axis.format_step(steps.start + measured_steps[-1])}"
    return text if fractions[measured_steps[-1] + 1 :].sum() >= 0.5 else fallback


def _describe_change(attribution: IntervalAttribution, noun: str) -> str:
    """Return the sentence that states the interval, and the predictions that `attribution` compares."""
    before = format_attribution_value(attribution, attribution.before)
    after = format_attribution_value(attribution, attribution.after)
    if attribution.start is None:
        return (
            f"{attribution.time_axis.format_step(attribution.end)}: "
            f"{noun} {after}, against {before} for a typical patient."
        )
    return f"{attribution.time_axis.format_interval(attribution.start, attribution.end)}: {noun} {before} → {after}."


def describe_attribution(attribution: IntervalAttribution) -> str:
    """Return the story of a change: its size, its named causes, and the counterfactual prediction without them.

    Each verb matches the sign of its term.
    """
    terms = attribution.get_terms()
    named_terms = [term for term in terms if term.is_main_cause]
    sign = math.copysign(1, attribution.change)
    noun = get_prediction_noun(attribution.schema, attribution.output)

    def describe_effect(effect: float) -> str:
        return f"{'added' if effect > 0 else 'took off'} {format_attribution_value(attribution, abs(effect))}"

    sentences = [_describe_change(attribution, noun)]
    if not float(format_attribution_value(attribution, attribution.change)):
        return sentences[0]
    is_rest_largest = sign * attribution.rest > max((sign * term.attribution for term in terms), default=0)
    if is_rest_largest:
        rest_only = format_attribution_value(attribution, attribution.before + attribution.rest)
        sentences.append(f"The largest part is from {REST_LABEL}: with nothing new, the {noun} would be {rest_only}.")
    if named_terms:
        causes = _join_phrases(
            [f"{describe_term(attribution, term)} {describe_effect(term.attribution)}" for term in named_terms],
            ", and ",
        )
        # A feature's name keeps its letter case at the start of a sentence.
        sentences.append(f"{causes[0].upper() if causes.startswith('the timing') else causes[0]}{causes[1:]}.")
        sentences.append(
            f"{_describe_counterfactual(attribution, named_terms)}, "
            f"the {noun} would be {format_attribution_value(attribution, attribution.held)}."
        )
    # A large remainder is stated, so that the numbers in the story sum to approximately the change.
    remainder = (
        attribution.change
        - sum(term.attribution for term in named_terms)
        - (attribution.rest if is_rest_largest else 0)
    )
    offset_threshold = -0.25 * abs(attribution.change)
    if sign * remainder < offset_threshold:
        opposing = [term for term in terms if sign * term.attribution < min(offset_threshold, sign * attribution.rest)]
        main_offset = f", most of all {describe_term(attribution, opposing[0])}" if opposing else ""
        sentences.append(
            f"Everything else offset {format_attribution_value(attribution, abs(remainder))}{main_offset}."
        )
    elif sign * remainder > 0.5 * abs(attribution.change):
        adjective = "Smaller" if named_terms or is_rest_largest else "Many small"
        sentences.append(f"{adjective} parts together {describe_effect(remainder)}.")
    return " ".join(sentences)


def _describe_counterfactual(attribution: IntervalAttribution, named_terms: list[AttributionTerm]) -> str:
    """Return the conditional clause, such as "Had it stayed", that sets `named_terms` to their baselines."""
    names = {term.feature: attribution.schema.names[term.feature] for term in named_terms}
    measuring_names = [names[term.feature] for term in named_terms if term.kind == "measuring"]
    pronoun = {1: "it", 2: "both"}.get(len(names), "all three")
    if not attribution.value[list(names)].any():
        return f"Had {pronoun} been measured as usual"
    clause = f"Had {pronoun} been typical" if attribution.start is None else f"Had {pronoun} stayed"
    is_imputed = np.isnan(attribution.values[: attribution.steps.start, list(names)]).all(0)
    if attribution.start is not None and is_imputed.any():
        clause += " as the model assumed" if is_imputed.all() else " as last measured or assumed"
    if len(measuring_names) == len(names):
        return f"{clause}, and been measured as usual"
    return f"{clause}, with {_join_phrases(measuring_names, ' and ')} measured as usual" if measuring_names else clause


def _join_phrases(phrases: list[str], last_separator: str) -> str:
    """Join `phrases` with commas, and the last one with `last_separator`."""
    return last_separator.join([", ".join(phrases[:-1]), phrases[-1]]) if len(phrases) > 1 else phrases[0]


def build_term_rows(attribution: IntervalAttribution, top: int) -> list[tuple[str, str, float]]:
    """Return (kind, description, value) for the `top` largest terms, the sum of the others, and an interval's rest.

    A term that would be displayed as 0 counts among the others.
    """
    terms = attribution.get_terms()
    row_count = sum(1 for term in terms[:top] if float(format_attribution_value(attribution, term.attribution)))
    rows: list[tuple[str, str, float]] = []
    for term in terms[:row_count]:
        column = attribution.values[: attribution.end + 1, term.feature]
        is_static = attribution.schema.features[term.feature].context and (column == column[0]).all()
        kind = "static" if is_static and term.kind == "value" else term.kind
        rows.append((kind, describe_term(attribution, term), term.attribution))
    if others := [term.attribution for term in terms[row_count:]]:
        rows.append(("others", f"{len(others)} smaller part{'s' if len(others) > 1 else ''}", sum(others)))
    return rows if attribution.start is None else [*rows, ("rest", REST_LABEL, attribution.rest)]


def format_terms_table(attribution: IntervalAttribution, top: int = 10) -> str:
    """Return the rows of `build_term_rows`, and their total, as a Markdown table."""
    rows = [*build_term_rows(attribution, top), ("", "all together", attribution.change)]
    return format_table(
        ["what", "kind", "part"],
        [[text, kind, format_attribution_value(attribution, value, "+")] for kind, text, value in rows],
    )
