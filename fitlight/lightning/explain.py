"""The LightningModule whose `predict_step` explains a batch."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import pytorch_lightning as pl
from torch.utils.data import DataLoader, IterableDataset, Subset

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.inference.inference_context import check_device, get_first_weight, get_module
from fitlight.attribution.scoring import ScoringMethod
from fitlight.attribution.why.method import WhyMethod
from fitlight.core.background import BackgroundSample, select_baseline_rows, select_spaced_rows
from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.explainers.explanation import Explanation
from fitlight.lightning.ranks import synchronize_ranks
from fitlight.lightning.unified import UnifiedTrainerMixin
from fitlight.workflows.explain import explain_batch, resolve_why, sample_background


class PredictOutput(NamedTuple):
    """The return value of `ExplainModule.predict_step`: a batch and its explanation."""

    series: Series
    explanation: Explanation


class BaseExplainerModule(UnifiedTrainerMixin, pl.LightningModule):
    """A base class that moves an explainer's model to the Trainer's device, and restores its device afterwards."""

    unified_base_name = "LightningModule"

    def __init__(self, explainer: AttributionMethod) -> None:
        super().__init__()
        self.model = get_module(explainer.model)
        weight = get_first_weight(explainer.model)
        self.original_device = None if weight is None else weight.device

    def setup(self, stage: str) -> None:
        """Refuse an unsupported device, and a precision that would cast the model."""
        check_device(self.trainer.strategy.root_device)
        synchronize_ranks(self.trainer)  # A rank detects a peer's exit only after their first synchronization.
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise FitlightError(
                f"{format_option('precision', self.trainer.precision, prefix='trainer.')} "
                "would round the inputs and the weights: use 32"
            )

    def cpu(self) -> Self:
        """Move the module to the CPU, as Lightning's teardown requests, and the model to its original device."""
        super().cpu()
        if self.model is not None and self.original_device is not None:
            self.model.to(self.original_device)
        return self


class ExplainModule(BaseExplainerModule):
    """A module that runs an explainer under `Trainer.predict`, and `Why` on each series' main rises and falls.

    A batch is `(x, measured)`, `(x, measured, lengths)`, or a dict of `Series`' fields.

    Args:
        explainer: The explainer to apply to each batch, such as `FIT`.
        schema: Units, output names and the length of a step, for the scores file and the figures.
        why: A `Why` for the same model, or False for none. By default it is created from the explainer's background,
            or else from up to 1,000 of the DataLoader's series.

    Example:
        >>> import torch, fitlight, pytorch_lightning as pl
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.Occlusion(lambda x: x[:, -1, 0], background, task="binary", output="logits")
        >>> batches = torch.utils.data.DataLoader(list(zip(x, x > 0)), batch_size=4)
        >>> trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        >>> trainer.predict(fitlight.ExplainModule(explainer), batches)[0].explanation.scores.shape
        torch.Size([4, 6, 3])
    """

    def __init__(self, explainer: ScoringMethod, schema: Schema | None = None, why: WhyMethod | bool = True) -> None:
        super().__init__(explainer)
        self.explainer = explainer
        self.schema = schema
        self.why = why
        self.requires_cpu = False

    def predict_step(self, batch: Any, batch_idx: int = 0) -> PredictOutput | None:
        """Return the validated batch and its explanation, or None for the empty batch of a rank without series."""
        series = Series.from_batch(batch)
        if not series.lengths.any():
            return None
        series = self._move_to_supported_device(series)
        validated = Series.from_arrays(series.values, series.measured, series.lengths)
        series = replace(series, values=validated.values, measured=validated.measured, lengths=validated.lengths)
        why = resolve_why(self.explainer, self.why, lambda: self._sample_background(series))
        self.why = why or False
        result = explain_batch(self.explainer, series, self.schema, why)
        return PredictOutput(series, Explanation(result.arrays, result.attrs))

    def _move_to_supported_device(self, series: Series) -> Series:
        """Return `series` on a device that the model accepts.

        A model without weights cannot be moved. It is tried on the batch's device, and if that fails, this batch and
        all later ones are moved to the CPU.
        """
        if self.original_device is None and series.values.device.type != "cpu" and not self.requires_cpu:
            try:
                self.explainer.get_executor(series)
            except FitlightError:
                self.requires_cpu = True
        return series.to("cpu") if self.requires_cpu else series

    def _sample_background(self, batch: Series) -> BackgroundSample:
        """Return evenly spaced series of the DataLoader's whole data set, so that all ranks get the same background.

        If the data set cannot be indexed, they are taken from `batch`, which is the first batch.
        """
        loader = self.trainer.predict_dataloaders if self._trainer else None
        if isinstance(loader, DataLoader) and loader.batch_sampler and not isinstance(loader.dataset, IterableDataset):
            subset = Subset(loader.dataset, select_spaced_rows(len(loader.dataset)))  # type: ignore[arg-type]
            items = [Series.from_batch(item) for item in DataLoader(subset, 1, collate_fn=loader.collate_fn)]
            rows = select_baseline_rows(len(items), max(item.values.shape[1] for item in items), batch.values.shape[2])
            batch = Series.concatenate_batches([items[row] for row in rows])
        return sample_background(self.explainer, batch)
