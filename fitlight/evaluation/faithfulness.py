"""Step faithfulness: how much of a step's effect is removed by reverting its most important features."""

import torch
from torch import Tensor, nn

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost
from fitlight.evaluation.metrics import RatioMetric
from fitlight.evaluation.ranking import compute_ranking_keys


def compute_deletion_effects(forward: ForwardPass, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Revert each step's features to their previous values in order of `importance`, and measure the effect removed.

    A step's effect is the distance between its prediction and the prediction with all its measured features reverted.

    Returns:
        The effect that is removed, [series, time, 2]: the mean over reverting 1, 2, … features, in descending and in
        ascending order of importance. Then the whole effect, [series, time].
    """
    measured_counts = forward.perturbable.sum(-1, keepdim=True)
    feature_count = forward.x.shape[2]
    ranks = compute_ranking_keys(forward, importance, forward.perturbable).argsort(-1, descending=True).argsort(-1)
    is_requested = torch.arange(feature_count, device=ranks.device) < measured_counts
    is_requested[:, 0] = False

    def predict_reverted(entries: Indices) -> Tensor:
        max_rank = entries.device_items[:, None].to(measured_counts)
        entry_ranks = ranks[entries.rows]
        is_reverted = torch.stack(
            [entry_ranks <= max_rank, entry_ranks >= measured_counts[entries.rows] - 1 - max_rank], 1
        )
        return forward.predict_step(
            entries, forward.replace_values(entries, forward.previous_values[entries.rows][:, None], is_reverted)
        )

    predictions = forward.fill_table(
        forward.create_table(feature_count, 2, forward.prediction.shape[2]),
        is_requested,
        predict_reverted,
        EntryCost(2),
    )
    all_reverted = predictions.take_along_dim((measured_counts - 1).clamp(min=0)[..., None, None], 2)[:, :, :, :1]
    effect = (forward.prediction - all_reverted[:, :, 0, 0]).abs().sum(-1) * is_requested[..., 0]
    remaining = ((predictions - all_reverted).abs().sum(-1) * is_requested[..., None]).sum(2)
    return effect[..., None] - remaining / measured_counts.clamp(min=1), effect


class FaithfulnessMetrics(nn.Module):
    """The fraction of all steps' effects that deletion removes. Higher is better for `top`, and lower for `bottom`."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.top = RatioMetric(weights)
        self.bottom = RatioMetric(weights)

    def update(self, forward: ForwardPass, importance: Tensor, patients: Tensor) -> None:
        """Add the series of `forward`, given their [series, time, feature] `importance`."""
        removed, effect = compute_deletion_effects(forward, importance)
        self.top.update(patients, removed.sum(1)[:, 0], effect.sum(1))
        self.bottom.update(patients, removed.sum(1)[:, 1], effect.sum(1))

    def compute(self) -> dict[str, Tensor]:
        """Return the metrics by name, each shaped [1 + resample]."""
        return {"faithfulness/top": self.top.compute(), "faithfulness/bottom": self.bottom.compute()}
