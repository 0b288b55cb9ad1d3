"""Checks of a batch against the feature statistics of the training data.

`source` starts the clause of a message that says where the statistics come from, as in "the background has".
"""

import torch
from torch import Tensor

from fitlight.core.errors import FitlightError
from fitlight.core.series import Series
from fitlight.core.statistics import FeatureStatistics


def mask_unobserved(batch: Series, statistics: FeatureStatistics) -> Tensor:
    """Return the [series, time, feature] measurements and context values of `batch`, with NaN elsewhere."""
    is_observed = batch.measured.clone()
    is_observed[..., statistics.context] = True
    return batch.values.where(is_observed & batch.valid[..., None], torch.nan)


def check_feature_count(batch: Series, statistics: FeatureStatistics, source: str) -> None:
    """Refuse a batch whose number of features differs from the training data's."""
    if batch.values.shape[2] != len(statistics.names):
        raise FitlightError(f"x has {batch.values.shape[2]} features, but {source} {len(statistics.names)}")


def check_units(batch: Series, statistics: FeatureStatistics, names: list[str], source: str) -> None:
    """Refuse a batch whose values are so far from the training data's that they must be in other units."""
    values = mask_unobserved(batch, statistics)
    if columns := statistics.find_outlying_features(values):
        column = columns[0]
        suffix = f", and {len(columns) - 1} more features are as far off" if len(columns) > 1 else ""
        raise FitlightError(
            f"x seems to be in other units, or scaled otherwise: its {names[column]} is near "
            f"{values[..., column].nanmedian():.3g}, but {source} {statistics.mean[column]:.3g} "
            f"± {statistics.scale[column]:.3g}{suffix}"
        )
