"""Detection of identifier columns. A model would memorize them, and a checkpoint would store people's names."""

import re

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.cohort import Cohort
from fitlight.data.sources.table.readings import Readings
from fitlight.data.sources.table.variables import Variable

IDENTIFIER_NAME_PATTERN = re.compile(
    r"(.* )?(id|ids|uuid|guid|mrn|ssn|pid)"
    r"|(patient|subject|record|encounter|admission|visit|case|row|\w*stay) ?(id|key|no|nr|num|number)"
    r"|patient|subject|encounter|uniquepid|surname|((first|last|full|given|family|patient) ?)?name"
)
"""The name of an identifier column, in lower case and with spaces between its words."""
MIN_DISTINCT_COUNT = 10
MIN_SERIAL_NUMBER_COUNT = 130
"""The minimum number of distinct short integers that suggests an identifier. It exceeds the range of ages."""
MIN_LONG_NUMBER = 100_000
"""No measurement has six significant digits in every patient."""
MAX_COMPARED_SERIES = 5000
MIN_EXCESS_Z_SCORE = 4
MAX_OTHER_STAYS = 4
MAX_MATCH_PROBABILITY = 0.04
"""For a patient's name: the mean number of other series that share it, and the probability that two series do."""


def check_not_identifier_name(name: str) -> None:
    """Raise if a column has the name of an identifier, such as patient_id or subjectID."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", name)).strip().casefold()
    if IDENTIFIER_NAME_PATTERN.fullmatch(words):
        raise _create_identifier_error(name, "its name")


def check_not_text_identifier(variable: Variable) -> None:
    """Raise if a text variable is constant within each series, and each string belongs to very few series."""
    if len(variable.used_codes) < MIN_DISTINCT_COUNT:
        return
    encoded = variable.apply_transform(Readings.encode_strings)
    if encoded.statistics.first_varying_series is None and is_text_identifier(encoded.get_last_per_series()):
        evidence = f"its {len(variable.used_codes):,} distinct strings, each in very few series"
        raise _create_identifier_error(variable.name, evidence)


def check_not_numeric_identifier(variable: Variable, is_static: bool) -> None:
    """Raise if a numeric variable appears to number the series, the patients or the rows."""
    statistics = variable.statistics
    if not statistics.count or not statistics.is_integer:
        return
    range_size = statistics.maximum - statistics.minimum + 1
    if is_static:
        if is_numeric_identifier(variable.get_last_per_series()):
            raise _create_identifier_error(variable.name, "its long or rarely repeated integers, one per series")
    elif (
        MIN_SERIAL_NUMBER_COUNT <= statistics.count == range_size
        and statistics.total == range_size * (statistics.minimum + statistics.maximum) / 2
    ):
        raise _create_identifier_error(variable.name, "its consecutive row numbers")


def is_text_identifier(codes: np.ndarray) -> bool:
    """Return whether the [series] `codes` of strings, NaN where missing, are too rarely shared to be categories."""
    _, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
    if len(counts) < MIN_DISTINCT_COUNT:
        return False
    other_count = (counts * (counts - 1)).sum() / counts.sum()
    is_rarely_shared = other_count <= min(MAX_OTHER_STAYS, MAX_MATCH_PROBABILITY * counts.sum())
    return bool(is_rarely_shared or len(counts) > len(codes) / 2)


def is_numeric_identifier(numbers: np.ndarray) -> bool:
    """Return whether [series] integers, NaN where missing, are too long or repeat too rarely to be measurements.

    Independent measurements repeat by chance, least often if they are uniform. Assigned numbers repeat even less.
    """
    numbers = numbers[~np.isnan(numbers)]
    distinct = np.unique(numbers)
    if len(distinct) < MIN_DISTINCT_COUNT:
        return False
    resolution = np.gcd.reduce([int(number) for number in distinct], dtype=object)  # 1,000 for platelets per µL.
    if distinct[0] / resolution >= MIN_LONG_NUMBER:
        return len(distinct) > len(numbers) / 10
    if len(distinct) < MIN_SERIAL_NUMBER_COUNT:
        return False
    # The mean and variance of the number of distinct values in uniform draws from `range_size` values.
    range_size = np.ptp(distinct) / resolution + 1
    load = len(numbers) / range_size
    expected_count = -range_size * np.expm1(-load)
    variance = range_size * np.exp(-load) * (-np.expm1(-load) - load * np.exp(-load))
    return bool(len(distinct) - expected_count > MIN_EXCESS_Z_SCORE * np.sqrt(max(variance, 1)))


def describe_repeated_statics(cohort: Cohort) -> list[str]:
    """Return a remark if there are no groups, and far more series share all their statics than chance explains."""
    if cohort.groups is not None or len(cohort.schema.context) < 2:
        return []
    statics = cohort.values[cohort.starts[:MAX_COMPARED_SERIES, None], cohort.schema.context]
    statics = statics[~np.isnan(statics).any(1)]
    repeat_count, chance_count = (
        len(rows) - len(np.unique(rows, axis=0))
        for rows in (statics, np.random.default_rng(0).permuted(statics, axis=0))
    )
    if repeat_count < 5 * (chance_count + 1):
        return []
    return [
        f"At least {repeat_count:,} series have the same static features as another. If a patient has several series, "
        f"set {format_option('group')} to the patient's id, so that they are in one split."
    ]


def _create_identifier_error(name: str, evidence: str) -> FitlightError:
    return FitlightError(
        f"column {name!r} is an identifier, judging by {evidence}, and has no role: pass it as "
        f"{format_option('group')} if it identifies the patient, or list it in {format_option('exclude')}. "
        f"If it is a feature, list it in {format_option('static')} or {format_option('features')}"
    )
