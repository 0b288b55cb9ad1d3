"""Feature Importance in Time (Tonekaboni et al., NeurIPS 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.engine.indices import Indices
from fitlight.attribution.engine.scheduler import MethodCost
from fitlight.attribution.likelihoods import Likelihood
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.attribution.sampling.coalitions import decode_subsets
from fitlight.attribution.sampling.partial_predictions import PartialPredictor, Targets, build_subset_masks
from fitlight.attribution.settings import Proportion, SampleCount
from fitlight.core.errors import FitlightError
from fitlight.core.schema import find_columns

Subsets = dict[str, list[int | str]] | list[list[int | str]]
TYPICAL_DRAW_COUNT = 10
"""The draws per measurement that cost estimates assume for adaptive sampling."""
MAX_EXHAUSTIVE_FEATURES = 8
"""Up to this many measured features, the search for the smallest set is exhaustive. Above it, it is greedy."""


def compute_fit_score(likelihood: Likelihood, prediction: Tensor, reference: Tensor, conditional: Tensor) -> Tensor:
    """Return KL(p_t ‖ reference) − KL(p_t ‖ q_S) in nats, shaped [..., term], from three predictive distributions.

    Example:
        >>> import torch
        >>> from fitlight.attribution.likelihoods import create_likelihood
        >>> from fitlight.attribution.methods.fit import compute_fit_score
        >>> binary = create_likelihood("binary", "probabilities")
        >>> prediction, reference, conditional = binary.to_distribution(torch.tensor([[0.9], [0.1], [0.5]]))
        >>> round(compute_fit_score(binary, prediction, reference, conditional).item(), 3)
        1.39
    """
    return likelihood.compute_kl(prediction, reference) - likelihood.compute_kl(prediction, conditional)


def find_subsets(subsets: Subsets | None, names: list[str], context: list[int]) -> dict[str, list[int]]:
    """Return the columns of each subset by name. An unnamed subset is named after its members, joined by `+`."""
    columns_by_name: dict[str, list[int]] = {}
    subsets = [] if subsets is None else subsets
    for key, members in subsets.items() if isinstance(subsets, Mapping) else enumerate(subsets):
        columns = find_columns(members, names, f"subset {key!r}")
        name = str(key) if isinstance(subsets, Mapping) else "+".join(names[column] for column in columns)
        if not columns or name in columns_by_name:
            raise FitlightError(f"subset {key!r} is empty or duplicates another subset, got {members!r}")
        if set(columns) <= set(context):
            raise FitlightError(
                f"subset {key!r} holds only statics or context, which FIT never resamples: use `Why` to attribute them"
            )
        columns_by_name[name] = columns
    return columns_by_name


def find_smallest_sets(predictor: PartialPredictor, total: Tensor, share: float) -> Tensor:
    """Return the smallest set that scores `share` of each step's `total`, as 0 or 1, shaped [series, time, feature].

    Among sets of equal size, the one with the highest score is chosen. Where `total` is 0, the set is empty.
    """
    forward = predictor.forward
    perturbable = forward.perturbable
    feature_count = perturbable.shape[2]
    measured_counts = perturbable.sum(-1, keepdim=True)
    is_exhaustive = measured_counts <= MAX_EXHAUSTIVE_FEATURES
    best = torch.zeros_like(perturbable)
    is_active = (total > 0) & (measured_counts[..., 0] > 0)
    for size in range(1, feature_count + 1):
        if not is_active.any():
            break
        # The candidates are all bitmasks of this size, followed by the best set so far with each feature added.
        sized = [mask for mask in range(1 << min(feature_count, MAX_EXHAUSTIVE_FEATURES)) if mask.bit_count() == size]
        bitmasks = torch.tensor(sized + [0] * feature_count, device=best.device)
        additions = torch.cat([torch.zeros(len(sized), feature_count), torch.eye(feature_count)]).to(best)

        def get_subsets(entries: Indices, bitmasks: Tensor = bitmasks, additions: Tensor = additions) -> Tensor:
            return decode_subsets(perturbable[entries.rows], bitmasks[entries.device_items]).where(
                is_exhaustive[entries.rows], best[entries.rows] | additions[entries.device_items]
            )

        is_in_range = bitmasks[: len(sized)] < 2 ** measured_counts.clamp(max=MAX_EXHAUSTIVE_FEATURES)
        is_candidate = (
            torch.cat([is_in_range & is_exhaustive, perturbable & ~best & ~is_exhaustive], -1) & is_active[..., None]
        )
        conditional = predictor.predict_table(
            is_candidate, torch.full_like(is_candidate, size, dtype=torch.long), get_subsets
        )
        losses = forward.likelihood.compute_kl(forward.distribution[:, :, None], conditional[:, :, :, 0]).sum(-1)
        min_loss, best_items = losses.where(is_candidate, torch.inf).min(-1)
        series, steps = is_active.nonzero().cpu().T
        best[series, steps] = get_subsets(Indices(series, steps, best_items[series, steps].cpu(), best.device))
        is_active &= (min_loss > (1 - share) * total) & (measured_counts[..., 0] > size)
    return best.float()


@dataclass(eq=False, kw_only=True)
class DivergenceMethod(GeneratorMethod):
    """A method whose scores are differences of KL divergences, in nats.

    Args:
        n_samples: The number of draws per measurement, in total over the generator's components. By default sampling
            is adaptive: each step gets from 1 to 1,024 draws, until its estimated error is within `tolerance`.
        tolerance: The allowed sampling error of a step's scores, relative to their scale.
        normalize: Whether to map scores into (-1, 1), as 2 / (1 + exp(-5 score)) - 1. Otherwise they are in nats.
    """

    n_samples: SampleCount | None = None
    tolerance: Proportion = 0.1
    normalize: bool = False

    def create_predictor(
        self, forward: ForwardPass, hidden: Tensor, targets: Targets | None = None
    ) -> PartialPredictor:
        """Return the estimator of q_S for `targets`, which default to each step's own prediction."""
        targets = targets or Targets(forward.distribution[:, :, None], forward.batch.valid[:, :, None])
        return PartialPredictor(forward, hidden, targets, self.n_samples, self.tolerance, self.seed)

    def compute_arrays(self, forward: ForwardPass) -> dict[str, Tensor]:
        arrays = super().compute_arrays(forward)
        return arrays | {
            name: (2.5 * arrays[name]).tanh() for name in arrays if self.normalize and name.endswith("scores")
        }


@dataclass(eq=False, kw_only=True)
class SubsetMethod(DivergenceMethod):
    """A method that computes FIT's score for each feature, and for any `subsets`.

    Args:
        reference: The distribution that a step's prediction is compared with: the one `expected` before the step's
            values are observed, or the `previous` prediction, as in the paper.
        subsets: Groups of features to score jointly, as a list or a dict by name. A feature is a name or an index.
    """

    reference: Literal["expected", "previous"] = "expected"
    subsets: Subsets | None = None

    @property
    def named_subsets(self) -> dict[str, list[int]]:
        return find_subsets(self.subsets, self.names, self.context_columns)

    def score_subsets(
        self, predictor: PartialPredictor, extra_terms: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Compute the scores of the single features and of the named subsets.

        Args:
            predictor: The estimator of q_S.
            extra_terms: Terms to add to the score's, shaped [series, time, subset, lag, term].

        Returns:
            The result arrays, and the total divergence KL(p_t ‖ reference) at lag 0, shaped [series, time].
        """
        forward = predictor.forward
        subset_masks = build_subset_masks(forward, self.named_subsets)
        entries, conditional, expected, error = predictor.predict_subsets(subset_masks, self.reference == "expected")
        reference = expected
        if self.reference == "previous":
            reference = torch.cat([forward.previous_distribution[:, :, None], expected[:, :, 1:]], 2)
        # The axes are [entry, lag, ...], because only subsets with a measured member are evaluated.
        rows = entries.rows
        is_valid = predictor.targets.is_valid[rows][..., None]
        terms = compute_fit_score(self.likelihood, predictor.targets.distributions[rows], reference[rows], conditional)
        terms = (terms if extra_terms is None else terms + extra_terms[entries.cells]).where(is_valid, 0)
        if self.reference == "previous":  # The first step has no previous prediction.
            terms[:, 0] *= (forward.elapsed_steps > 0).to(terms.device, non_blocking=True)[rows][:, None]
        changes = (self.likelihood.compute_mean(conditional) - self.likelihood.compute_mean(expected)[rows]).where(
            is_valid, 0
        )

        def scatter_entries(values: Tensor) -> Tensor:
            return forward.create_table(len(subset_masks), *values.shape[1:]).index_put_(entries.cells, values)

        # With a horizon, lag 0 is plain FIT, and is excluded from the score.
        lags = slice(1 if terms.shape[1] > 1 else 0, None)
        singletons = slice(1, 1 + forward.x.shape[2])
        scores = scatter_entries(terms[:, lags].sum(1))
        directions = scatter_entries(changes[:, lags].sum(1) / is_valid[:, lags].sum(1).clamp(min=1))
        arrays = {
            "scores": scores[:, :, singletons],
            "direction": directions[:, :, singletons],
            "expected_prediction": self.likelihood.compute_mean(expected[:, :, 0]),
        }
        if error is not None:
            arrays["error"] = error
        if lags.start:
            arrays["lag_scores"] = scatter_entries(terms.sum(-1))[:, :, singletons]
        if len(subset_masks) > singletons.stop:
            arrays["subset_scores"] = scores[:, :, singletons.stop :].sum(3)
        return arrays, self.likelihood.compute_kl(forward.distribution, reference[:, :, 0]).sum(-1)


@dataclass(eq=False, kw_only=True)
class FITMethod(SubsetMethod):
    """FIT: how much each measurement explains the change in a model's prediction at its own step.

    With `p_t` the prediction at t, and `q_S` its expectation when only the features S of that step are observed::

        score(S, t) = KL(p_t ‖ reference) − KL(p_t ‖ q_S)

    Tonekaboni, Joshi, Campbell, Duvenaud and Goldenberg, "What went wrong and when?", NeurIPS 2020.

    Args:
        share: If set, also find at each step the smallest feature set whose score reaches this fraction of the total.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> generator = fitlight.fit_generator(x, measured="all", kind="mean")
        >>> explainer = fitlight.FIT(model, generator, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "fit"

    share: Proportion | None = None

    @property
    def cost(self) -> MethodCost:
        return MethodCost(self.n_samples or TYPICAL_DRAW_COUNT, subset_count=len(self.named_subsets))

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        predictor = self.create_predictor(forward, forward.encode_history())
        arrays, total = self.score_subsets(predictor)
        return arrays | {"smallest_set": find_smallest_sets(predictor, total, self.share)} if self.share else arrays
