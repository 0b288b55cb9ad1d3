"""Known-cause metrics: whether a rule's features rank first when a model that has learned it raises an alarm."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.inference.inference_context import inference_context, move_to_model_device
from fitlight.attribution.scoring import ScoringMethod
from fitlight.attribution.why.decomposition import Decomposition
from fitlight.attribution.why.intervals import Intervals
from fitlight.attribution.why.method import WhyMethod
from fitlight.core.series import Series
from fitlight.evaluation.ground_truth import compute_top_1_accuracy
from fitlight.evaluation.metrics import RatioMetric

POOLING_WINDOWS = ("last step", "half window", "window")
POOLINGS = (
    *(
        f"{reduction} {window}"
        for reduction in ("sum", "abs sum", "abs max", "direction")
        for window in POOLING_WINDOWS
    ),
    "lags",
    "why",
)
"""The reductions of a feature's scores over the steps up to an onset. A method's best one is reported."""
LOOKAHEAD_STEPS = 3
"""The number of steps after the onset that a non-causal method is given."""


class KnownCauseMetrics(nn.Module):
    """Metrics over the onsets of a known cause.

    `causes/fired` is the fraction of onsets at which the prediction crosses 0.5. Over those onsets, `causes/named` is
    the top-1 accuracy, and `causes/credit` is the causes' mean fraction of the absolute attributions.

    Args:
        method: The method to evaluate. `Why` explains the rise as `predict` would, or the level for a static cause.
        window: The number of steps over which scores are pooled, and the longest interval that `Why` explains.
        weights: From `draw_bootstrap_weights`.
    """

    def __init__(self, method: ScoringMethod | WhyMethod, window: int, weights: Tensor) -> None:
        super().__init__()
        self.method = method
        self.window = window
        self.alarm_rate = RatioMetric(weights)
        self.accuracies = nn.ModuleDict({name: RatioMetric(weights) for name in POOLINGS})
        self.credits = nn.ModuleDict({name: RatioMetric(weights) for name in POOLINGS})

    @torch.inference_mode(False)
    def update(self, batch: Series, truths: Mapping[str, Tensor], patients: Tensor) -> None:
        """Add the onsets that `truths["changes"]` marks. `patients` is each series' column of the weights."""
        series, onsets = truths["changes"].any(2).nonzero().T
        if not len(series):
            return
        is_cause = truths["changes"][series, onsets]
        is_static = not is_cause[:, self.method.statistics.dynamic].any()
        batch = move_to_model_device(
            Series.from_arrays(batch.values[series], batch.measured[series], batch.lengths[series]), self.method.model
        )
        with inference_context(self.method.model):
            outputs = self.method.get_executor(batch).compute_outputs(batch)
        risk = self.method.likelihood.compute_mean(self.method.likelihood.to_distribution(outputs))[..., 0]
        onset_risk, previous_risk = risk.gather(1, torch.stack([onsets, onsets - self.window], 1)).T
        is_alarm = (onset_risk > 0.5) & ((previous_risk < 0.5) | is_static)
        self.alarm_rate.update(patients[series], is_alarm, torch.ones_like(is_alarm))
        if not len(alarms := is_alarm.nonzero()[:, 0]):
            return
        for rows, pooled in self._iterate_pooled_scores(batch.select_rows(alarms), onsets[alarms], is_static):
            row_causes = is_cause[alarms[rows]]
            row_patients = patients[series[alarms[rows]]]
            for name, scores in pooled.items():
                accuracy = compute_top_1_accuracy(scores, row_causes)
                credit = (scores.abs() * row_causes).sum(1) / scores.abs().sum(1).clamp(min=1e-30)
                self.accuracies[name].update(row_patients, accuracy, torch.ones_like(row_patients))  # type: ignore[operator]
                self.credits[name].update(row_patients, credit, torch.ones_like(row_patients))  # type: ignore[operator]

    def _iterate_pooled_scores(
        self, batch: Series, onsets: Tensor, is_static: bool
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Yield the rows of each chunk, and their [series, feature] scores for each pooling of the method."""
        method = self.method
        if isinstance(method, WhyMethod):
            yield torch.arange(len(onsets)), self._attribute_onsets(method, batch, onsets.cpu(), is_static)
            return
        lengths = batch.lengths.minimum(onsets + 1 + (0 if method.causal else LOOKAHEAD_STEPS))
        batch = Series.from_arrays(batch.values, batch.measured, lengths)
        job = method.create_job(method.get_executor(batch), batch)
        for rows in job.scheduler.split_series(batch.lengths, method.cost):
            chunk = batch.select_rows(rows)
            lags = onsets[rows, None] - torch.arange(chunk.values.shape[1], device=onsets.device)
            with inference_context(method.model):
                arrays = method.compute_arrays(ForwardPass(job, chunk, scored_steps=lags < self.window))
            pooled: dict[str, Tensor] = {}
            for window, step_count in zip(POOLING_WINDOWS, (1, (self.window + 1) // 2, self.window), strict=True):
                is_inside = ((lags >= 0) & (lags < step_count))[..., None]
                scores = arrays["scores"].where(is_inside, 0)
                pooled |= {
                    f"sum {window}": scores.sum(1),
                    f"abs sum {window}": scores.abs().sum(1),
                    f"abs max {window}": scores.abs().amax(1),
                }
                if "direction" in arrays:
                    pooled[f"direction {window}"] = arrays["direction"][..., 0].where(is_inside, 0).sum(1)
            if "lag_scores" in arrays:
                is_onset_lag = lags[..., None, None] == torch.arange(arrays["lag_scores"].shape[3], device=lags.device)
                pooled["lags"] = arrays["lag_scores"].where(is_onset_lag, 0).sum((1, 3))
            yield rows, pooled

    def _attribute_onsets(self, why: WhyMethod, batch: Series, onsets: Tensor, is_static: bool) -> dict[str, Tensor]:
        """Return the pooling `why`: the [series, feature] attributions of the first output at `onsets`."""

        def attribute_rows(rows: Tensor, forward: ForwardPass, decomposition: Decomposition) -> dict[str, Tensor]:
            ends = onsets[rows]
            intervals = Intervals.for_all_outputs(forward, torch.full_like(ends, -1) if is_static else ends - 1, ends)
            if not is_static:
                intervals = decomposition.extend_interval_start(intervals, ends - self.window, torch.ones(len(ends)))
            parts = decomposition.compute_parts(intervals, None)
            return {"why": (parts["value"] + parts["measuring"])[..., 0]}

        return why.map_passes(replace(batch, lengths=(onsets + 1).to(batch.lengths)), attribute_rows)

    def compute(self) -> dict[str, Tensor]:
        """Return the metrics by name, each shaped [1 + resample]."""
        metrics = {"causes/fired": self.alarm_rate.compute().view(-1)}
        for name, ratios in (("named", self.accuracies), ("credit", self.credits)):
            by_pooling = torch.stack([ratio.compute().view(-1) for ratio in ratios.values()])  # type: ignore[operator]
            metrics[f"causes/{name}"] = by_pooling[by_pooling[:, 0].nan_to_num(-1).argmax()]
        return metrics
