"""LIME at each step. All steps use the same perturbations, so the regression is solved only once."""

from functools import lru_cache

import torch
from torch import Tensor

from fitlight.attribution.draws import draw_stratified
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost, Scheduler
from fitlight.attribution.methods.bases import PerturbationMethod, build_signed_arrays, get_target_indices

RIDGE_PENALTY = 0.01


@lru_cache(maxsize=1)
def build_regression(seed: int, perturbation_count: int, feature_count: int) -> tuple[Tensor, Tensor]:
    """Sample the perturbations, and solve a ridge regression with an intercept on them.

    The sample weights are LIME's kernel for tabular data, whose width is 0.75 √`feature_count`.

    Returns:
        A boolean [perturbation, feature] mask of the features that are replaced by their mean, whose first row replaces
        none; and the [feature, perturbation] matrix that maps predictions to coefficients.
    """
    levels = draw_stratified(seed, [0], perturbation_count - 1, feature_count)[0]
    design = torch.cat([torch.ones(1, feature_count), (levels < 0.5).float()]).double()
    weights = (-(1 - design).mean(1) / (2 * 0.75**2)).exp()
    centred = design - weights @ design / weights.sum()
    gram = (centred.T * weights) @ centred + RIDGE_PENALTY * torch.eye(feature_count)
    return design == 0, torch.linalg.solve(gram, centred.T * weights)


def compute_lime_coefficients(forward: ForwardPass, is_replaced: Tensor, projection: Tensor, mean: Tensor) -> Tensor:
    """Return the coefficients, shaped [series, time, feature, target], given the results of `build_regression`."""
    targets = get_target_indices(forward)

    def fit_coefficients(entries: Indices) -> Tensor:
        predictions = forward.predict_step(entries, forward.replace_values(entries, mean, is_replaced))
        predictions = predictions.take_along_dim(targets[entries.rows][:, None], 2).double()
        return torch.tensordot(predictions, projection, ([1], [1])).mT

    table = forward.create_table(1, len(mean), targets.shape[2])
    # A perturbation is one single-precision copy of its step, which takes a quarter of the memory of a draw.
    cost = EntryCost(1 + len(is_replaced) // 4)
    return forward.fill_table(table, forward.perturbable.any(-1, keepdim=True), fit_coefficients, cost)[:, :, 0]


class LIMEMethod(PerturbationMethod):
    """The coefficients of a local linear model, fitted to perturbations that replace features by their training mean.

    Ribeiro, Singh and Guestrin, KDD 2016.

    Args:
        n_samples: The number of perturbations of a step, per feature.
        seed: The random seed of the perturbations.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.LIME(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "lime"
    signed = True

    def should_compile(self, scheduler: Scheduler, measurement_count: int) -> bool:
        """Return whether to compile, with a lower threshold for wide inputs.

        A step evaluates all perturbations however sparse it is, and only the compiled loops skip unmeasured columns.
        """
        return super().should_compile(scheduler, measurement_count * (1 + scheduler.feature_count // 16))

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        x = forward.x
        is_replaced, projection = build_regression(self.seed, 1 + self.n_samples * x.shape[2], x.shape[2])
        mean = self.statistics.quantise_values(self.background.unstandardise_values(torch.zeros(x.shape[2]))).to(x)
        coefficients = compute_lime_coefficients(forward, is_replaced.to(x.device), projection.to(x.device), mean)
        return build_signed_arrays(forward, coefficients)
