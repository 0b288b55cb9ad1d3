"""The gradient methods, which attribute the prediction at a step to the inputs of that step.

Captum receives many steps as one example, whose output is the sum of their predictions. The steps are independent, so
each gets its own attribution, and all use the same random numbers regardless of their batch.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fitlight.attribution.draws import draw_stratified
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import MethodCost
from fitlight.attribution.inference.inference_context import gradient_context
from fitlight.attribution.methods.bases import BackgroundMethod, build_signed_arrays, get_target_indices
from fitlight.attribution.settings import Range, Seed


class PredictionSum:
    """A function from [copy, row, feature] values of some steps to the [copy] sums of their `targets` predictions."""

    def __init__(self, forward: ForwardPass, entries: Indices, targets: Tensor) -> None:
        self.forward = forward
        self.observed = forward.x[entries.rows]
        self.perturbable = forward.statistics.expand_to_groups(forward.perturbable[entries.rows])
        self.indices = (entries.series, entries.steps, targets[:, None])

    def __call__(self, values: Tensor) -> Tensor:
        return self.predict_rows(values).sum(1).to(values.dtype)

    def predict_rows(self, values: Tensor) -> Tensor:
        """Return the terms of the sum, shaped [copy, row]. The copies of a row are adjacent in the model's batch."""
        series, steps, targets = (index.repeat_interleave(len(values), 0) for index in self.indices)
        # Interpolating between two equal values can introduce rounding errors, which would change a category code.
        rows = values.where(self.perturbable, self.observed).transpose(0, 1).flatten(0, 1)
        outputs = self.forward.cached_pass.run_from_step(
            series, steps, self.forward.cached_pass.replace_inputs(series, steps[:, None], rows[:, None, None])[:, 0]
        )
        return self._select_predictions(outputs[:, 0], targets).view(-1, len(values)).T

    def _select_predictions(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the probability or value of each row's target, shaped [row, 1], from [row, output] `outputs`."""
        if self.forward.likelihood.output != "logits":
            return self.forward.likelihood.compute_mean(self.forward.likelihood.to_distribution(outputs)).gather(
                1, targets
            )
        logit = outputs.gather(1, targets)
        if (
            self.forward.likelihood.task == "multiclass"
        ):  # With two classes, DeepLift then needs only the sigmoid's rule.
            indices = torch.arange(outputs.shape[1] - 1, device=targets.device)
            other_logits = outputs.gather(1, indices + (indices >= targets))
            logit = logit - (other_logits if len(indices) == 1 else other_logits.logsumexp(1, keepdim=True))
        return logit.sigmoid()


class GradientMethod(BackgroundMethod):
    """A gradient method. Only measurements differ between the baseline and the input, so imputed values score 0."""

    signed = needs_gradients = compared_by_default = True

    def create_baselines(self, step_count: int, feature_count: int) -> Tensor:
        """Return the baselines, shaped [time, baseline, feature]. The default is the training mean."""
        return self.background.unstandardise_values(torch.zeros(step_count, 1, feature_count))

    def attribute_steps(self, function: PredictionSum, x: Tensor, baselines: Tensor) -> Tensor:
        """Return attributions shaped like the [1, row, feature] `x`, given [baseline, row, feature] `baselines`."""
        raise NotImplementedError

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        targets = get_target_indices(forward)
        baselines = self.create_baselines(*forward.x.shape[1:]).to(forward.x)
        table = forward.create_table(forward.x.shape[2], targets.shape[2])
        steps, series = forward.perturbable.any(-1).T.nonzero().cpu().T
        for rows in forward.cached_pass.split_rows(steps, copy_count=max(self.cost.draw_count, 2)):
            entries = Indices(series[rows], steps[rows], steps[rows], forward.x.device)
            row_baselines = forward.replace_values(
                entries, baselines[entries.steps], forward.perturbable[entries.rows][:, None]
            ).transpose(0, 1)
            for target_index, row_targets in enumerate(targets[entries.rows].T):
                function = PredictionSum(forward, entries, row_targets)
                with gradient_context(self.name, self.settings.get("seed", 0)):
                    attributions = self.attribute_steps(function, forward.x[entries.rows][None], row_baselines)
                table[entries.series, entries.steps, :, target_index] = attributions[0].detach().to(table)
        return build_signed_arrays(forward, table)


@dataclass(eq=False, kw_only=True)
class IntegratedGradientsMethod(GradientMethod):
    """Integrated Gradients, with the training mean as its baseline (Sundararajan, Taly and Yan, ICML 2017).

    Args:
        path_steps: The number of points on the path from a baseline to the input.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.IntegratedGradients(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "ig"

    path_steps: Annotated[int, Range(2, 10_000)] = 25

    @property
    def cost(self) -> MethodCost:
        return MethodCost(self.path_steps)

    def attribute_steps(self, function: PredictionSum, x: Tensor, baselines: Tensor) -> Tensor:
        from captum import attr

        return attr.IntegratedGradients(function).attribute(x, baselines, n_steps=self.path_steps)


@dataclass(eq=False, kw_only=True)
class GradientSHAPMethod(IntegratedGradientsMethod):
    """GradientSHAP, with baselines sampled from each feature's measurements in the background.

    Lundberg and Lee, NeurIPS 2017.

    Args:
        seed: The random seed of the baselines, and of the points on their paths.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.GradientSHAP(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "gradshap"

    seed: Seed = 0

    def create_baselines(self, step_count: int, feature_count: int) -> Tensor:
        return self.background.get_quantiles(
            draw_stratified(self.seed, range(step_count), self.path_steps, feature_count)
        )

    def attribute_steps(self, function: PredictionSum, x: Tensor, baselines: Tensor) -> Tensor:
        from captum import attr

        return attr.GradientShap(function).attribute(x, baselines, n_samples=len(baselines))
