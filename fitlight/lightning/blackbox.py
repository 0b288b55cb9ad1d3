"""The built-in black box: a GRU, an LSTM, a causal convolutional network or a Transformer, with the paper's head."""

from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from fitlight.attribution.wrappers.recurrent import Recurrent
from fitlight.core.errors import FitlightError
from fitlight.core.series import Series
from fitlight.core.statistics import compute_moments
from fitlight.data.module import SeriesDataModule, TrainingData
from fitlight.lightning.classifier import Classifier
from fitlight.lightning.optimizers import Optimizer, Schedule
from fitlight.lightning.trained import PositiveInt
from fitlight.nn.ragged import run_ragged_batch
from fitlight.nn.stateful_network import StatefulNetwork
from fitlight.nn.tcn import TCN
from fitlight.nn.transformer import HEAD_COUNT, CausalTransformer


class LabelRescaler(nn.Module):
    """A layer that converts standardized regression outputs to the label's units."""

    moments: Tensor
    """The labels' mean and standard deviation, shaped [2, output]."""

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([[0.0], [1.0]]).repeat(1, output_count))

    def forward(self, standardized: Tensor) -> Tensor:
        return self.moments[0] + self.moments[1] * standardized


class BlackBox(Classifier):
    """A network that predicts the label at every step, as in Tonekaboni et al., NeurIPS 2020, table 7.

    It outputs logits. For regression it outputs values in the label's units, and minimizes their squared error.

    Args:
        trained_on: The metadata of the training data. `for_data` and `load` supply it.
        cell: The layer type. The receptive field of a `tcn` is 2^layers steps.
        hidden_size: The width of each layer.
        layers: The number of stacked layers.
        dropout: The dropout rate in the head, and between recurrent layers.
        batch_norm: Whether the head starts with batch normalization.
        reads_mask: Whether the observation mask is appended to the input values, as 0 or 1.
        learning_rate: The peak learning rate.
        weight_decay: The optimizer's weight decay.
        optimizer: `adam`, `adamw` or `muon`.
        schedule: `plateau` lowers the learning rate when the validation loss stalls. `linear` decays it to 0 at the
            last epoch.

    Example:
        >>> import torch, fitlight
        >>> from fitlight.data import State
        >>> model = fitlight.BlackBox.for_data(State(n_series=20, n_steps=6), hidden_size=8)
        >>> x = torch.randn(5, 6, 3)  # [series, time, feature]
        >>> model(x, torch.ones_like(x, dtype=torch.bool)).shape
        torch.Size([5, 6, 1])
    """

    role = "blackbox"
    supports_regression = True

    def __init__(
        self,
        trained_on: TrainingData,
        cell: Literal["gru", "lstm", "tcn", "transformer"] = "gru",
        hidden_size: int = 150,
        layers: int = 1,
        dropout: float = 0.5,
        batch_norm: bool = True,
        reads_mask: bool = False,
        learning_rate: float = 0.001,
        weight_decay: float = 0.0,
        optimizer: Optimizer = "adam",
        schedule: Schedule = "plateau",
    ) -> None:
        super().__init__(trained_on, reads_mask)
        self.save_hyperparameters(ignore="trained_on", logger=False)
        self._check_hyperparameters(hidden_size=PositiveInt, layers=PositiveInt, optimizer=Optimizer, schedule=Schedule)
        if cell == "tcn" and layers > 12:
            raise FitlightError(f"layers must be at most 12 for a tcn, whose receptive field is 2^layers, got {layers}")
        if cell == "transformer" and hidden_size % HEAD_COUNT:
            raise FitlightError(f"hidden_size must be a multiple of {HEAD_COUNT} for a transformer, got {hidden_size}")
        self.body: nn.RNNBase | TCN | CausalTransformer
        if cell in ("tcn", "transformer"):
            self.body = (TCN if cell == "tcn" else CausalTransformer)(self.input_size, hidden_size, layers)
        else:
            rnn_class = nn.GRU if cell == "gru" else nn.LSTM
            self.body = rnn_class(
                self.input_size, hidden_size, layers, batch_first=True, dropout=dropout if layers > 1 else 0
            )
        self.head = nn.Sequential(
            nn.BatchNorm1d(hidden_size) if batch_norm else nn.Identity(),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden_size, len(self.schema.outputs)),
        )
        if self.is_regression:
            self.head.append(LabelRescaler(len(self.schema.outputs)))

    @classmethod
    def for_data(cls, data: SeriesDataModule, **arguments: Any) -> Self:
        """Create an untrained model for `data`. For regression, scale its outputs to the training labels."""
        model = super().for_data(data, **arguments)
        if model.is_regression:
            assert data.cohort.labels is not None
            labels = data.cohort.labels[data.cohort.get_step_mask(data.get_rows("train"))]
            model.head[-1].moments = torch.tensor([compute_moments(column) for column in labels.T]).T
        return model

    def get_explainer_arguments(self) -> dict[str, Any]:
        if not self.is_regression:
            return super().get_explainer_arguments()
        variance = self.validation.get("rmse", 0) ** 2 or 1.0
        return {"model": self, "task": "regression", "output": "values", "variance": variance}

    def _compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if not self.is_regression:
            return super()._compute_loss(outputs, labels)
        errors = ((outputs - labels.nan_to_num()) / self.head[-1].get_buffer("moments")[1])[~labels.isnan()]
        return errors.square().sum() / max(len(errors), 1)

    def summary(self) -> str:
        if "rmse" not in self.validation:
            return super().summary()
        label_std = self.head[-1].get_buffer("moments")[1].square().mean().sqrt()
        return f"validation RMSE {self.validation['rmse']:.3g} (the label's standard deviation is {label_std:.3g})"

    def get_explainable_network(self) -> tuple[nn.Module, bool]:
        network = (
            Recurrent(self.body, self.head)
            if isinstance(self.body, nn.RNNBase)
            else StatefulNetwork(self.body, self.head)
        )
        return network, self.reads_mask

    def forward(self, x: Tensor, measured: Tensor) -> Tensor:
        """Return logits or regression values shaped [series, time, output], for `x` shaped [series, time, feature]."""
        states = self._compute_states(x, measured)
        return self.head(states.flatten(0, 1)).unflatten(0, states.shape[:2])

    def _compute_states(self, x: Tensor, measured: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the body's hidden states, shaped [series, time, hidden]."""
        inputs = self._build_inputs(x, measured)
        return (
            run_ragged_batch(self.body, inputs, lengths)
            if isinstance(self.body, nn.RNNBase)
            else self.body(inputs, lengths)
        )

    def compute_logits(self, batch: Series, step_mask: Tensor) -> Tensor:
        states = self._compute_states(batch.values, batch.measured, batch.lengths)[step_mask]
        # Batch normalization sees only the selected steps. It needs two rows, so a single row is duplicated.
        return self.head(states.repeat(2, 1))[:1] if len(states) == 1 else self.head(states)
