"""Estimation of q_S, the predictive distribution when only a subset S of a step's measurements is observed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fitlight.attribution.draws import Draws
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import EntryCost
from fitlight.attribution.sampling.adaptive import ROUND_DRAW_COUNTS, SubsetQueries, refine_estimates
from fitlight.attribution.sampling.counterfactuals import CounterfactualSampler

SubsetGetter = Callable[[Indices], Tensor]
"""Maps entries of a table to their subsets, as a boolean [entry, feature] mask."""


@dataclass(frozen=True)
class Targets:
    """The predictions that a step's measurements explain: the step's own at lag 0, and optionally later ones."""

    distributions: Tensor
    """[series, time, lag, term, parameter]: the predictive distributions when the whole step is observed."""
    is_valid: Tensor
    """[series, time, lag], boolean: whether the target exists."""
    compute_outputs: Callable[[Indices, Tensor], Tensor] | None = None
    """Maps entries and counterfactual [entry, draw, feature] values of their steps to [entry, draw, lag, output].

    It is None if the step's own prediction is the only target.
    """
    uses_rollouts: bool = False
    """Whether `compute_outputs` runs the generator for each draw."""


class SubsetPredictions(NamedTuple):
    """q_S for each subset with a measured member. Each step's empty subset precedes its other subsets."""

    entries: Indices
    conditional: Tensor
    """[entry, lag, term, parameter]: q_S."""
    expected: Tensor
    """[series, time, lag, term, parameter]: q_∅."""
    error: Tensor | None
    """[series, time]: the estimated sampling error, or None unless sampling is adaptive."""


@dataclass(frozen=True)
class PartialPredictor:
    """An estimator of q_S, which averages the model's predictions over counterfactual values of the features outside S.

    If `n_samples` is None, `predict_subsets` determines each step's draw count, and `predict_table` then reuses it.

    The generator runs in double precision. A draw's component and a discrete feature's value are chosen by thresholds,
    which single-precision rounding would occasionally cross, depending on the batch size.
    """

    forward: ForwardPass
    hidden: Tensor
    targets: Targets
    n_samples: int | None
    tolerance: float
    seed: int
    round_weights: list[Tensor] = field(default_factory=list)
    """The [series, time] weights of each adaptive round."""

    @property
    def is_adaptive(self) -> bool:
        return self.n_samples is None and not self.forward.forecaster.is_point

    @property
    def _initial_draws(self) -> Draws:
        return Draws(1 if self.forward.forecaster.is_point else self.n_samples or 1, self.seed)

    def predict_table(self, entry_mask: Tensor, sizes: Tensor, get_subsets: SubsetGetter) -> Tensor:
        """Return q_S, shaped [series, time, subset, lag, term, parameter].

        It equals the target distribution outside `entry_mask`, and where S holds all perturbable features.

        Args:
            entry_mask: The entries to estimate, as booleans shaped [series, time, subset].
            sizes: The number of features in each subset, with the same shape.
            get_subsets: Returns the subsets, which must hold only perturbable features.
        """
        table = self.targets.distributions[:, :, None].repeat(1, 1, entry_mask.shape[2], 1, 1, 1)
        entries = Indices.from_mask(entry_mask)
        return table.index_put_(entries.cells, self._replay_rounds(entries, sizes[entries.cells].cpu(), get_subsets))

    def predict_subsets(self, subsets: Tensor, uses_expected_reference: bool = True) -> SubsetPredictions:
        """Return q_S at each step for `subsets`, which come from `build_subset_masks`."""
        forward = self.forward
        entry_mask, sizes = find_measured_subsets(forward, subsets)
        entries = Indices.from_mask(entry_mask)
        sizes = sizes[entries.cells].long().cpu()

        def get_subsets(entries: Indices) -> Tensor:
            return subsets[entries.device_items] & forward.perturbable[entries.rows]

        error = None
        if self.is_adaptive:
            conditional = self.targets.distributions[entries.rows]
            singletons = (entries.items <= forward.x.shape[2]).nonzero()[:, 0]
            conditional[singletons], error = self._estimate_adaptively(
                entries.select_entries(singletons), sizes[singletons], get_subsets, uses_expected_reference
            )
            if len(named := (entries.items > forward.x.shape[2]).nonzero()[:, 0]):
                conditional[named] = self._replay_rounds(entries.select_entries(named), sizes[named], get_subsets)
        else:
            conditional = self._replay_rounds(entries, sizes, get_subsets)
        empty = (entries.items == 0).nonzero()[:, 0]
        expected = self.targets.distributions.index_put(entries.select_entries(empty).rows, conditional[empty])
        return SubsetPredictions(entries, conditional, expected, error)

    def _estimate_adaptively(
        self, entries: Indices, sizes: Tensor, get_subsets: SubsetGetter, uses_expected_reference: bool
    ) -> tuple[Tensor, Tensor]:
        """Set `round_weights` from the empty and singleton subsets. Return their q_S, and the [series, time] error."""
        steps, entry_rows = entries.find_unique_rows()
        first_entries = (entries.items == 0).nonzero()[:, 0].to(entries.device, non_blocking=True)
        queries = SubsetQueries(
            self.forward.likelihood,
            entry_rows,
            first_entries,
            self.targets.distributions[steps.rows],
            self.targets.is_valid[steps.rows],
            uses_expected_reference,
        )
        initial, pilot = self._estimate_entries(entries, sizes, get_subsets, self._initial_draws, True).unbind(1)
        estimates, error, round_weights = refine_estimates(
            queries,
            initial,
            pilot[first_entries],
            self.forward,
            steps,
            self.tolerance,
            partial(self._sample_round, entries, sizes, get_subsets),
        )
        zeros = torch.zeros_like(self.forward.shift)
        self.round_weights[:] = [zeros.index_put(steps.rows, weights) for weights in round_weights]
        return estimates, zeros.index_put(steps.rows, error)

    def _replay_rounds(self, entries: Indices, sizes: Tensor, get_subsets: SubsetGetter) -> Tensor:
        """Return q_S from the initial draws and the recorded `round_weights`, shaped [entry, lag, term, parameter]."""
        estimates = self._estimate_entries(entries, sizes, get_subsets, self._initial_draws)
        for round_index, weights in enumerate(weights[entries.rows] for weights in self.round_weights):
            active = weights.nonzero()[:, 0].cpu()
            sampled = self._sample_round(entries, sizes, get_subsets, active, round_index)
            estimates[active] = self.forward.likelihood.mix_distributions(estimates[active], sampled, weights[active])
        return estimates

    def _sample_round(
        self, entries: Indices, sizes: Tensor, get_subsets: SubsetGetter, indices: Tensor, round_index: int
    ) -> Tensor:
        """Return q_S of the `entries` at `indices`, which are on the CPU, from the draws of one round."""
        return self._estimate_entries(
            entries.select_entries(indices), sizes[indices], get_subsets, self._get_round_draws(round_index)
        )

    def _get_round_draws(self, round_index: int) -> Draws:
        """Return a round's draws, rounded up so that all components have the same number of antithetic pairs."""
        multiple = 2 * self.forward.forecaster.components
        return Draws(math.ceil(ROUND_DRAW_COUNTS[round_index] / multiple) * multiple, self.seed, stream=1 + round_index)

    def _estimate_entries(
        self, entries: Indices, sizes: Tensor, get_subsets: SubsetGetter, draws: Draws, with_pilot: bool = False
    ) -> Tensor:
        """Return q_S from `draws`, shaped [entry, lag, term, parameter].

        `with_pilot` inserts a second axis of length 2, which holds that estimate and, for an empty subset, its pilot.
        """
        forward = self.forward
        estimates = self.targets.distributions[entries.rows]
        estimates = torch.stack([estimates, estimates], 1) if with_pilot else estimates
        # Subsets are bucketed by size, because each is padded to the largest. Bucket 0 has nothing to sample.
        max_size = forward.x.shape[2]
        buckets = torch.tensor([min(_round_up_size(size), max_size) for size in range(max_size + 1)])[sizes]
        buckets[sizes >= forward.perturbable_counts[entries.series, entries.steps]] = 0
        for size in buckets.bincount()[1:].nonzero()[:, 0].add(1).tolist():
            indices = (buckets == size).nonzero()[:, 0]
            count = draws.count + with_pilot * 2
            cost = EntryCost(count, estimates.shape[-3], size, rollout_count=count if self.targets.uses_rollouts else 0)
            estimate_tile = partial(self._estimate_tile, get_subsets, size, draws, with_pilot)
            estimates[indices.to(entries.device, non_blocking=True)] = forward.map_entries(
                estimate_tile, entries.select_entries(indices), cost
            ).to(estimates.dtype)
        return forward.likelihood.normalise_distribution(estimates) if self.is_adaptive else estimates

    def _estimate_tile(
        self, get_subsets: SubsetGetter, max_size: int, draws: Draws, with_pilot: bool, entries: Indices
    ) -> Tensor:
        """Return `_estimate_entries` for one tile of `entries`, whose subsets have at most `max_size` features."""
        sampler = CounterfactualSampler.from_subsets(self.forward, self.hidden, entries, get_subsets(entries), max_size)
        estimates = self._average_predictions(sampler, draws)
        if with_pilot:
            estimates = torch.stack([estimates, estimates], 1)
            if len(empty := (entries.items == 0).nonzero()[:, 0]):
                pilot = self._average_predictions(sampler.select_entries(empty), self._get_round_draws(0))
                estimates[empty.to(entries.device, non_blocking=True), 1] = pilot
        return estimates

    def _average_predictions(self, sampler: CounterfactualSampler, draws: Draws) -> Tensor:
        """Return the mixture of the predictive distributions over `draws`, shaped [entry, lag, term, parameter]."""
        if self.targets.compute_outputs:
            values, weights = sampler.sample_values(draws)
            outputs = self.targets.compute_outputs(sampler.entries, values)
        else:
            outputs, weights = sampler.sample_outputs(draws)
            outputs = outputs[:, :, None]
        return self.forward.likelihood.average_draws(self.forward.to_distribution(outputs), weights)


def build_subset_masks(forward: ForwardPass, named_subsets: dict[str, list[int]]) -> Tensor:
    """Return the empty subset, the singletons and then `named_subsets`, as booleans shaped [subset, feature]."""
    dynamic = forward.statistics.dynamic
    empty_and_singletons = torch.arange(-1, len(dynamic))[:, None] == torch.arange(len(dynamic))
    named = torch.tensor([[column in subset for column in dynamic] for subset in named_subsets.values()]).bool()
    return torch.cat([empty_and_singletons, named.view(-1, len(dynamic))]).to(forward.x.device)


def find_measured_subsets(forward: ForwardPass, subsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return which [subset, feature] `subsets` need an estimate at each step, and their perturbable member counts.

    Both are shaped [series, time, subset]. The first subset must be empty: it is needed wherever any feature is
    perturbable.
    """
    member_counts = forward.perturbable.float() @ subsets.float().T
    entry_mask = member_counts > 0
    entry_mask[:, :, 0] = forward.perturbable.any(-1)
    return entry_mask, member_counts


def _round_up_size(size: int) -> int:
    """Round `size` up to one of 1, 2, 4, 5, 8, 11, 16, …, which are the truncated powers of √2."""
    return int(2 ** (math.ceil(2 * math.log2(max(size, 1))) / 2))
