"""`Why`: the change of a prediction, attributed to new values, to the observation mask, and to a residual."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.executors.base import Executor
from fitlight.attribution.executors.selection import create_executor
from fitlight.attribution.inference.caller import compute_max_difference
from fitlight.attribution.inference.inference_context import (
    disable_cudnn,
    gradient_context,
    inference_context,
    move_to_model_device,
)
from fitlight.attribution.input_checks import mask_unobserved
from fitlight.attribution.settings import LeftOpenRange, PermutationCount, Seed
from fitlight.attribution.why.counterfactuals import Counterfactuals
from fitlight.attribution.why.decomposition import Decomposition
from fitlight.attribution.why.intervals import Intervals
from fitlight.attribution.why.solvers.protocol import PermutationSampling, SolverContext
from fitlight.attribution.why.solvers.selection import SolverName, select_solver
from fitlight.attribution.wrappers.adapter import Adapter
from fitlight.attribution.wrappers.rate_adapter import RateAdapter
from fitlight.core.background import BackgroundSample
from fitlight.core.baseline import Baseline
from fitlight.core.errors import FitlightError
from fitlight.core.imputation import UNLIMITED_FILL
from fitlight.core.series import Series
from fitlight.core.statistics import FeatureStatistics

MAX_PROBE_SERIES = 32
MAX_PROBE_STEPS = 48


@dataclass(eq=False)
class WhyMethod(AttributionMethod):
    """Additive attribution of the change of a prediction between two steps, or of its difference from a baseline.

    The baseline is a typical patient. With `f(values, mask)` the prediction at `end`, and all inputs up to `start` as
    observed::

        value     = f(observed values, observed mask) − f(held values, observed mask)
        measuring = f(held values, observed mask)     − f(held values, baseline mask)
        rest      = f(held values, baseline mask)     − the prediction at start

    The first two are divided among features and steps by integrated gradients (Sundararajan et al., ICML 2017), or by
    Shapley values where the model has no gradient or a feature is discrete. Unlike FIT, it also attributes to static
    features and context.

    Args:
        background: Training series, as a `Background`. They determine the baseline values and the baseline mask.
        tolerance: A segment of the integration path is bisected if its error exceeds this fraction of the sum of the
            absolute attributions.
        permutations: The number of permutations of the features that are sampled for Shapley values.
        seed: The seed of those permutations.
        solver: `gradients`, `shapley`, or `auto` for the first of those that applies to the model.
        context: Static and other columns that count as measured whenever they change, besides the background's.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> why = fitlight.Why(model, fitlight.Background(x, measured="all"), task="binary", output="logits")
        >>> parts = why.explain(x, measured="all", start=2, end=5)
        >>> total = parts.value.sum((1, 2)) + parts.measuring.sum((1, 2)) + parts.rest
        >>> parts.value.shape, torch.allclose(total, parts.after - parts.before, atol=1e-6)
        (torch.Size([8, 6, 3, 1]), True)
    """

    name = "why"
    statistics_source = "the background has"

    background: BackgroundSample
    _: KW_ONLY
    tolerance: Annotated[float, LeftOpenRange(0, 1)] = 0.02
    permutations: PermutationCount = 16
    seed: Seed = 0
    solver: SolverName = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.background, BackgroundSample):
            raise FitlightError(
                "Why needs a fitlight.Background(x_train, measured=...) as `background`, "
                f"got {type(self.background).__name__}"
            )
        super().__post_init__()
        self.baseline = Baseline.from_background(self.background)
        self._decomposition: Decomposition | None = None

    @property
    def distribution(self) -> BackgroundSample:
        return self.background

    @property
    def statistics(self) -> FeatureStatistics:
        return self.background.statistics

    def create_executor(self, batch: Series, live: bool = False) -> Executor:
        """Return a new executor. An `Adapter` is passed a floating-point mask if that changes none of its outputs."""
        executor = super().create_executor(batch, live)
        if isinstance(self.model, Adapter) and not self.model.numpy:
            with suppress(FitlightError), inference_context(self.model):
                rate_executor = create_executor(
                    RateAdapter(self.model.net, self.model.call), batch, "argument", self.by_prefix, False
                )
                probe = batch.select_rows(torch.arange(min(MAX_PROBE_SERIES, len(batch.lengths))))
                if not compute_max_difference(
                    rate_executor.compute_last_outputs(probe), executor.compute_last_outputs(probe)
                ):
                    return rate_executor
        return executor

    def attribute_intervals(self, batch: Series, starts: Tensor, ends: Tensor) -> dict[str, Tensor]:
        """Return the arrays of `Parts` for one interval of each series. A start of -1 compares with the baseline."""

        def attribute_rows(rows: Tensor, forward: ForwardPass, decomposition: Decomposition) -> dict[str, Tensor]:
            intervals = Intervals.for_all_outputs(forward, starts[rows], ends[rows])
            return decomposition.compute_parts(intervals, batch.values.shape[1])

        arrays = self.map_passes(replace(batch, lengths=(ends + 1).to(batch.lengths)), attribute_rows)
        values = mask_unobserved(batch, self.statistics)
        return arrays | {"start": starts, "end": ends, "values": values, "rate": self.baseline.rate}

    @torch.inference_mode(False)
    def map_passes(
        self, batch: Series, function: Callable[[Tensor, ForwardPass, Decomposition], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Apply `function` to the rows and the forward pass of each chunk, and return its [series, ...] arrays."""
        device = batch.values.device
        batch = move_to_model_device(Series.from_arrays(batch.values, batch.measured, batch.lengths), self.model)
        executor = self.get_executor(batch)
        job = self.create_job(executor, batch)
        chunks = []
        with inference_context(self.model), disable_cudnn():
            self._decomposition = decomposition = self._decomposition or self._create_decomposition(executor)

            def process_chunk(rows: Tensor) -> None:
                chunks.append((rows, function(rows, ForwardPass(job, batch.select_rows(rows)), decomposition)))

            job.scheduler.map_chunks(process_chunk, batch.lengths, self.cost, parallel=True)
        order = torch.cat([rows for rows, _ in chunks]).argsort()
        dtype = torch.promote_types(batch.values.dtype, torch.float32)
        return {
            name: torch.cat([arrays[name].to(device, dtype) for _, arrays in chunks])[order] for name in chunks[0][1]
        }

    def _create_decomposition(self, executor: Executor) -> Decomposition:
        """Probe the model on background series for gradients and for support of a rate mask, and select the solver."""
        batch = move_to_model_device(self.background.get_probe(MAX_PROBE_SERIES, MAX_PROBE_STEPS), self.model)
        batch = replace(batch, values=batch.values.to(executor.probe.dtype))
        ends = batch.lengths.cpu() - 1
        intervals = Intervals.for_all_outputs(
            ForwardPass(self.create_job(executor, batch), batch), torch.full_like(ends, -1), ends
        )
        x = Counterfactuals(intervals, self.baseline).observed_inputs
        gradient_norms = torch.zeros_like(x[0, 0])
        with suppress(FitlightError), gradient_context(self.name):
            for target in range(intervals.outputs.shape[1]):
                _, gradients = intervals.compute_gradients(torch.arange(len(x)), x.__getitem__, target)
                gradient_norms += gradients.abs().sum((0, 1))
        has_gradient = ((gradient_norms > 0) & gradient_norms.isfinite()).cpu()

        feature_count = len(self.names)
        is_differentiable = has_gradient.clone()
        is_differentiable[:feature_count] &= ~self.baseline.is_discrete
        # A mask column without a gradient can hold a rate only if the model ignores it.
        is_boolean_mask = (torch.arange(len(has_gradient)) >= feature_count) & ~has_gradient
        flipped = (1 - x).where(is_boolean_mask.to(x.device), x)
        accepts_rates = not is_boolean_mask.any() or (
            bool(has_gradient[feature_count:].any())
            and not compute_max_difference(intervals.predict_all(flipped), intervals.predict_all(x))
        )
        # Gaps that hold a constant must be imputed again for the baseline mask, which must therefore be boolean.
        needs_imputation = any(
            self.statistics.fill_limit[column] < UNLIMITED_FILL and not self.baseline.fill_values[column].isnan()
            for column in self.statistics.dynamic
        )
        players = self.baseline.group_starts.repeat(2)[: len(has_gradient)]
        solver = select_solver(self.solver, SolverContext(self.model, is_differentiable, players, self.tolerance))
        sampling = PermutationSampling(self.permutations, self.seed)
        return Decomposition(self.baseline, solver, sampling, players, accepts_rates and not needs_imputation)
