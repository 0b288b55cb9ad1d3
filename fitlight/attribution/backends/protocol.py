"""What a backend provides: recurrent layers, and samples from a generator's conditional distributions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fitlight.attribution.backends.heads import Head
from fitlight.attribution.draws import Draws
from fitlight.nn.gaussians import Gaussians


class LayerTrace(NamedTuple):
    """The states and pre-activations of one recurrent layer at every step."""

    outputs: Tensor
    """[time, series, output]: the outputs of the head, or of the layer if it has no head."""
    hidden: Tensor
    cell: Tensor
    """Both [time + 1, series, width]: the state before each step, and after the last."""
    preactivations: Tensor
    """[time, series, part, width]. The width may be padded."""


class RecurrentLayer(Protocol):
    """One layer of a recurrent network, whose counterfactuals share the recorded pre-activations of their step."""

    activations: int
    """The number of elements that `step_counterfactuals` holds for each row."""

    def unroll_steps(self, inputs: Tensor, h: Tensor, c: Tensor, keep: bool = True) -> LayerTrace:
        """Run [time, series, column] `inputs` from the state (`h`, `c`). Pre-activations are valid only with `keep`."""

    def step_counterfactuals(self, inputs: Tensor, preactivations: Tensor, steps: Tensor, series: Tensor) -> Tensor:
        """Return the [draw, entry, output] outputs for [draw, entry, dynamic column] `inputs` at each entry's step."""


@dataclass(frozen=True)
class Conditions:
    """For each entry, the features S on whose observed values its samples are conditioned."""

    row: Tensor
    """[entry]: the entry's row of the Gaussians and of x."""
    members: Tensor
    """[entry, size]: the features in S, padded to one size."""
    is_member: Tensor
    """[entry, size]: false for padding and for features that were not measured."""
    mask: Tensor
    """[entry, feature]: the same subsets as booleans."""


@dataclass(frozen=True)
class SamplingRequest:
    """The conditional distributions to sample from. A row is one step of one series, and its entries share it."""

    gaussians: Gaussians
    conditions: Conditions
    x: Tensor
    """[row, feature]: the observed values."""
    perturbable: Tensor
    """[row, feature], boolean: the values that a sample may change."""
    elapsed: Tensor
    """[row], on the CPU: the steps since the start of the series, which select the noise."""
    dtype: torch.dtype
    """The minimum precision of eager samples."""
    is_point: bool
    """Whether the generator predicts one value, not a distribution."""

    @cached_property
    def is_fixed(self) -> Tensor:
        """[entry, 1, feature], boolean: the values that stay as observed."""
        return (self.conditions.mask | ~self.perturbable.index_select(0, self.conditions.row))[:, None]


FactoredStep = Callable[[RecurrentLayer, slice, Tensor, Tensor, Tensor], Tensor]
"""`RecurrentLayer.step_counterfactuals` for a slice of the entries: (layer, entries, preactivations, steps, series)."""


class Samples(NamedTuple):
    """The samples of a `SamplingRequest`."""

    count: int  # type: ignore[assignment]
    """The number of draws for each entry."""
    weights: Tensor | None
    """[entry, draw], or None if the weights are equal."""
    materialize: Callable[[], Tensor]
    """Returns the values, shaped [entry, draw, feature]."""
    step_factored: FactoredStep | None = None
    """Steps a layer of the same backend without materializing the values. It is None unless that is faster."""


class Backend(Protocol):
    """An implementation of the inner loops of attribution. All backends give the same results, up to rounding."""

    rollout_dtype: torch.dtype
    """The precision of generator rollouts that cross no threshold."""
    unrolls_faster_than_torch: bool
    """Whether `RecurrentLayer.unroll_steps` beats torch's fused network when no gradient is needed."""

    def for_network(self, rnn: nn.RNNBase) -> "Backend":
        """Return this backend if it supports `rnn`, and otherwise one that does."""

    def create_layer(self, rnn: nn.RNNBase, index: int, dynamic: Tensor | None, head: Head | None) -> RecurrentLayer:
        """Return layer `index` of `rnn`, followed by any `head`. Only its `dynamic` input columns vary; None is all."""

    def draw_samples(self, request: SamplingRequest, draws: Draws) -> Samples:
        """Return `draws.count` samples for each entry of `request`."""
