"""Validation of new data against trained models: its input format and its distribution."""

from collections.abc import Collection, Mapping

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Schema
from fitlight.data.cohort import Cohort
from fitlight.data.scaling import Scaling
from fitlight.data.summary import format_name_list
from fitlight.data.training_data import MAX_SAMPLED_CELLS, MIN_SERIES_COUNT, TrainingData, TrainingDistribution
from fitlight.data.validation.profiles import MIN_UNIT_FACTOR, FeatureProfile, compute_series_medians

MAX_SHIFT_RANGE_WIDTHS = 6
"""In widths of the training range, which is about 4.5 standard deviations wide."""
LONG_TAIL_RATIO = 10
MAX_OUTLIER_FACTOR = 8
"""Unless the training range spans `LONG_TAIL_RATIO`, no patient has this multiple of its upper end."""
MIN_TAIL_SERIES_COUNT = 50
MAX_PRINTED_FEATURES = 60


def check_features_present(schema: Schema, required_names: list[str], data_name: str, message_prefix: str) -> None:
    """Raise if `schema` lacks any of `required_names`. `message_prefix` says what requires them."""
    available_names = set(schema.names)
    if missing := [name for name in required_names if name not in available_names]:
        raise FitlightError(
            f"{message_prefix} other features: {data_name} lacks {len(missing)} of them "
            f"({', '.join(missing[:5])}{', …' * (len(missing) > 5)})"
        )


def check_input_format(cohort: Cohort, fixed_scaling: Scaling | None, trained_on: TrainingData, data_name: str) -> None:
    """Raise unless `cohort` has the models' features and step length.

    `fixed_scaling` is that of prepared arrays or of a preparation. It cannot be replaced with the models' scaling, so
    it must equal it, and the features must be in the same order.
    """
    actual = cohort.schema
    expected = trained_on.schema
    check_features_present(actual, expected.names, data_name, "the models were trained on")
    if (actual.step, actual.time_unit) != (expected.step, expected.time_unit):
        raise FitlightError(
            f"the models were trained on steps of {expected.step:g} {expected.time_unit}, "
            f"but {data_name} has steps of {actual.step:g} {actual.time_unit}"
        )
    if fixed_scaling and (fixed_scaling, actual.names) != (trained_on.scaling, expected.names):
        raise FitlightError(
            "the models were trained with another feature order, scaling or fill rule than "
            f"{'the preparation gives' if cohort.inputs is None else 'the prepared arrays have'}"
        )


def check_distribution_shift(cohort: Cohort, trained_on: TrainingData, checked: Collection[str]) -> None:
    """Raise if a variable has other units or codes than in the training data, or is absent or renamed.

    Args:
        cohort: The new data, with the models' features in their order.
        trained_on: The models' training data.
        checked: The features or variables to skip.
    """
    distribution = trained_on.usual
    step_mask, series_indices = cohort.sample_steps(np.arange(len(cohort.ids)), MAX_SAMPLED_CELLS)
    values = cohort.values[step_mask]
    known_names = {name.casefold() for name in trained_on.schema.reading.get("other_variables", ())}
    new_names = [
        name for name in cohort.schema.reading.get("other_variables", ()) if name.casefold() not in known_names
    ]
    for index, (expected, actual) in enumerate(zip(trained_on.schema.features, cohort.schema.features, strict=True)):
        name = expected.name.partition("=")[0]
        if {name.casefold(), expected.name.casefold()} & set(map(str.casefold, checked)):
            continue
        if expected.unit and actual.unit and expected.unit.casefold() != actual.unit.casefold():
            raise _create_error(name, f"{name!r} is in {actual.unit}, but the models read {expected.unit}: convert it")
        if np.isnan(values[:, index]).all() and np.isnan(cohort.values[:, index]).all():
            share = distribution.share[index] if distribution else 0
            if new_names and (share or not distribution):
                raise _create_error(
                    name,
                    f"the data lacks the models' {name!r}, and has {format_name_list([*map(repr, new_names)])}, which "
                    "they were not trained with: if it was renamed, set "
                    f"{format_option('rename', {new_names[0]: name})}",
                )
            # A subgroup, such as ventilated patients, may lack a variable that most training series lacked too.
            is_expected = share >= 0.5 or not (distribution and distribution.profiles)
            if is_expected and len(cohort.ids) >= 3 and (1 - share) ** len(cohort.ids) < 1e-3:
                raise _create_error(name, f"no series has {name!r}, as {share:.0%} of the training series did")
        elif distribution and (cause := _describe_fault(values[:, index], series_indices, distribution, index)):
            raise _create_error(name, f"{name!r} {cause}")


def compare_with_training_data(cohort: Cohort, trained_on: TrainingData) -> dict[str, dict[str, float | None]]:
    """Return, by feature name, JSON statistics of `cohort` beside those of the training data, None where unknown.

    The keys are `share`, the fraction of series that measure the feature; `median` and `mean`, of the series' medians;
    each of these with the prefix `training_`; and `outside`, the fraction of medians outside the training range.
    `cohort` has the models' features in their order. Without a training distribution, the result is empty.
    """
    if not (distribution := trained_on.usual):
        return {}
    step_mask, series_indices = cohort.sample_steps(np.arange(len(cohort.ids)), MAX_SAMPLED_CELLS)
    comparison = {}
    for index, (name, column) in enumerate(zip(trained_on.schema.names, cohort.values[step_mask].T, strict=True)):
        medians = compute_series_medians(column, series_indices)
        profile = FeatureProfile(**distribution.profiles[index]) if distribution.profiles else None
        low, high = distribution.low[index], distribution.high[index]
        statistics = {
            "share": len(medians) / (series_indices[-1] + 1),
            "training_share": distribution.share[index],
            "median": np.median(medians) if len(medians) else None,
            "training_median": profile.median if profile else None,
            "mean": medians.mean() if len(medians) else None,
            "training_mean": profile.mean if profile else None,
            "outside": ((medians < low) | (medians > high)).mean() if len(medians) and low < high else None,
        }
        comparison[name] = {key: None if value is None else float(f"{value:.3g}") for key, value in statistics.items()}
    return comparison


def format_comparison(comparison: Mapping[str, Mapping[str, float | None]]) -> str:
    """Return the result of `compare_with_training_data` as a table, with the most `outside` features first."""
    width = min(max(map(len, ["feature", *comparison])), 48)
    lines = [
        "How the data differs from the training data (training → new):",
        f"{'feature':<{width}} {'median':^21} {'mean':^21} {'measured':^11}  outside range",
    ]

    def format_value(value: float | None, specification: str) -> str:
        return "-" if value is None else format(value, specification)

    rows = sorted(comparison.items(), key=lambda item: -(item[1]["outside"] or 0))
    for name, statistics in rows[:MAX_PRINTED_FEATURES]:
        pairs = (
            f"{format_value(statistics[f'training_{key}'], specification):>{size}} → "
            f"{format_value(statistics[key], specification):<{size}}"
            for key, specification, size in (("median", "g", 9), ("mean", "g", 9), ("share", ".0%", 4))
        )
        lines.append(f"{name:<{width}} {' '.join(pairs)}  {format_value(statistics['outside'], '.0%'):>4}")
    if len(rows) > MAX_PRINTED_FEATURES:
        lines.append(
            f"The attribute `shift` of the result has the other {len(rows) - MAX_PRINTED_FEATURES:,} features."
        )
    return "\n".join(lines)


def _create_error(variable_name: str, cause: str) -> FitlightError:
    return FitlightError(f"{cause}. If the data is correct, set {format_option('checked', [variable_name])}")


def _describe_fault(
    column: np.ndarray, series_indices: np.ndarray, distribution: TrainingDistribution, feature: int
) -> str | None:
    """Return how one feature's [step] `column` seems to be recoded or rescaled, or None if it does not."""
    low, high = distribution.low[feature], distribution.high[feature]
    profile = FeatureProfile(**distribution.profiles[feature]) if distribution.profiles else None
    medians = compute_series_medians(column, series_indices)
    if not len(medians):
        return None
    if profile and (code := profile.find_unseen_code(column, series_indices)) is not None:
        return f"has the code {code:g}, but the training data had only {', '.join(map(str, profile.codes))}. Recode it"
    if low == high:
        return None
    value = _find_value_outside_range(medians, low, high, not profile or profile.series_count >= MIN_TAIL_SERIES_COUNT)
    if value is None and profile and profile.is_rescaled(medians):
        value = float(np.median(medians))
    if value is None:
        return None
    if profile and profile.median and value / profile.median > 0:
        comparison = f"{value / profile.median:.3g} times the training median of {profile.median:g}"
    else:
        comparison = f"but nearly all of the training data lay between {low:.4g} and {high:.4g}"
    return f"seems to be in other units: it is near {value:.4g}, {comparison}. Convert it"


def _find_value_outside_range(medians: np.ndarray, low: float, high: float, has_tails: bool) -> float | None:
    """Return the median of those [series] `medians` that rule out the training range `low` to `high`, or None.

    Those are a tenth of the series that are over `MAX_SHIFT_RANGE_WIDTHS` outside the range, or else at least
    `MIN_SERIES_COUNT` series whose median is outside it. `has_tails` is whether enough series determined the range.
    """
    # Units differ by a factor, which a later calendar year does not.
    is_rescaled = np.abs(medians - (low + high) / 2) > (1 - 1 / MIN_UNIT_FACTOR) * abs(low + high) / 2
    is_shifted = is_rescaled & (np.maximum(low - medians, medians - high) > MAX_SHIFT_RANGE_WIDTHS * (high - low))
    range_ratio = high / low if low > 0 else np.inf
    if low >= 0 and (is_shifted.sum() < 3 or not has_tails):
        # A few patients can have several times the usual value of a lab, but not of a temperature.
        max_factor = np.inf if range_ratio > LONG_TAIL_RATIO else min(range_ratio**4, MAX_OUTLIER_FACTOR)
        is_shifted &= (medians < low) | (medians > high * max_factor)
    if is_shifted.mean() >= 0.1:
        return float(np.median(medians[is_shifted]))
    overall_median = float(np.median(medians))
    margin = 1 if has_tails or low <= 0 else range_ratio**0.25
    is_outside = not low / margin <= overall_median <= high * margin and is_rescaled.mean() > 0.5
    return overall_median if len(medians) >= MIN_SERIES_COUNT and is_outside else None
