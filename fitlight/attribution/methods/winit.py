"""WinIT (Leung et al., ICLR 2023)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fitlight.attribution.draws import draw_stratified
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost, MethodCost
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.attribution.sampling.counterfactuals import evaluate_paths, generate_rollout
from fitlight.attribution.settings import Horizon, SampleCount
from fitlight.core.imputation import count_steps_since, find_last_measured


def compute_winit_terms(changes: Tensor, measured: Tensor) -> Tensor:
    """Return i(s, n) − i(s + 1, n − 1), from [series, s, feature, n, output] values of i at `measured` cells."""
    _, step_count, _, lag_count, _ = changes.shape
    # Nothing is replaced before the next measurement, so i(s + 1, n − 1) is the value at that measurement.
    gaps = count_steps_since(find_last_measured(measured.flip(1))).flip(1).roll(-1, 1) + 1
    next_steps = (torch.arange(step_count, device=changes.device)[:, None] + gaps).clamp(max=step_count - 1)
    next_lags = (torch.arange(lag_count, device=changes.device) - gaps[..., None])[..., None]
    next_changes = changes.take_along_dim(next_steps[..., None, None], 1).take_along_dim(next_lags.clamp(min=0), 3)
    return changes - next_changes * (next_lags >= 0)


@dataclass(eq=False, kw_only=True)
class WinITMethod(GeneratorMethod):
    """WinIT: a measurement's marginal effect on a window of predictions, when its feature's later values are replaced.

    Let i(s, n) be the mean absolute change of the prediction at s + n, when a feature is forecast by the generator
    over steps s to s + n. The score at s is the absolute value of the mean of i(s, n) − i(s + 1, n − 1), over n from
    0 to `horizon`. Leung et al., ICLR 2023.

    Args:
        n_samples: The number of draws, if `rollout` is `draws`.
        horizon: The number of later predictions to explain.
        rollout: Whether a replaced feature follows the `means` of the generator, or `draws` from it.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> generator = fitlight.fit_generator(x, measured="all", kind="mean")
        >>> explainer = fitlight.WinIT(model, generator, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "winit"
    causal = False

    n_samples: SampleCount = 10
    horizon: Horizon = 9
    rollout: Literal["means", "draws"] = "means"

    @property
    def cost(self) -> MethodCost:
        return MethodCost(self.n_samples, 1 + self.horizon)

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        is_valid = forward.get_lag_mask(1 + self.horizon)[:, :, None, :, None]
        terms = compute_winit_terms(self._compute_changes(forward), forward.perturbable)
        terms = terms.where(is_valid & forward.perturbable[..., None, None], 0)
        return {"scores": terms.sum(3).abs() / is_valid.sum(3).clamp(min=1), "lag_scores": terms.sum(-1)}

    def _compute_changes(self, forward: ForwardPass) -> Tensor:
        """Return i(s, n) at the measurements, shaped [series, time, feature, lag, output], from one rollout each."""
        step_count, feature_count = forward.x.shape[1:]
        lag_count = 1 + self.horizon
        is_sampled = self.rollout == "draws" and not forward.forecaster.is_point
        draw_count = self.n_samples if is_sampled else 1
        hidden = forward.encode_history()
        levels = draw_stratified(
            self.seed, range(step_count), draw_count, lag_count * (1 + forward.forecaster.rank + feature_count)
        )
        levels = levels.unflatten(2, (lag_count, -1)).to(hidden)
        singletons = torch.eye(feature_count, dtype=torch.bool, device=hidden.device)

        def compute_change(entries: Indices) -> Tensor:
            distinct, entry_rows = entries.find_unique_rows()
            series, starts = distinct.rows
            quantile_levels = levels[starts].flatten(0, 1).unbind(1) if is_sampled else [None] * lag_count
            rows = series.repeat_interleave(draw_count), starts.repeat_interleave(draw_count)
            rollouts = generate_rollout(forward, hidden, rows, None, quantile_levels).to(forward.x)
            rollouts = rollouts.unflatten(0, (-1, draw_count))[entry_rows]
            steps = forward.get_future_steps(entries.steps, lag_count)
            window = entries.series[:, None], steps
            source_lags = (forward.source_steps[window] - entries.steps[:, None, None].to(hidden.device))[:, None]
            is_replaced = forward.statistics.expand_to_groups(singletons[entries.device_items])[:, None, None] & (
                source_lags >= 0
            )
            paths = rollouts.take_along_dim(source_lags.clamp(min=0), 2).where(is_replaced, forward.x[window][:, None])
            predictions = forward.to_prediction(evaluate_paths(forward, entries, steps, paths))
            return (predictions - forward.prediction[window][:, None]).abs().mean(1)

        table = forward.create_table(feature_count, lag_count, forward.prediction.shape[2])
        return forward.fill_table(
            table,
            forward.perturbable,
            compute_change,
            EntryCost(draw_count, lag_count, shared_rollout_count=draw_count),
        )
