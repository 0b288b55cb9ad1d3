"""The callback that logs figures to TensorBoard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import TensorBoardLogger

from fitlight.core.errors import FitlightError
from fitlight.lightning.unified import UnifiedTrainerMixin, get_unified_class
from fitlight.lightning.writer import ScoresWriter
from fitlight.reporting.result import open_scores


def is_tensorboard_logger(logger: object) -> bool:
    """Return whether `logger` is a `TensorBoardLogger` of either Lightning package."""
    return isinstance(logger, (TensorBoardLogger, get_unified_class("loggers.TensorBoardLogger") or TensorBoardLogger))


class HeatmapLogger(UnifiedTrainerMixin, pl.Callback):
    """A callback that logs figures of the cohort and of selected series to TensorBoard after prediction.

    Args:
        writer: The callback that writes the scores file. It must be registered with the same Trainer.
        count: The number of series to plot. Those with the largest prediction changes are selected.
        series: The ids of the series to plot instead.

    Example:
        >>> import fitlight, pytorch_lightning as pl
        >>> writer = fitlight.ScoresWriter()
        >>> callbacks = [writer, fitlight.HeatmapLogger(writer, count=4)]
        >>> trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, logger=pl.loggers.TensorBoardLogger("logs"))
    """

    unified_base_name = "Callback"

    def __init__(self, writer: ScoresWriter, count: int = 8, series: Sequence[str] | None = None) -> None:
        self.writer = writer
        self.count = count
        self.series = series
        self.plotted_series: list[str] | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self.writer not in trainer.callbacks:  # type: ignore[attr-defined]
            raise FitlightError(
                "HeatmapLogger's `writer` must be among the Trainer's callbacks "
                "(`fitlight predict` adds both itself: see its --figures)"
            )

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.log_figures(trainer, self.writer.path)

    def log_figures(self, trainer: pl.Trainer, path: Path) -> None:
        """Log the figures of the scores file at `path`, on rank 0 only."""
        loggers: list[Any] = list(filter(is_tensorboard_logger, trainer.loggers))
        if trainer.is_global_zero and loggers:
            from fitlight.reporting.plots.tensorboard_export import add_figures  # matplotlib is slow to import

            with open_scores(path) as scores:
                self.plotted_series = list(self.series or scores.most_moved(max(self.count, 0)))
                add_figures(Path(loggers[0].log_dir), scores, self.plotted_series, include_cohort=True)
