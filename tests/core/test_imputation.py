"""The inference of fill limits."""

from fitlight.core.imputation import UNLIMITED_FILL, count_steps_since, find_fill_limits, find_last_measured
from fitlight.core.series import Series
from tests.support.helpers import make_sparse_series


def test_fill_limit_is_inferred_per_feature():
    x, measured = make_sparse_series(50, 12, 5, measured_fraction=0.3)
    x[..., 4] = (x[..., 4] > 1).float()  # Most measurements equal the fill value, 0.
    ages = count_steps_since(find_last_measured(measured))
    for column, limit in ((1, 0), (2, 3), (4, 0)):
        x[..., column] = x[..., column].where(ages[..., column] <= limit, 0)
    x[0, :, 3] += ages[0, :, 3] == 1  # One inconsistent series must not shorten the limit.
    limits = find_fill_limits([Series.from_arrays(x, measured)])
    assert limits[:3] == [UNLIMITED_FILL, 0, 3]
    assert limits[3] > 8
    assert limits[4] == 0
