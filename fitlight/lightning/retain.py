"""The LightningModule that trains RETAIN."""

import torch
from torch import Tensor, nn

from fitlight.core.series import Series
from fitlight.data.module import TrainingData
from fitlight.lightning.classifier import Classifier
from fitlight.lightning.trained import PositiveInt
from fitlight.nn.retain import RetainNetwork


class Retain(Classifier):
    """RETAIN (Choi et al., NeurIPS 2016): a classifier whose attention weights give its attributions.

    Prefixes share no computation. So training and validation use only a few prefixes of each series, and predicting
    at every step takes time quadratic in the series length.

    Args:
        trained_on: The metadata of the training data. `for_data` and `load` supply it.
        embedding_size: The width of a step's embedding.
        hidden_size: The width of each GRU.
        dropout: The dropout rate on the weighted sum.
        prefixes: The number of prefixes per series and epoch: random in training, and evenly spaced in validation.
        reads_mask: Whether the observation mask is appended to the input values, as 0 or 1.
        learning_rate: Adam's initial learning rate. It is lowered when the validation loss stalls.
        weight_decay: Adam's weight decay.

    Example:
        >>> import torch, fitlight
        >>> from fitlight.data import State
        >>> model = fitlight.Retain.for_data(State(n_series=20, n_steps=6))
        >>> model(torch.randn(5, 6, 3)).shape  # [series, t, input] to the last step's logits
        torch.Size([5, 1])
    """

    role = "retain"

    def __init__(
        self,
        trained_on: TrainingData,
        embedding_size: int = 32,
        hidden_size: int = 16,
        dropout: float = 0.1,
        prefixes: int = 4,
        reads_mask: bool = False,
        learning_rate: float = 0.01,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(trained_on, reads_mask)
        self.save_hyperparameters(ignore="trained_on", logger=False)
        self._check_hyperparameters(embedding_size=PositiveInt, hidden_size=PositiveInt, prefixes=PositiveInt)
        self.network = RetainNetwork(self.input_size, len(self.schema.outputs), embedding_size, hidden_size, dropout)

    def get_explainable_network(self) -> tuple[nn.Module, bool]:
        return self.network, self.reads_mask

    def forward(self, prefix: Tensor) -> Tensor:
        return self.network(prefix)

    def _select_loss_steps(self, labelled: Tensor) -> Tensor:
        """Select one step from each of `prefixes` equal strata of each series' `labelled` steps."""
        prefix_count = self.hparams["prefixes"]
        offsets = torch.rand(len(labelled), prefix_count) if self.training else torch.ones(1)
        quantiles = (torch.arange(prefix_count) + offsets).to(labelled.device) / prefix_count
        cumulative_counts = labelled.cumsum(1)
        step_indices = torch.searchsorted(cumulative_counts, (quantiles * cumulative_counts[:, -1:]).ceil().long())
        return torch.zeros_like(labelled).scatter_(1, step_indices, True) & labelled

    def compute_logits(self, batch: Series, step_mask: Tensor) -> Tensor:
        inputs = self._build_inputs(batch.values, batch.measured)
        series_indices, last_steps = step_mask.nonzero().T
        if not len(last_steps):
            return self(inputs[:1, :1])[:0]
        lags = torch.arange(int(last_steps.max()) + 1, device=last_steps.device)
        reversed_steps = (last_steps[:, None] - lags).clamp(min=0)
        return self.network.compute_logits(inputs[series_indices[:, None], reversed_steps], last_steps + 1)
