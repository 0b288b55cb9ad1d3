"""All tests of one method, on the batches of one rank."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor, nn

from fitlight.attribution.draws import hash_history
from fitlight.attribution.engine.forward_pass import ForwardPass, Job
from fitlight.attribution.inference.inference_context import inference_context
from fitlight.attribution.scoring import ScoringMethod
from fitlight.core.errors import FitlightError
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.evaluation.drops import CarryMode, DropMetrics, drop_measurements
from fitlight.evaluation.faithfulness import FaithfulnessMetrics
from fitlight.evaluation.ground_truth import GroundTruthMetrics
from fitlight.evaluation.metrics import GatheredColumns
from fitlight.evaluation.ranking import INELIGIBLE_KEY, compute_ranking_keys, select_top_k
from fitlight.nn.retain import RetainNetwork


@dataclass(frozen=True)
class SuiteSettings:
    """The settings of the tests that evaluate a method.

    Args:
        drops: The drop tests: each series' top `cell`, evaluated at its step; all scores above a `percentile`; each
            series' `top_k`. By default the first on simulated data, and the other two on other data.
        start: The first step whose measurements can be dropped.
        percentile: The threshold of the `percentile` test, over the scores of the measurements from `start` on.
        k: The numbers of measurements that `top_k` drops.
        carry: Whether the previous value replaces all measurements to the series' `end`, or only the dropped `one`.
        movers: `top_k` is also reported for the series whose predictions have the widest ranges. This is their number,
            or, if below 1, their minimum range.
        resamples: The number of bootstrap resamples of the patients, for confidence intervals. 0 for none.
    """

    drops: list[Literal["cell", "percentile", "top_k"]] | None = None
    start: int = 10
    percentile: float = 95.0
    k: list[int] = field(default_factory=lambda: [10, 50])
    carry: CarryMode = "end"
    movers: float = 300
    resamples: int = 1000

    def __post_init__(self) -> None:
        for name, is_valid, requirement in (
            ("start", self.start >= 1, "at least 1"),
            ("percentile", 0 < self.percentile < 100, "in (0, 100)"),
            ("k", all(k >= 1 for k in self.k), "a list of numbers that are at least 1"),
            ("movers", self.movers > 0, "above 0"),
            ("resamples", 0 <= self.resamples <= 10_000, "from 0 to 10,000"),
        ):
            if not is_valid:
                raise FitlightError(f"{name} must be {requirement}, got {getattr(self, name)}")


@dataclass(frozen=True)
class _ScoredChunk:
    """A chunk of series that has been scored, and is stored until the drop tests run."""

    batch: Series
    job: Job
    patients: Tensor
    keys: Tensor
    """[series, time, feature]: the ranking keys of the measurements."""
    subset_keys: dict[str, Tensor]
    """[series, time, subset] ranking keys, by the suffix of the test's name. Empty without subsets."""
    prediction_ranges: Tensor


class EvaluationSuite(nn.Module):
    """The metrics of one method. `update` scores a batch, and `compute` runs the drop tests, which need all scores.

    Args:
        method: The method to evaluate.
        settings: The settings of the tests.
        schema: The data's schema.
        truth_names: The names of the data's ground truths.
        weights: From `draw_bootstrap_weights`.
        has_labels: Whether the batches have labels.
    """

    def __init__(
        self,
        method: ScoringMethod,
        settings: SuiteSettings,
        schema: Schema,
        truth_names: Sequence[str],
        weights: Tensor,
        has_labels: bool,
    ) -> None:
        super().__init__()
        self.method = method
        self.settings = settings
        self.label_per = schema.label_per
        self.chunks: list[_ScoredChunk] = []
        self.subsets = method.named_subsets
        self.ground_truth = GroundTruthMetrics(truth_names, weights) if truth_names else None
        # RETAIN is a different model, so its step effects are not comparable, and each would rerun a whole prefix.
        self.faithfulness = None if isinstance(method.model, RetainNetwork) else FaithfulnessMetrics(weights)
        self.eligible_keys = GatheredColumns(torch.int64)
        self.prediction_ranges = GatheredColumns(torch.float64)
        default_drops = ["cell"] if truth_names else ["percentile", "top_k"]
        self.drop_tests = default_drops if settings.drops is None else settings.drops
        names = [name for name in self.drop_tests if name != "top_k"]
        names += [f"top_{k}{suffix}" for k in settings.k for suffix in ("", "_movers") if "top_k" in self.drop_tests]
        names += [f"subset {name}{suffix}" for name in self.subsets for suffix in ("", "/random")]
        output_count = len(schema.outputs) if has_labels and method.task != "regression" else 0
        self.drop_metrics = {name: DropMetrics(method.task, output_count, weights) for name in names}
        self.submodules = nn.ModuleList(self.drop_metrics.values())

    @torch.inference_mode(False)
    def update(self, batch: Series, truths: Mapping[str, Tensor], patients: Tensor) -> None:
        """Score a batch, and add it to the metrics. `patients` is each series' column of the weights."""
        inputs = Series.from_arrays(batch.values, batch.measured, batch.lengths)
        with inference_context(self.method.model):
            for rows, forward in self.method.iterate_forward_passes(inputs):
                arrays = self.method.compute_arrays(forward)
                step_count = forward.x.shape[1]
                importance = arrays["scores"].abs() if self.method.signed else arrays["scores"]
                if self.ground_truth:
                    chunk_truths = {name: truth[rows, :step_count] for name, truth in truths.items()}
                    self.ground_truth.update(importance, chunk_truths, forward.batch.valid, patients[rows])
                importance = importance[..., forward.statistics.dynamic]
                if self.faithfulness:
                    self.faithfulness.update(forward, importance, patients[rows])
                labels = None if batch.labels is None else batch.labels[rows, :step_count]
                self._store_chunk(forward, importance, arrays.get("subset_scores"), labels, patients[rows])

    def _store_chunk(
        self,
        forward: ForwardPass,
        importance: Tensor,
        subset_scores: Tensor | None,
        labels: Tensor | None,
        patients: Tensor,
    ) -> None:
        """Store what the drop tests need of a scored chunk. Its series and their keys are moved to the CPU."""
        is_eligible = forward.perturbable.clone()
        is_eligible[:, : self.settings.start] = False
        keys = compute_ranking_keys(forward, importance, is_eligible)
        subset_keys = {}
        if subset_scores is not None:
            has_member = (is_eligible[:, :, None] & self._build_subset_masks(forward)).any(-1)
            random_scores = hash_history(self.method.settings["seed"], forward.x, has_member.shape[2])
            subset_keys = {
                "": compute_ranking_keys(forward, subset_scores, has_member),
                "/random": compute_ranking_keys(forward, random_scores, has_member),
            }
        low, high = forward.prediction.where(forward.batch.valid[..., None], forward.prediction[:, :1]).aminmax(dim=1)
        ranges = (high - low).mean(1)
        self.prediction_ranges.update(ranges)
        if "percentile" in self.drop_tests:
            self.eligible_keys.update(keys[is_eligible])
        batch = replace(forward.batch, labels=labels).to("cpu")
        self.chunks.append(_ScoredChunk(batch, forward.job, patients, keys.cpu(), subset_keys, ranges))

    def _build_subset_masks(self, forward: ForwardPass) -> Tensor:
        """Return which dynamic features each subset contains, shaped [subset, feature]."""
        return forward.perturbable.new_tensor(
            [[column in subset for column in forward.statistics.dynamic] for subset in self.subsets.values()]
        )

    def compute(self) -> dict[str, Tensor]:
        """Run the drop tests, and return all metrics by name, each shaped [1 + resample]. Every rank must call this."""
        keys = self.eligible_keys.compute()[0].view(-1)
        ranges = self.prediction_ranges.compute()[0].view(-1)
        movers = self.settings.movers
        drop_count = round(len(keys) * (1 - self.settings.percentile / 100))
        min_key = int(keys.kthvalue(len(keys) - drop_count + 1).values) if drop_count else torch.iinfo(keys.dtype).max
        min_range = movers if movers < 1 else float(ranges.topk(min(int(movers), len(ranges))).values[-1])
        with inference_context(self.method.model):
            while self.chunks and self.drop_metrics:
                self._run_drop_tests(self.chunks.pop(), min_key, min_range)
        groups = [group.compute() for group in (self.ground_truth, self.faithfulness) if group]
        groups += [
            {f"{name}/{key}": values for key, values in metrics.compute().items()}
            for name, metrics in self.drop_metrics.items()
        ]
        return {key: values.view(-1) for group in groups for key, values in group.items()}

    def _run_drop_tests(self, chunk: _ScoredChunk, min_key: int, min_range: float) -> None:
        """Add `chunk` to the drop metrics, given `min_key` for `percentile` and `min_range` for movers."""
        batch = chunk.batch.to(chunk.job.scheduler.device)
        forward = ForwardPass(chunk.job, batch)
        steps = torch.arange(forward.x.shape[1], device=forward.x.device)
        is_target = batch.last_step_mask if self.label_per == "series" else batch.valid & (steps >= self.settings.start)
        predict_observed = cache(lambda: forward.predict_series(forward.x, is_target))
        is_mover = (chunk.prediction_ranges >= min_range)[:, None]
        for name, is_selected in self._iterate_selections(forward, chunk, min_key):
            is_evaluated = is_selected.any(-1) if name == "cell" else is_target
            before = forward.predict_series(forward.x, is_evaluated) if name == "cell" else predict_observed()
            after = forward.predict_series(drop_measurements(forward, is_selected, self.settings.carry), is_evaluated)
            for key, mask in ((name, is_evaluated), (f"{name}_movers", is_evaluated & is_mover)):
                if key in self.drop_metrics:
                    labels = None if batch.labels is None else batch.labels[mask]
                    self.drop_metrics[key].update(
                        before[mask], after[mask], labels, chunk.patients[mask.nonzero()[:, 0]]
                    )

    def _iterate_selections(
        self, forward: ForwardPass, chunk: _ScoredChunk, min_key: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the name of each drop test, and [series, time, feature] booleans of the measurements it drops."""
        keys = chunk.keys.to(forward.x.device)
        carries_to_end = self.settings.carry == "end"
        if "cell" in self.drop_tests:
            yield "cell", select_top_k(keys, 1)
        if "percentile" in self.drop_tests:
            yield "percentile", keys >= min_key
        for k in self.settings.k if "top_k" in self.drop_tests else ():
            # A measurement after a more important one of its feature is dropped with it, so it is not counted in k.
            candidates = keys.where(keys == keys.cummax(1).values, INELIGIBLE_KEY) if carries_to_end else keys
            yield f"top_{k}", select_top_k(candidates, k)
        for index, name in enumerate(self.subsets):
            for suffix, subset_keys in chunk.subset_keys.items():
                is_dropped = select_top_k(subset_keys[..., index, None], 1)
                is_dropped = is_dropped.cumsum(1) > 0 if carries_to_end else is_dropped
                yield f"subset {name}{suffix}", is_dropped & self._build_subset_masks(forward)[index]
