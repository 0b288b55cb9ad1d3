"""Clustering of correlated features into groups (appendix B.7 of the FIT paper)."""

import numpy as np

from fitlight.core.background import BackgroundSample
from fitlight.core.errors import FitlightError
from fitlight.core.imputation import find_last_measured, forward_fill


def find_groups(background: BackgroundSample, count: int) -> dict[str, list[int | str]]:
    """Return `count` feature groups for `subsets`, by Ward's hierarchical clustering of `1 − |Spearman correlation|`.

    Two features are compared on their latest measurements, over the steps at which both have been measured at least
    once. Context features are excluded. The method is that of Tonekaboni et al., NeurIPS 2020, appendix B.7.

    Args:
        background: The training series.
        count: The number of groups.

    Returns:
        The feature names of each group, under the keys `S1`, `S2` and so on.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(50, 6, 3)
        >>> x[..., 2] = -x[..., 0]
        >>> fitlight.find_groups(fitlight.Background(x, measured="all"), 2)
        {'S1': ['x0', 'x2'], 'S2': ['x1']}
    """
    from scipy.cluster.hierarchy import cut_tree, ward
    from scipy.stats import rankdata

    batch = background.series
    dynamic = background.statistics.dynamic
    if not 1 <= count <= len(dynamic):
        raise FitlightError(
            f"the group count must be in [1, {len(dynamic)}], the number of non-context features, got {count}"
        )
    values = forward_fill(batch.values, batch.measured).where(find_last_measured(batch.measured) >= 0, np.nan)
    ranks = rankdata(values[batch.valid][:, dynamic].numpy(), axis=0, nan_policy="omit")
    is_observed = np.isfinite(ranks).astype(float)
    ranks = np.nan_to_num(ranks)
    # Element [i, j] of each moment is that of feature i, over the steps at which feature j is observed too.
    pair_counts = (is_observed.T @ is_observed).clip(1)
    mean = ranks.T @ is_observed / pair_counts
    mean_square = (ranks**2).T @ is_observed / pair_counts
    std = np.sqrt((mean_square - mean**2).clip(1e-6))
    distance = 1 - np.abs((ranks.T @ ranks / pair_counts - mean * mean.T) / (std * std.T)).clip(max=1)
    labels = cut_tree(ward(distance[np.triu_indices(len(dynamic), 1)]), count)[:, 0] if count > 1 else 0 * distance[0]
    names = np.array(background.statistics.names)[dynamic]
    return {f"S{group + 1}": names[labels == group].tolist() for group in range(count)}
