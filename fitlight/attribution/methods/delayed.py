"""FIT over a horizon, with the later measurements held as observed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import MethodCost
from fitlight.attribution.methods.fit import TYPICAL_DRAW_COUNT, SubsetMethod
from fitlight.attribution.sampling.counterfactuals import evaluate_paths
from fitlight.attribution.sampling.partial_predictions import Targets
from fitlight.attribution.settings import Horizon


def build_observed_targets(forward: ForwardPass, lag_count: int) -> Targets:
    """Return the predictions at `lag_count` steps from each step on, with the later inputs as observed.

    A counterfactual value also replaces its forward-filled copies.
    """

    def compute_outputs(entries: Indices, values: Tensor) -> Tensor:
        steps = forward.get_future_steps(entries.steps, lag_count)
        window = entries.series[:, None], steps
        is_copy = forward.source_steps[window] == entries.steps[:, None, None].to(values.device)
        paths = values[:, :, None].where(is_copy[:, None], forward.x[window][:, None])
        return evaluate_paths(forward, entries, steps, paths)

    distributions = forward.distribution[:, forward.get_future_steps(torch.arange(forward.x.shape[1]), lag_count)]
    return Targets(distributions, forward.get_lag_mask(lag_count), compute_outputs)


@dataclass(eq=False, kw_only=True)
class FITDelayedMethod(SubsetMethod):
    """FIT for delayed effects: the sum of a measurement's FIT scores for each of the next predictions.

    The later inputs are held as observed, so the method is not causal, and the last step of a series scores 0. It is
    fitlight's answer to the question that section 6 of Tonekaboni et al., NeurIPS 2020, leaves open.

    Args:
        horizon: The number of later predictions to explain.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> generator = fitlight.fit_generator(x, measured="all", kind="mean")
        >>> explainer = fitlight.FITDelayed(model, generator, task="binary", output="logits", horizon=2)
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "fit_delayed"
    causal = False

    horizon: Horizon = 3

    @property
    def cost(self) -> MethodCost:
        return MethodCost(self.n_samples or TYPICAL_DRAW_COUNT, 1 + self.horizon, subset_count=len(self.named_subsets))

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        targets = build_observed_targets(forward, 1 + self.horizon)
        return self.score_subsets(self.create_predictor(forward, forward.encode_history(), targets))[0]
