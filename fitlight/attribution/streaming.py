"""Attribution of one new step, continuing from the state that the previous step left."""

from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass, Job, StreamingState
from fitlight.attribution.scoring import ScoringMethod
from fitlight.core.series import Series


class StepState(TypedDict):
    """The state of some series after their latest step. The keys are part of the monitor's file format."""

    elapsed: Tensor
    """[series]: the number of steps so far."""
    x: Tensor
    """[series, feature]: the dynamic inputs."""
    measured: Tensor
    """[series, feature]: their observation mask."""
    belief: Tensor
    """[series, term, parameter]: the predictive distribution."""
    summary: Tensor
    """[series, width]: the generator's hidden state before the step."""
    model: Any
    """The model's state: nested containers whose tensors have the series on their first axis."""
    peak_shift: Tensor
    """[series]: the largest `shift` so far."""


def score_step(
    method: ScoringMethod, job: Job, batch: Series, states: list[StepState]
) -> tuple[dict[str, Tensor], StepState]:
    """Score one step of each series. Call it inside `inference_context`.

    Args:
        method: A causal method with a generator.
        job: A job that `method` created with `live=True`.
        batch: The new step, shaped [series, 1, feature], on the model's device.
        states: The previous state of each series, or an empty list if all series start at this step.

    Returns:
        The result arrays by name, without a time axis, and the new state of all series.
    """
    streaming_state = None
    if states:
        last = map_tensors(lambda *tensors: torch.cat(tensors), *states) if len(states) > 1 else states[0]
        context = batch.values[:, 0, job.statistics.context].double()
        assert job.scheduler.forecaster
        hidden = job.scheduler.forecaster.advance(last["summary"], last["x"], last["measured"], context)
        streaming_state = StreamingState(
            last["elapsed"].cpu(), last["belief"], hidden, last["model"], last["peak_shift"]
        )
    forward = ForwardPass(job, batch, streaming_state)
    arrays = {name: array[:, 0] for name, array in method.compute_arrays(forward).items()}
    arrays["length"] = forward.elapsed_steps[:, 0] + 1
    return arrays, StepState(
        elapsed=arrays["length"],
        x=forward.x[:, 0].double(),
        measured=forward.measured[:, 0],
        belief=forward.distribution[:, 0],
        summary=forward.encode_history()[:, 0],
        model=forward.cached_pass.get_state(),
        peak_shift=forward.peak_shift[:, 0],
    )


def map_tensors(function: Callable[..., Tensor], *trees: Any) -> Any:
    """Apply `function` to the corresponding tensors of `trees`, which are nested containers of the same structure.

    The result has that structure. Its leaves that are not tensors come from the first tree.
    """
    first = trees[0]
    if isinstance(first, dict):
        return {key: map_tensors(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, list | tuple):
        children = (map_tensors(function, *subtrees) for subtrees in zip(*trees, strict=True))
        return getattr(first, "_make", type(first))(children)
    return function(*trees) if isinstance(first, Tensor) else first
