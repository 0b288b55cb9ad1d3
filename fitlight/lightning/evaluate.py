"""The LightningModule that evaluates one method on a data set."""

from pathlib import Path

from torch import Tensor

from fitlight.core.series import Series
from fitlight.io.tensor_files import save_tensors
from fitlight.lightning.explain import BaseExplainerModule
from fitlight.lightning.ranks import synchronize_ranks
from fitlight.workflows.evaluate import MethodEvaluator


class EvaluateModule(BaseExplainerModule):
    """Runs an evaluator under `Trainer.predict`, which gives each series to exactly one rank.

    Args:
        evaluator: Accumulates the metrics. Afterwards every rank holds them as `metrics`.
        metrics_path: A file to which the first rank writes them, for a parent process.
    """

    def __init__(self, evaluator: MethodEvaluator, metrics_path: Path | None = None) -> None:
        super().__init__(evaluator.method)
        self.evaluator = evaluator
        self.metrics_path = metrics_path
        self.metrics: dict[str, Tensor] = {}

    def predict_step(self, batch: Series, batch_idx: int = 0) -> None:
        self.evaluator.update(batch)

    def on_predict_epoch_end(self) -> None:
        synchronize_ranks(self.trainer)
        self.metrics = self.evaluator.suite.compute()
        if self.metrics_path and self.trainer.is_global_zero:
            save_tensors(self.metrics, self.metrics_path)
