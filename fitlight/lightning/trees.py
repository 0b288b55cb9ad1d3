"""Gradient-boosted trees on a window of steps: a non-differentiable built-in black box. It requires LightGBM."""

from typing import Annotated, Any

import numpy as np
import torch
from pytorch_lightning.strategies import ParallelStrategy
from torch import Tensor, nn
from torch.nn import functional as F

from fitlight.attribution.settings import Range
from fitlight.attribution.wrappers.window import Window
from fitlight.core.errors import FitlightError, format_option
from fitlight.core.series import Series
from fitlight.data.module import SeriesDataModule, TrainingData
from fitlight.lightning.classifier import Classifier
from fitlight.lightning.trained import PositiveFloat, PositiveInt


class Trees(Classifier):
    """LightGBM (Ke et al., NeurIPS 2017) on a window's values, observation masks and lagged differences.

    It predicts one binary label at every step. All trees are fitted before the first epoch.

    Args:
        trained_on: The metadata of the training data. `for_data` and `load` supply it.
        window: The number of steps that it reads.
        trees: The number of trees.
        leaves: The maximum number of leaves per tree.
        learning_rate: The weight of each tree.
        max_rows: The approximate maximum number of training steps. They are sampled at random.

    Example:
        >>> import torch, fitlight, pytorch_lightning as pl
        >>> from fitlight.data import State
        >>> data = State(n_series=20, n_steps=6)
        >>> model = fitlight.Trees.for_data(data, window=2, trees=3)
        >>> trainer = pl.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(model, data)
        >>> model(torch.randn(5, 2, 2 * 3)).shape  # [row, window, values and then mask] to logits
        torch.Size([5, 1])
    """

    role = "trees"
    has_gradients = False

    def __init__(
        self,
        trained_on: TrainingData,
        window: int = 7,
        trees: int = 100,
        leaves: int = 15,
        learning_rate: float = 0.15,
        max_rows: int = 100_000,
    ) -> None:
        super().__init__(trained_on, reads_mask=True)
        self.save_hyperparameters(ignore="trained_on", logger=False)
        self._check_hyperparameters(
            window=PositiveInt,
            trees=PositiveInt,
            leaves=Annotated[int, Range(2)],
            learning_rate=PositiveFloat,
            max_rows=PositiveFloat,
        )
        if self.schema.task != "binary":
            raise FitlightError(f"trees require one binary label, got the task {self.schema.task!r}")
        self.forest = Forest()

    def get_explainable_network(self) -> tuple[nn.Module, bool]:
        return Window(self.forest, self.hparams["window"]), True

    def forward(self, windows: Tensor) -> Tensor:
        return self.forest(windows)

    def _extract_windows(self, batch: Series, step_mask: Tensor) -> Tensor:
        """Return the windows that end at `step_mask`, shaped [row, window, input].

        As in `Window`, they are left-padded with copies of the first step.
        """
        window_size = self.hparams["window"]
        inputs = F.pad(self._build_inputs(batch.values, batch.measured).mT, (window_size - 1, 0), "replicate")
        return inputs.unfold(2, window_size, 1).permute(0, 2, 3, 1)[step_mask]

    def compute_logits(self, batch: Series, step_mask: Tensor) -> Tensor:
        return self.forest(self._extract_windows(batch, step_mask))

    def setup(self, stage: str) -> None:
        """Refuse distributed training, as trees have no gradients to average."""
        if stage == "fit" and isinstance(self.trainer.strategy, ParallelStrategy):
            raise FitlightError(
                f"trees are fitted in one process, got {type(self.trainer.strategy).__name__} with a world size of "
                f"{self.trainer.world_size}: use {format_option('devices', 1, prefix='trainer.')}, and no strategy"
            )

    def on_fit_start(self) -> None:
        """Fit all trees on a random sample of the labelled training steps."""
        data: SeriesDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        sampling_rate = self.hparams["max_rows"] / data.cohort.lengths[data.get_rows("train")].sum()
        features = []
        labels = []
        for batch in data.batches("train"):
            assert batch.labels is not None
            step_mask = batch.valid & ~batch.labels[..., 0].isnan() & (torch.rand(batch.valid.shape) < sampling_rate)
            features.append(build_tree_features(self._extract_windows(batch, step_mask)))
            labels.append(batch.labels[step_mask][:, 0].numpy())
        parameters = {
            "objective": "binary",
            "num_leaves": self.hparams["leaves"],
            "learning_rate": self.hparams["learning_rate"],
            "lambda_l2": 1.0,
            "verbose": -1,
            "deterministic": True,
            "force_col_wise": True,
        }
        dataset = _import_lightgbm().Dataset(np.concatenate(features), np.concatenate(labels))
        self.forest.booster = _import_lightgbm().train(parameters, dataset, self.hparams["trees"])

    def training_step(self, batch: Series) -> None:  # type: ignore[override]
        """Do nothing, as `on_fit_start` has fitted the trees."""

    def configure_optimizers(self) -> None:
        """Configure no optimizer, as the model has no parameters."""


class Forest(nn.Module):
    """A module that maps windows [row, window, input] to logits [row, 1].

    Its state dict holds the trees in LightGBM's text format.
    """

    booster: Any = None

    def forward(self, windows: Tensor) -> Tensor:
        if self.booster is None:
            raise FitlightError("the trees have not been trained")
        if not len(windows):
            return windows.new_zeros(0, 1)
        return torch.from_numpy(self.booster.predict(build_tree_features(windows), raw_score=True))[:, None].to(windows)

    def get_extra_state(self) -> Tensor:
        text = self.booster.model_to_string() if self.booster else ""
        return torch.from_numpy(np.frombuffer(text.encode(), np.uint8).copy())

    def set_extra_state(self, state: Tensor) -> None:
        self.booster = _import_lightgbm().Booster(model_str=state.numpy().tobytes().decode()) if len(state) else None


def build_tree_features(windows: Tensor) -> np.ndarray:
    """Return the flattened `windows`, then the last step's values minus each earlier step's, shaped [row, column]."""
    values = windows[..., : windows.shape[2] // 2]
    return torch.cat([windows.flatten(1), (values[:, -1:] - values[:, :-1]).flatten(1)], 1).cpu().numpy()


def _import_lightgbm() -> Any:
    try:
        import lightgbm
    except ImportError as error:
        raise FitlightError("the built-in trees require LightGBM: pip install lightgbm") from error
    return lightgbm
