"""A barrier and broadcast across ranks that tolerates arbitrarily slow ranks."""

import weakref
from datetime import timedelta
from typing import Any, cast

import pytorch_lightning as pl
import torch.distributed as distributed

from fitlight.core.errors import FitlightError

BARRIER_TIMEOUT = timedelta(days=30)
RANK_FAILURE_MESSAGE = "another process of this run failed: see its error message"
_group_reference: "weakref.ref[distributed.ProcessGroup] | None" = None


def synchronize_ranks(trainer: pl.Trainer, value: Any = None) -> Any:
    """Block until all ranks have called this function, and return the `value` of rank 0.

    It uses Gloo. NCCL would time out on a slow rank after 30 minutes, and take as long to detect a dead one.
    """
    if trainer.world_size == 1 or not distributed.is_initialized():
        return value
    values = [value]
    try:
        group = _get_barrier_group()
    except RuntimeError as error:
        raise FitlightError(
            "the processes could not connect over Gloo. Unless another one reports an error, set GLOO_SOCKET_IFNAME "
            f"to a network interface that all nodes share. {_describe_gloo_error(error)}"
        ) from error
    try:
        distributed.barrier(group)
        distributed.broadcast_object_list(values, 0, group)
    except RuntimeError as error:
        raise FitlightError(f"{RANK_FAILURE_MESSAGE}. {_describe_gloo_error(error)}") from error
    return values[0]


def _describe_gloo_error(error: RuntimeError) -> str:
    """Return a sentence that quotes `error` on one line."""
    return f"Gloo reported: {' '.join(str(error).split())}"


def _get_barrier_group() -> "distributed.ProcessGroup":
    """Return the Gloo process group with `BARRIER_TIMEOUT`, creating it on first use.

    Only a weak reference is cached, because a group that outlives the default group can abort the process at exit.
    """
    global _group_reference
    if (group := _group_reference() if _group_reference else None) is None:
        group = cast(distributed.ProcessGroup, distributed.new_group(backend="gloo", timeout=BARRIER_TIMEOUT))
        _group_reference = weakref.ref(group)
    return group
