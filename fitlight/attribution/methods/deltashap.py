"""DeltaSHAP (Kim et al., 2025)."""

from dataclasses import dataclass

from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost, MethodCost
from fitlight.attribution.methods.bases import BackgroundMethod, build_signed_arrays, get_target_indices
from fitlight.attribution.sampling.coalitions import Permutations
from fitlight.attribution.settings import PermutationCount, Seed


def compute_deltashap_values(forward: ForwardPass, permutation_count: int, seed: int) -> Tensor:
    """Return sampled Shapley values, shaped [series, time, feature, target].

    The value of a coalition is the prediction with all other features at their previous values.
    """
    targets = get_target_indices(forward)
    permutations = Permutations(forward, permutation_count, seed)

    def evaluate_coalitions(entries: Indices, coalitions: Tensor) -> Tensor:
        values = forward.replace_values(
            entries, forward.previous_values[entries.rows][:, None], ~forward.statistics.expand_to_groups(coalitions)
        )
        return forward.predict_step(entries, values).take_along_dim(targets[entries.rows][:, None], 2)

    coalition_values = forward.fill_table(
        forward.create_table(forward.x.shape[2], permutation_count, targets.shape[2]),
        forward.perturbable,
        lambda entries: evaluate_coalitions(entries, permutations.get_coalitions(entries.rows, entries.device_items)),
        EntryCost(permutation_count),
    )
    empty_values = forward.fill_table(
        forward.create_table(1, 1, targets.shape[2]),
        forward.perturbable.any(-1, keepdim=True),
        lambda entries: evaluate_coalitions(entries, ~forward.perturbable[entries.rows][:, None]),
        EntryCost(),
    )
    return permutations.compute_shapley_values(coalition_values, empty_values[:, :, 0, 0])


@dataclass(eq=False, kw_only=True)
class DeltaSHAPMethod(BackgroundMethod):
    """Shapley values of a step's measurements, with their previous values as the baseline (Kim et al., 2025).

    Args:
        permutations: The number of sampled feature permutations.
        seed: The random seed of the permutations.
        oriented: Whether to multiply each step's scores by the sign of their sum, so that its net effect is positive.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.DeltaSHAP(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "deltashap"
    parallel = True

    permutations: PermutationCount = 25
    seed: Seed = 0
    oriented: bool = False

    @property
    def signed(self) -> bool:
        return not self.oriented

    @property
    def cost(self) -> MethodCost:
        return MethodCost(permutation_count=self.permutations)

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        values = compute_deltashap_values(forward, self.permutations, self.seed)
        if self.oriented:
            return {"scores": values * values.sum(2, keepdim=True).sign()}
        return build_signed_arrays(forward, values)
