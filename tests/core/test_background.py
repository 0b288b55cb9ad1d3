"""The selection of background series."""

import pytest

from fitlight.core.background import select_baseline_rows


@pytest.mark.parametrize(("step_count", "expected_count"), [(48, 1000), (400, 250), (100_000, 50)])
def test_baseline_sample_shrinks_as_series_lengthen(step_count, expected_count):
    assert len(select_baseline_rows(5000, step_count, 40)) == expected_count
