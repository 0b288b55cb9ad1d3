"""The training and validation loop of models that predict the label at every step."""

import logging
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fitlight.core.errors import FitlightError
from fitlight.core.series import Series, append_mask
from fitlight.data.module import SeriesDataModule, TrainingData
from fitlight.data.validation.leakage import check_label_leakage
from fitlight.lightning.metrics import RankingMetrics, RootMeanSquaredError, WeightedMean
from fitlight.lightning.trained import TrainedModel
from fitlight.results.statistics.chance import CHANCE_WARNING

log = logging.getLogger("fitlight")
MIN_RELIABLE_AUROC = 0.55
"""The validation AUROC below which a model is reported as indistinguishable from chance."""


class Classifier(TrainedModel):
    """The base class of the built-in predictors. The schema determines the task and the input and output sizes.

    A per-series label is also the target at every step, so that each step's prediction is a meaningful risk.
    AUROC and AUPRC are then computed at the last step.
    """

    supports_regression: ClassVar[bool] = False

    def __init__(self, trained_on: TrainingData, reads_mask: bool) -> None:
        super().__init__(trained_on)
        self.reads_mask = reads_mask
        self.input_size = len(self.schema.features) * (2 if reads_mask else 1)
        self.mean_loss = WeightedMean()
        self.is_regression = self.schema.task == "regression"
        self.quality = RootMeanSquaredError() if self.is_regression else RankingMetrics(len(self.schema.outputs))

    def get_explainable_network(self) -> tuple[torch.nn.Module, bool]:
        """Return the plain network that explainers run, and whether it reads the observation mask."""
        raise NotImplementedError

    def get_explainer_arguments(self) -> dict[str, Any]:
        """Return the explainer's keyword arguments that specify this model, its task and its output type."""
        return {"model": self, "task": self.schema.task, "output": "logits"}

    def _build_inputs(self, x: Tensor, measured: Tensor) -> Tensor:
        return append_mask(x, measured) if self.reads_mask else x

    def compute_logits(self, batch: Series, step_mask: Tensor) -> Tensor:
        """Return the outputs at the steps that `step_mask` [series, time] selects, shaped [row, output]."""
        raise NotImplementedError

    def _select_loss_steps(self, labelled: Tensor) -> Tensor:
        """Return the mask of the `labelled` steps that contribute to the loss, shaped [series, time]."""
        return labelled

    @classmethod
    def for_data(cls, data: SeriesDataModule, **arguments: Any) -> Self:
        """Check `data` for missing labels, single-class outputs and label leakage, then create an untrained model."""
        cohort = data.cohort
        is_regression = cohort.schema.task == "regression"
        if is_regression and not cls.supports_regression:
            raise FitlightError(
                f"the {cls.role} model only classifies: for regression, use the black box or a custom model"
            )
        for split in ("train", "val"):
            labels = None if cohort.labels is None else cohort.labels[cohort.get_step_mask(data.get_rows(split))]
            if labels is None or np.isnan(labels).all():
                raise FitlightError(f"a black box needs labels, and the {split} split of {data.name} has none")
            is_usable = ((labels == 0).any(0) & (labels == 1).any(0)) | is_regression
            for output in np.array(cohort.schema.outputs)[~is_usable]:
                consequence = "it cannot be learned" if split == "train" else "AUROC and AUPRC leave it out"
                log.warning(f"warning    The {split} split holds one class of '{output}', so {consequence}.")
        if not data.built_in:
            check_label_leakage(cohort, np.flatnonzero(data.splits != "test"), data.checked)
        return super().for_data(data, **arguments)

    def _predict_labelled_steps(self, batch: Series) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs and labels [row, output] of the steps in the loss, and their mask [series, time]."""
        assert batch.labels is not None
        step_mask = self._select_loss_steps(batch.valid & ~batch.labels.isnan().all(-1))
        return self.compute_logits(batch, step_mask), batch.labels[step_mask], step_mask

    def _compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss over the labels that are not NaN, or 0 if there are none."""
        if self.schema.task == "multiclass":
            losses = F.cross_entropy(outputs, labels, reduction="none")
        else:
            is_labelled = ~labels.isnan()
            losses = F.binary_cross_entropy_with_logits(outputs[is_labelled], labels[is_labelled], reduction="none")
        return losses.sum() / max(len(losses), 1)

    def training_step(self, batch: Series) -> Tensor:
        outputs, labels, _ = self._predict_labelled_steps(batch)
        loss = self._compute_loss(outputs, labels)
        self.log("train/loss", loss, on_step=False, on_epoch=True, batch_size=len(batch.lengths), sync_dist=True)
        return loss

    def validation_step(self, batch: Series) -> None:
        outputs, labels, step_mask = self._predict_labelled_steps(batch)
        self.mean_loss.update(self._compute_loss(outputs, labels), (~labels.isnan()).sum())
        if self.schema.label_per == "series":
            is_last_step = batch.last_step_mask[step_mask]
            outputs = outputs[is_last_step]
            labels = labels[is_last_step]
        if not self.is_regression:
            outputs = outputs.softmax(-1) if self.schema.task == "multiclass" else outputs.sigmoid()
        self.quality.update(outputs, labels)

    def test_step(self, batch: Series) -> None:
        self.validation_step(batch)

    def _end_epoch(self, stage: str) -> None:
        self._log_epoch_metrics(stage, {"loss": self.mean_loss.compute(), **self.quality.compute()})
        self.mean_loss.reset()
        self.quality.reset()

    def on_validation_epoch_end(self) -> None:
        self._end_epoch("val")

    def on_test_epoch_end(self) -> None:
        self._end_epoch("test")

    def warning(self) -> str | None:
        if self.validation.get("auroc", 1) >= MIN_RELIABLE_AUROC:
            return None
        return f"{CHANCE_WARNING}: its validation AUROC is {self.validation['auroc']:.2f}. Its reasons may be noise."

    def summary(self) -> str:
        return f"validation {RankingMetrics.format_metrics(self.validation)}" if self.validation else "not validated"
