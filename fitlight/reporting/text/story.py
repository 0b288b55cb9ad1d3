"""The stories of one series, in the data's units and times."""

import numpy as np

from fitlight.reporting.text.attribution import choose_decimals, describe_attribution, get_prediction_noun
from fitlight.reporting.text.tables import format_measurement
from fitlight.results.data import ResultData
from fitlight.results.series_view import SeriesView

CAVEAT = "This explains the model, not the patient."
DEFAULT_STEP_COUNT = 5
"""The number of steps that are described for a result without `Why`."""


def format_warnings(result: ResultData) -> list[str]:
    """Return a line for each of the warnings of `result`."""
    return [f"Warning: {warning}" for warning in result.warnings]


def format_series_heading(series: SeriesView) -> str:
    """Return a line with the id and length of `series`, the range of its prediction, and any labels per series."""
    schema = series.schema
    prediction = series.prediction[:, series.output]
    first, last, lowest, highest = (
        _format_prediction(series, value, np.ptp(prediction))
        for value in (prediction[0], prediction[-1], prediction.min(), prediction.max())
    )
    text = (
        f"Series {series.id}, {len(prediction):,} steps: "
        f"{get_prediction_noun(schema, series.output)} {first} → {last}, lowest {lowest}, highest {highest}"
    )
    labels = series.arrays.get("label", np.full((1, 1), np.nan))[-1]
    if schema.label_per == "series" and not np.isnan(labels).any():
        text += "".join(f"; {name}: {label:g}" for name, label in zip(schema.outputs, labels, strict=True))
    return text


def build_stories(series: SeriesView) -> list[str]:
    """Return a story for each episode and for the level, or without `Why`, for the steps with the largest changes."""
    if level := series.get_level():
        return [describe_attribution(attribution) for attribution in (*series.get_episodes(), level)]
    return build_step_stories(series, DEFAULT_STEP_COUNT)


def build_main_story(series: SeriesView) -> str:
    """Return the story of the largest episode, or else of the level, or without `Why`, of the largest step."""
    attribution = (
        max(series.get_episodes(), key=lambda episode: abs(episode.change), default=None) or series.get_level()
    )
    return describe_attribution(attribution) if attribution else build_step_stories(series, 1)[0]


def _format_prediction(series: SeriesView, value: float, change: float) -> str:
    """Format the prediction `value` with the precision that `change` needs."""
    return (
        format_measurement(value)
        if series.schema.task == "regression"
        else f"{value:.{choose_decimals(change or value)}f}"
    )


def build_step_stories(series: SeriesView, max_count: int) -> list[str]:
    """Return a story, from the method's scores, for each of the `max_count` largest changes, in order of time."""
    if series.result.is_selection:
        return ["no story is told of some times or features alone"]
    prediction = series.prediction[:, series.output]
    changes = np.abs(np.diff(prediction))
    top_steps = 1 + np.argsort(-changes, kind="stable")[: min(max_count, np.count_nonzero(changes))]
    noun = get_prediction_noun(series.schema, series.output)
    lines = []
    for step in sorted(top_steps.tolist()):
        values = " → ".join(
            _format_prediction(series, value, changes[step - 1]) for value in prediction[step - 1 : step + 1]
        )
        lines.append(f"{series.time_axis.format_step(step)}: {noun} {values}; {_describe_cause(series, step)}")
    return lines or [f"the {noun} stays at {_format_prediction(series, prediction[0], 0)}"]


def _describe_cause(series: SeriesView, step: int) -> str:
    """Describe the measurement to which the method attributes the change at `step`."""
    arrays = series.arrays
    if "lag_scores" in arrays and not series.result.causal:  # These attribute a prediction to earlier values.
        lags = np.arange(min(step + 1, arrays["lag_scores"].shape[2]))
        scores = arrays["lag_scores"][step - lags, :, lags]
        lag, feature = divmod(int(scores.argmax()), scores.shape[1])
        time_clause = f", at {series.time_axis.format_step(step - lag)}," if lag else ""
        return (
            f"{_describe_measurement(series, step - lag, feature)}{time_clause} explains it most"
            if scores.max() > 0
            else "no measurement explains it"
        )
    if not series.measured[step].any():
        return "nothing was measured, so the model moved on its own"
    if "direction" not in arrays or "lag_scores" in arrays:
        feature = int(np.where(series.measured[step], series.importance[step], -np.inf).argmax())
        return f"{_describe_measurement(series, step, feature)} scores highest by {series.result.method}"

    before, after = series.prediction[step - 1 : step + 1, series.output]
    expected = arrays["expected_prediction"][step, series.output]
    sign = np.sign(after - before)
    effects = sign * arrays["direction"][step, :, series.output]
    first, *others = np.argsort(-effects, kind="stable").tolist()
    expected_text = _format_prediction(series, expected, after - before)
    # A measurement is named only if the step's values account for at least half of the change.
    if sign * (after - expected) < 0.5 * abs(after - before):
        return f"{expected_text} was expected before the step's results, from earlier values and which tests were made"
    if effects[first] <= 0:
        return f"no one measurement moved it from what was expected ({expected_text})"
    verb = "raised it most above" if sign > 0 else "lowered it most below"
    text = f"{_describe_measurement(series, step, first)} {verb} what was expected ({expected_text})"
    has_second_cause = others and effects[others[0]] > effects[first] / 2
    return f"{text}, then {_describe_measurement(series, step, others[0])}" if has_second_cause else text


def _describe_measurement(series: SeriesView, step: int, feature_index: int) -> str:
    """Describe a feature's last measurement up to `step`, and the one before it."""
    feature = series.schema.features[feature_index]
    values = series.arrays["values"][: step + 1, feature_index]
    *previous, current = map(format_measurement, values[~np.isnan(values)][-2:])
    change = f"still {current}" if previous == [current] else " → ".join([*previous, current])
    return f"{feature.name} {change} {feature.unit}".strip() + (" (first measured)" if step and not previous else "")
