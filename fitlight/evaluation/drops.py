"""Drop tests: the effect of removing the most important measurements on the model's predictions."""

from typing import Literal

import torch
from torch import Tensor, nn

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.core.imputation import find_last_measured
from fitlight.core.schema import Task
from fitlight.evaluation.metrics import RankingMetric, RatioMetric

CarryMode = Literal["end", "one"]


def drop_measurements(forward: ForwardPass, is_selected: Tensor, carry: CarryMode) -> Tensor:
    """Return the values with the selected measurements, and their imputed copies, replaced by the previous measurement.

    Args:
        forward: The forward pass over the observed series.
        is_selected: [series, time, feature], boolean: the measurements to drop.
        carry: `end` also drops all later measurements of the feature. `one` drops only those selected.
    """
    is_dropped = forward.statistics.expand_to_groups(is_selected) & forward.perturbable
    is_dropped = is_dropped.cumsum(1) > 0 if carry == "end" else is_dropped
    is_replaced = is_dropped.gather(1, forward.source_steps.clamp(min=0)) & (forward.source_steps >= 0)
    previous_steps = find_last_measured(forward.measured & ~is_replaced).clamp(min=0)
    return forward.x.gather(1, previous_steps).where(is_replaced, forward.x)


class DropMetrics(nn.Module):
    """The mean absolute `change` of the prediction and, for labelled classes, the decrease in `auroc` and `accuracy`.

    Several outputs are averaged. An output whose labels hold a single class has no AUROC.
    """

    def __init__(self, task: Task, labelled_output_count: int, weights: Tensor) -> None:
        super().__init__()
        self.task = task
        self.change = RatioMetric(weights)
        self.accuracy = RatioMetric(weights)
        self.rankings = [(RankingMetric(weights), RankingMetric(weights)) for _ in range(labelled_output_count)]
        """For each output: the metrics before and after the drop."""
        self.submodules = nn.ModuleList(metric for pair in self.rankings for metric in pair)

    def update(self, before: Tensor, after: Tensor, labels: Tensor | None, patients: Tensor) -> None:
        """Add [row, output] predictions `before` and `after` the drop. Unknown `labels` are NaN."""
        self.change.update(patients, (after - before).abs().mean(1), torch.ones_like(patients))
        if labels is None or not self.rankings:
            return
        is_labelled = ~labels.isnan()
        for output, pair in enumerate(self.rankings):
            rows = is_labelled[:, output]
            for metric, prediction in zip(pair, (before, after), strict=True):
                metric.update(prediction[rows, output].float(), labels[rows, output] > 0.5, patients[rows])
        if self.task == "multiclass":
            correct = [
                labels.gather(1, prediction.argmax(1, keepdim=True))[:, 0] == 1 for prediction in (before, after)
            ]
            self.accuracy.update(patients, correct[0].long() - correct[1].long(), is_labelled.any(1))
        else:
            correct = [((prediction > 0.5) == labels).sum(1) for prediction in (before, after)]
            self.accuracy.update(patients, correct[0] - correct[1], is_labelled.sum(1))

    def compute(self) -> dict[str, Tensor]:
        """Return the metrics by name, each shaped [1 + resample]."""
        if not self.rankings:
            return {"change": self.change.compute()}
        decreases = torch.stack([before.compute()[0] - after.compute()[0] for before, after in self.rankings])
        return {"auroc": decreases.nanmean(0), "accuracy": self.accuracy.compute(), "change": self.change.compute()}
