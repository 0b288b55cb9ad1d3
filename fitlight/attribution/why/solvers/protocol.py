"""What a solver is given, and what it returns."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, Self

from torch import Tensor

from fitlight.attribution.why.intervals import Intervals


@dataclass(frozen=True)
class SolverContext:
    """What is known of the model when a solver is selected."""

    model: object
    """The model itself, for a solver that reads its structure."""
    is_differentiable: Tensor
    """[column], boolean: whether the model has a gradient for the column, and accepts interpolated values of it."""
    players: Tensor
    """[column]: columns with the same number change together."""
    tolerance: float
    """The setting of `Why`."""


class PermutationSampling(NamedTuple):
    """How many permutations of the players are sampled, and their seed. An exact solver ignores both."""

    permutations: int
    seed: int


class AttributionSolver(Protocol):
    """Divides the change of a prediction between two inputs among the entries in which they differ."""

    name: ClassVar[str]
    """Its value of the `solver` setting."""

    @classmethod
    def from_context(cls, context: SolverContext) -> Self | None:
        """Return a solver for the model of `context`, or None if this kind does not apply to it."""

    def attribute_change(
        self,
        intervals: Intervals,
        baseline: Tensor,
        observed: Tensor,
        source_lags: Tensor | None,
        sampling: PermutationSampling,
    ) -> Tensor:
        """Return attributions shaped [interval, lag, column, target], which sum to the change of each prediction.

        Args:
            intervals: The intervals, whose predictions at their ends are explained.
            baseline: [interval, lag, column]: the inputs before the change.
            observed: The inputs after the change.
            source_lags: Shaped like the inputs: the lag of the measurement that each input is a copy of. With None,
                only the sum of a column's attributions over the lags is needed.
            sampling: The permutations to sample.
        """
