"""FIT over a horizon, with the later measurements forecast by the generator."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost
from fitlight.attribution.methods.delayed import FITDelayedMethod
from fitlight.attribution.sampling.counterfactuals import evaluate_paths, generate_rollout
from fitlight.attribution.sampling.partial_predictions import Targets, build_subset_masks, find_measured_subsets
from fitlight.attribution.settings import Horizon


def build_forecast_targets(forward: ForwardPass, hidden: Tensor, horizon: int) -> Targets:
    """Return the predictions at each step and the next `horizon`, with the generator's means as the later inputs."""

    def compute_outputs(entries: Indices, values: Tensor) -> Tensor:
        rows = entries.series.repeat_interleave(values.shape[1]), entries.steps.repeat_interleave(values.shape[1])
        paths = generate_rollout(forward, hidden, rows, values.flatten(0, 1), [None] * horizon)
        return evaluate_paths(forward, entries, entries.steps[:, None], paths.unflatten(0, values.shape[:2]))

    def predict_observed(entries: Indices) -> Tensor:
        return forward.to_distribution(compute_outputs(entries, forward.x[entries.rows][:, None]))[:, 0]

    table = forward.distribution[:, :, None, None].repeat(1, 1, 1, 1 + horizon, 1, 1)
    forward.fill_table(
        table,
        forward.perturbable.any(-1, keepdim=True),
        predict_observed,
        EntryCost(lag_count=1 + horizon, rollout_count=1),
    )
    table[:, :, 0, 0] = forward.distribution
    return Targets(
        table[:, :, 0], forward.batch.valid[:, :, None].expand(-1, -1, 1 + horizon), compute_outputs, uses_rollouts=True
    )


def compute_persistence_terms(forward: ForwardPass, hidden: Tensor, targets: Targets, subsets: Tensor) -> Tensor:
    """Return the effect of each subset's persistent change on the prediction at the horizon.

    The model runs on the forecast up to the horizon. At that last step, a feature has either its forecast value or the
    value that was expected without observing step t. With r for all features forecast, and q_S for only S, the last
    lag gets

        horizon × (KL(r ‖ q_∅) − KL(r ‖ q_S) + KL(r ‖ q_all but S))

    which is what S explains alone, plus what is lost without it. After a transient change, the two values are equal.

    Args:
        forward: The forward pass that holds the steps.
        hidden: The generator's hidden states, shaped [series, time, width].
        targets: The result of `build_forecast_targets`.
        subsets: Booleans shaped [subset, feature]. The first subset is empty.

    Returns:
        The terms, shaped [series, time, subset, lag, term].
    """
    lag_count, term_count = targets.distributions.shape[2:4]
    horizon = lag_count - 1

    def compute_losses(entries: Indices) -> Tensor:
        steps, entry_rows = entries.find_unique_rows()
        forecast = generate_rollout(forward, hidden, steps.rows, forward.x[steps.rows], [None] * horizon)
        expected = generate_rollout(forward, hidden, steps.rows, None, [None] * lag_count)
        is_member = forward.statistics.expand_to_groups(subsets[entries.device_items])
        paths = forecast[entry_rows, None].repeat(1, 2, 1, 1)
        paths[:, :, -1] = paths[:, :, -1].where(torch.stack([is_member, ~is_member], 1), expected[entry_rows, None, -1])
        final = forward.to_distribution(evaluate_paths(forward, entries, entries.steps[:, None], paths)[:, :, -1])
        return forward.likelihood.compute_kl(targets.distributions[entries.rows][:, None, -1], final)

    entry_mask, _ = find_measured_subsets(forward, subsets)
    losses = forward.fill_table(
        forward.create_table(len(subsets), 2, term_count),
        entry_mask,
        compute_losses,
        EntryCost(2, lag_count, shared_rollout_count=2),
    )
    subset_losses, complement_losses = losses.unbind(3)
    terms = forward.create_table(len(subsets), lag_count, term_count)
    terms[:, :, :, -1] = horizon * (subset_losses[:, :, :1] - subset_losses + complement_losses)
    return terms


@dataclass(eq=False, kw_only=True)
class FITForecastMethod(FITDelayedMethod):
    """FIT for persistent changes: like `FITDelayed`, but the later inputs are forecast, so the method is causal.

    It extends Tonekaboni et al., NeurIPS 2020. Its `lasting` term was designed on that paper's simulators.

    Args:
        lasting: Whether to add the effect of each feature's own persistent change on the prediction. This separates
            correlated features, which are equally informative about later steps.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> generator = fitlight.fit_generator(x, measured="all", kind="mean")
        >>> explainer = fitlight.FITForecast(model, generator, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "fit_forecast"
    causal = True

    horizon: Horizon = 2
    lasting: bool = True

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        hidden = forward.encode_history()
        targets = build_forecast_targets(forward, hidden, self.horizon)
        extra_terms = (
            compute_persistence_terms(forward, hidden, targets, build_subset_masks(forward, self.named_subsets))
            if self.lasting
            else None
        )
        return self.score_subsets(self.create_predictor(forward, hidden, targets), extra_terms)[0]
