"""Shapley values of FIT's score."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import MethodCost
from fitlight.attribution.methods.fit import TYPICAL_DRAW_COUNT, DivergenceMethod
from fitlight.attribution.sampling.coalitions import Permutations, compute_exact_shapley_values, decode_subsets
from fitlight.attribution.sampling.partial_predictions import PartialPredictor, SubsetGetter, build_subset_masks
from fitlight.attribution.settings import PermutationCount

MAX_EXACT_FEATURES = 12
"""The number of measurements above which a step's coalitions are never enumerated."""


def compute_coalition_values(
    predictor: PartialPredictor, entry_mask: Tensor, sizes: Tensor, get_subsets: SubsetGetter
) -> Tensor:
    """Return the values of the coalitions of `PartialPredictor.predict_table`, shaped [series, time, coalition, value].

    The last axis holds −KL(p_t ‖ q_S) for each term, followed by the mean of q_S for each output.
    """
    forward = predictor.forward
    conditional = predictor.predict_table(entry_mask, sizes, get_subsets)[:, :, :, 0]
    scores = -forward.likelihood.compute_kl(forward.distribution[:, :, None], conditional)
    return torch.cat([scores, forward.likelihood.compute_mean(conditional)], -1)


@dataclass(eq=False, kw_only=True)
class FITShapleyMethod(DivergenceMethod):
    """Shapley values of KL(p_t ‖ q_∅) over a step's measurements, which also attribute their interactions.

    The value function is the score of Tonekaboni et al., NeurIPS 2020, with the expected reference. The values are
    exact where that costs at most twice as much as sampling: by default, up to six measurements. In both cases the
    scores sum to KL(p_t ‖ q_∅), and the directions to p_t − q_∅.

    Args:
        permutations: The number of sampled feature permutations.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> generator = fitlight.fit_generator(x, measured="all", kind="mean")
        >>> explainer = fitlight.FITShapley(model, generator, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "fit_shapley"

    permutations: PermutationCount = 8

    @property
    def cost(self) -> MethodCost:
        return MethodCost(self.n_samples or TYPICAL_DRAW_COUNT, permutation_count=self.permutations)

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        predictor = self.create_predictor(forward, forward.encode_history())
        # The singletons determine each step's draw count, which all coalitions then use.
        error = predictor.predict_subsets(build_subset_masks(forward, {})).error if predictor.is_adaptive else None
        measured_counts = forward.perturbable.sum(-1, keepdim=True)
        player_counts = range(1, min(forward.x.shape[2], MAX_EXACT_FEATURES) + 1)
        bit_count = max(count for count in player_counts if 2**count <= 2 * self.permutations * count)
        is_exact = measured_counts <= bit_count

        bitmasks = torch.arange(2**bit_count, device=forward.x.device)
        entry_mask = (bitmasks == 0) | (is_exact & (bitmasks < 2 ** measured_counts.clamp(max=bit_count)))
        sizes = bitmasks.new_tensor([bitmask.bit_count() for bitmask in range(2**bit_count)]).expand_as(entry_mask)
        coalition_values = compute_coalition_values(
            predictor,
            entry_mask,
            sizes,
            lambda entries: decode_subsets(forward.perturbable[entries.rows], entries.device_items),
        )
        values = compute_exact_shapley_values(coalition_values, forward.perturbable)
        if not is_exact.all():
            values = values.where(
                is_exact[..., None], self._sample_shapley_values(predictor, ~is_exact, coalition_values[:, :, 0])
            )
        term_count = forward.distribution.shape[2]
        arrays = {
            "scores": values[..., :term_count],
            "direction": values[..., term_count:],
            "expected_prediction": coalition_values[:, :, 0, term_count:],
        }
        return arrays if error is None else arrays | {"error": error}

    def _sample_shapley_values(self, predictor: PartialPredictor, step_mask: Tensor, empty_values: Tensor) -> Tensor:
        """Return sampled Shapley values at the steps of the [series, time, 1] `step_mask`.

        An item of the table is one feature in one permutation.
        """
        count = self.permutations
        permutations = Permutations(predictor.forward, count, self.seed)

        def get_subsets(entries: Indices) -> Tensor:
            coalitions = permutations.get_coalitions(entries.rows, entries.device_items // count)
            return coalitions[torch.arange(len(entries.device_items)), entries.device_items % count]

        entry_mask = (predictor.forward.perturbable & step_mask).repeat_interleave(count, -1)
        values = compute_coalition_values(predictor, entry_mask, permutations.positions.flatten(2), get_subsets)
        return permutations.compute_shapley_values(values.unflatten(2, (-1, count)), empty_values)
