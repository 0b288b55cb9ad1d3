"""The base class of all executors."""

from typing import Any, Literal

import torch
from torch import Tensor

from fitlight.attribution.backends.eager.backend import EAGER
from fitlight.attribution.backends.protocol import Backend
from fitlight.attribution.engine.forward_pass import PassFactory
from fitlight.attribution.engine.scheduler import ModelSize, Scheduler
from fitlight.attribution.inference.model_checks import check_returns_logits
from fitlight.core.series import Series, append_mask

ReadsMask = bool | Literal["argument"]
MAX_PROBE_SERIES = 3
MAX_PROBE_STEPS = 200
SHORT_PROBE_STEPS = 8
"""The length of the probe in checks that take many calls."""


class Executor:
    """A validated model, with the strategy that evaluates its counterfactuals. Use it inside `inference_context`.

    Args:
        model: The user's model.
        batch: A batch on the model's device. Its longest series become `probe`, the input of `inspect_model`.
        reads_mask: Whether the model reads the observation mask: after the values if true, or as its second
            `"argument"`.
        by_prefix: Whether a non-causal model is explained by its last output on each prefix.
    """

    size: ModelSize
    path: str
    """A description of how the model is run, and why."""

    def __init__(self, model: Any, batch: Series, reads_mask: ReadsMask = False, by_prefix: bool = False) -> None:
        self.model = model
        self.reads_mask = reads_mask
        self.by_prefix = by_prefix
        lengths, rows = batch.lengths.topk(min(MAX_PROBE_SERIES, len(batch.lengths)))
        probe = self.build_inputs(Series(batch.values[rows], batch.measured[rows], lengths))
        probe = probe[:, : min(int(lengths[0]), MAX_PROBE_STEPS)]
        # Testing that series are independent takes two of them, so a single series is paired with its time reversal.
        self.probe = probe if len(probe) > 1 else torch.cat([probe, probe.flip(1)])
        self.is_conclusive = probe.shape[1] > 2 and not self.probe[0].equal(self.probe[1])
        """Whether the probe can reveal every fault. If not, the model is validated again on the next batch."""
        self.inspect_model(batch)

    def inspect_model(self, batch: Series) -> None:
        """Run the model on `self.probe`, set `self.size`, and raise `FitlightError` if its scores would be wrong."""

    def build_inputs(self, batch: Series) -> Tensor:
        """Return the [series, time, column] model inputs: the values, and then the mask if the model reads it."""
        return append_mask(batch.values, batch.measured) if self.reads_mask else batch.values

    def create_pass_factory(self, columns: Tensor, scheduler: Scheduler, backend: Backend, live: bool) -> PassFactory:
        """Return a function that creates the cached pass of a batch, with the model's current weights.

        Args:
            columns: The indices of the dynamic columns, on the model's device.
            scheduler: Divides the work into model calls.
            backend: Runs the model's recurrent layers, if it has any.
            live: Whether each pass must provide a state from which a later pass can continue.
        """
        raise NotImplementedError

    def check_returns_logits(self) -> None:
        """Raise `FitlightError` if the model returns probabilities."""
        step_count = self.probe.shape[1]
        starts = torch.linspace(0, step_count - 1, SHORT_PROBE_STEPS).long()[:, None]
        x = self.probe[:, (starts + torch.arange(min(step_count, SHORT_PROBE_STEPS))) % step_count].flatten(0, 1)
        values, measured = x.chunk(2, -1) if self.reads_mask else (x, torch.ones_like(x))
        lengths = torch.full([len(x)], x.shape[1], device=x.device)
        check_returns_logits(lambda factor: self.compute_last_outputs(Series(factor * values, measured > 0, lengths)))

    def select_prefix_lengths(self) -> list[int]:
        """Return the shortest and longest prefix lengths of the probe, for comparisons that take a call for each."""
        step_count = self.probe.shape[1]
        return [
            length for length in range(1, step_count + 1) if length <= SHORT_PROBE_STEPS or length >= step_count - 1
        ]

    def compute_last_outputs(self, batch: Series) -> Tensor:
        """Return the model's outputs at the last step of `batch`, shaped [series, output]."""
        return self.compute_outputs(batch)[:, -1]

    def estimate_prefix_seconds(self, batch: Series, evaluation_count: int) -> float:
        """Estimate the duration of `evaluation_count` counterfactuals. Return 0 unless they rerun whole prefixes."""
        return 0.0

    def compute_outputs(self, batch: Series) -> Tensor:
        """Return the model's outputs for the observed `batch`, shaped [series, time, output]."""
        x = batch.values
        create_pass = self.create_pass_factory(
            batch.lengths[:0], Scheduler(x.device, x.dtype, x.shape[2], self.size), EAGER, live=False
        )
        return create_pass(batch, None).outputs
