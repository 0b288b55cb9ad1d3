"""Detection of numbers that mean not measured."""

import numpy as np
import pytest

from fitlight.data.validation.sentinels import find_sentinel

TEMPERATURES = np.linspace(35, 41, 61)
LONG_TAILED_VALUES = np.exp(np.random.default_rng(0).normal(4, 1, 2000)).round()


@pytest.mark.parametrize(
    ("values", "sentinel", "count"),
    [
        ([36.8, 37.2], 999.9, 1),
        ([36.8, 37.2], -9, 1),
        ([120, 202, 95], 999, 2),
        (TEMPERATURES, 99.9, 5),
        (np.arange(1, 100) / 10, -1, 1),
        (LONG_TAILED_VALUES, 999, 100),
        ([0, 1] * 20, 9, 5),
    ],
)
def test_isolated_code_is_found(values, sentinel, count):
    assert find_sentinel(np.array([*values, *[sentinel] * count], float)) == sentinel


@pytest.mark.parametrize(
    "values",
    [[-1, 1] * 30, [-1, 0, 1, 2] * 30, range(-1, 48), range(-9, 9), [97, 98, 99, 99] * 30, [*LONG_TAILED_VALUES, 999]],
    ids=["signs", "sedation score", "hours", "base excess", "saturation", "lab"],
)
def test_code_among_ordinary_values_is_not_a_sentinel(values):
    assert find_sentinel(np.array(values, float)) is None
