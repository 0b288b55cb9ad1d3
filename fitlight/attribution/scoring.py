"""The base of the methods that score each measurement."""

import logging
from collections.abc import Callable
from dataclasses import replace
from threading import Lock
from typing import ClassVar

import torch
from torch import Tensor

from fitlight.attribution.base import AttributionMethod
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.executors.base import Executor
from fitlight.attribution.inference.inference_context import inference_context, move_to_model_device
from fitlight.attribution.input_checks import mask_unobserved
from fitlight.core.series import Series

log = logging.getLogger("fitlight")
FEATURE_ARRAYS = {"scores", "direction", "output_scores", "signed_scores", "lag_scores", "smallest_set"}
"""The arrays of `ScoringMethod.score` whose third axis is the dynamic features."""
MIN_WARNING_SECONDS = 20


class ScoringMethod(AttributionMethod):
    """A method that scores each measurement. A subclass implements `score`."""

    causal: ClassVar[bool] = True
    """Whether the scores of a step depend on no later step."""
    by_output: ClassVar[bool] = True
    """Whether the method gives each label its own scores."""

    @property
    def signed(self) -> bool:
        """Whether the sign of a score is a direction, so that importance is its absolute value."""
        return False

    @property
    def named_subsets(self) -> dict[str, list[int]]:
        """The columns of each subset that gets a score of its own."""
        return {}

    def score(self, forward: ForwardPass) -> dict[str, Tensor]:
        """Return result arrays by name, over the dynamic features. `scores` has a last axis, of the outputs' terms."""
        raise NotImplementedError

    def compute_arrays(self, forward: ForwardPass) -> dict[str, Tensor]:
        """Return the arrays of `score` over all columns of x, with `prediction`, `shift` and `values`."""
        batch = forward.batch
        values = mask_unobserved(batch, self.statistics)
        shared_arrays = {"prediction": forward.prediction, "shift": forward.shift, "values": values}
        arrays = self.score(forward)
        if self.task == "multilabel" or (self.task == "regression" and arrays["scores"].shape[-1] > 1):
            arrays["output_scores"] = arrays["scores"]
        arrays["scores"] = arrays["scores"].sum(-1)
        for name in arrays.keys() & FEATURE_ARRAYS:
            all_columns = arrays[name].new_zeros(*batch.values.shape, *arrays[name].shape[3:])
            arrays[name] = all_columns.index_copy_(2, forward.cached_pass.columns, arrays[name])
        return arrays | shared_arrays

    @torch.inference_mode(False)
    def score_batch(
        self, batch: Series, every_class: bool = True, on_progress: Callable[[int], object] | None = None
    ) -> dict[str, Tensor]:
        """Return `compute_arrays` of a validated batch, on its device, with NaN past the end of each series.

        Args:
            batch: The series. They are scored in chunks that fit the memory budget.
            every_class: Whether a signed method explains every class, or only the predicted one.
            on_progress: Called with the number of series in each finished chunk.
        """
        device_batch = move_to_model_device(batch, self.model)
        executor = self.get_executor(device_batch)
        self.check_applicable()
        job = replace(self.create_job(executor, device_batch), every_class=every_class and self.signed)
        self._warn_of_duration(executor, device_batch)
        dtype = torch.promote_types(device_batch.values.dtype, torch.float32)
        arrays: dict[str, Tensor] = {}
        lock = Lock()

        def score_rows(rows: Tensor) -> None:
            forward = ForwardPass(job, device_batch.select_rows(rows))
            for name, chunk in self.compute_arrays(forward).items():
                with lock:
                    if name not in arrays:
                        shape = (*batch.values.shape[:2], *chunk.shape[2:])
                        arrays[name] = batch.values.new_full(shape, torch.nan, dtype=dtype)
                chunk = chunk.to(arrays[name], copy=True)
                chunk[~forward.batch.valid] = torch.nan
                arrays[name][rows, : chunk.shape[1]] = chunk
            if on_progress:
                on_progress(len(rows))

        with inference_context(self.model):
            job.scheduler.map_chunks(score_rows, device_batch.lengths, self.cost, self.parallel)
        return arrays

    def _warn_of_duration(self, executor: Executor, batch: Series) -> None:
        """Log the estimated duration, once, if rerunning whole prefixes makes `batch` slow."""
        if self.cache.has_warned_of_duration or not self.parallel:
            return
        evaluation_count = (
            int(batch.measured.sum()) * self.cost.draw_count * self.cost.lag_count * self.cost.permutation_count
        )
        with inference_context(self.model):
            seconds = executor.estimate_prefix_seconds(batch, evaluation_count)
        if seconds > MIN_WARNING_SECONDS:
            self.cache.has_warned_of_duration = True
            duration = f"{seconds / 60:.0f} minutes" if seconds > 100 else f"{seconds:.0f} s"
            log.warning(f"warning    These {len(batch.lengths):,} series will take roughly {duration}, in {self.path}.")
