"""RETAIN (Choi et al., NeurIPS 2016): an attention network whose logits decompose into input contributions."""

import torch
from torch import Tensor, nn

from fitlight.nn.ragged import run_ragged_batch


class RetainNetwork(nn.Module):
    """Two GRUs over a prefix in reverse order: `when` gives the step attention α, and `what` the embedding attention β.

    The logits are `W Σ_t α_t β_t ⊙ E x_t + b`.
    """

    def __init__(
        self, input_size: int, output_size: int, embedding_size: int, hidden_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(input_size, embedding_size, bias=False)
        self.when = nn.GRU(embedding_size, hidden_size, batch_first=True)
        self.what = nn.GRU(embedding_size, hidden_size, batch_first=True)
        self.alpha = nn.Linear(hidden_size, 1)
        self.beta = nn.Linear(hidden_size, embedding_size)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(embedding_size, output_size)

    def forward(self, prefix: Tensor) -> Tensor:
        """Return the last step's logits for a [series, time, input] `prefix`, shaped [series, output]."""
        return self.compute_logits(prefix.flip(1))

    def compute_logits(self, reversed_prefix: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the logits for prefixes that are ordered from newest to oldest step, shaped [series, output]."""
        embedded = self.embed(reversed_prefix)
        return self.output(self.dropout((self._compute_attention(embedded, lengths) * embedded).sum(1)))

    def compute_contributions(self, prefix: Tensor) -> Tensor:
        """Return the contribution of each last-step input to that step's logits, shaped [series, input, output]."""
        attention = self._compute_attention(self.embed(prefix.flip(1)), None)[:, 0]
        return torch.einsum("se,ei,oe,si->sio", attention, self.embed.weight, self.output.weight, prefix[:, -1])

    def _compute_attention(self, embedded: Tensor, lengths: Tensor | None) -> Tensor:
        """Return the product α β, shaped like `embedded`. Steps past `lengths` get zero attention."""
        alpha = self.alpha(run_ragged_batch(self.when, embedded, lengths))
        if lengths is not None:
            alpha = alpha.where((torch.arange(alpha.shape[1]).to(lengths) < lengths[:, None])[..., None], -torch.inf)
        return alpha.softmax(1) * self.beta(run_ragged_batch(self.what, embedded, lengths)).tanh()
