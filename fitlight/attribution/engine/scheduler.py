"""The division of work: series into chunks, table entries into tiles, and rows into model calls.

All memory estimates are here. Executors and methods only declare a `ModelSize`, a `MethodCost` or an `EntryCost`.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fitlight.attribution.engine.indices import Indices, compute_row_keys
from fitlight.attribution.engine.threads import get_concurrent_thread_count, get_max_workers, map_in_threads
from fitlight.nn.forecasters import Forecaster

DEFAULT_MEMORY_MB = 512
MAX_CPU_TILE_BYTES = 40 << 20
"""The limit of a tile's working set on a CPU. Larger tiles only add page faults."""
MAX_CPU_CELL_BYTES = 4 << 20
"""The limit of a recurrent cell's working set on a CPU, so that it stays in the cache."""
MIN_CHUNK_STEPS = 2000
"""The total number of steps below which a chunk of series costs more in overhead than in padding."""
MIN_INTERVAL_GROUP_STEPS = 1000
"""The same threshold for a group of intervals, each of which is run several times."""
MIN_RECURRENT_ROWS = 256
"""The number of rows per call below which overhead dominates a recurrent run over many steps."""
MIN_COMPILED_UNIT_EVALUATIONS = 50_000_000
"""The number of hidden-unit evaluations that take eager torch nearly as long as loading the compiled loops."""


class ModelSize(NamedTuple):
    """A model's size for one step of one series, in tensor elements."""

    activation_elements: int
    """The elements that are held during an evaluation."""
    cached_elements: int = 0
    """The elements that a cached pass stores."""
    window: int = 1
    """The maximum number of steps that one evaluation reads."""
    hidden_units: int = 0
    """The width of a recurrent model, or 0. Only recurrent models batch different steps, and run in several threads."""
    nested_hidden_units: int = 0
    """The width of the recurrent layers inside another model."""
    attention_cache_elements: int = 0
    """The elements that attention reads from each earlier step."""
    pairwise_elements: int = 0
    """The elements that unfused attention holds for each earlier step."""

    @property
    def attention_score_elements(self) -> int:
        """The elements that a replay holds for each pair of steps. Fused attention counts as 3 matrices of 4 heads."""
        return self.pairwise_elements or (12 if self.attention_cache_elements else 0)


class MethodCost(NamedTuple):
    """The work that a method requests for each measurement."""

    draw_count: int = 1
    lag_count: int = 1
    permutation_count: int = 1
    subset_count: int = 0
    backpropagates: bool = False
    """Whether the method backpropagates through whole series."""


class EntryCost(NamedTuple):
    """The work that one entry of a table needs."""

    draw_count: int = 1
    lag_count: int = 1
    subset_size: int = 0
    """The number of features on which the draws are conditioned, or 0 if they are not conditional."""
    rollout_count: int = 0
    """The generator rollouts of this entry alone."""
    shared_rollout_count: int = 0
    """The generator rollouts that the entries of one step share."""


@dataclass(frozen=True)
class Scheduler:
    """The policy that keeps the work on one device within `memory_mb`, and distributes it over threads."""

    device: torch.device
    dtype: torch.dtype
    feature_count: int
    model_size: ModelSize
    forecaster: Forecaster | None = None
    memory_mb: float | None = None

    @cached_property
    def float32_forecaster(self) -> Forecaster:
        """A copy of `forecaster` in single precision."""
        assert self.forecaster is not None
        return copy.deepcopy(self.forecaster).float()

    @property
    def worker_count(self) -> int:
        return get_max_workers() if self.model_size.hidden_units and self.device.type == "cpu" else 1

    def _get_budget_bytes(self) -> int:
        """Return this thread's budget for each of three uses: cached passes, draws and model evaluations."""
        if self.memory_mb is None and self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory // 12
        return max(1, int((self.memory_mb or DEFAULT_MEMORY_MB) * 2**20 / (3 * get_concurrent_thread_count())))

    def _get_worker_bytes(self, part_count: int, max_cpu_bytes: int) -> int:
        """Return one worker's share of one of `part_count` equal parts of the budget."""
        worker_bytes = max(1, self._get_budget_bytes() // (part_count * self.worker_count))
        return min(worker_bytes, max_cpu_bytes) if self.device.type == "cpu" else worker_bytes

    def is_worth_compiling(self, measurement_count: int, cost: MethodCost) -> bool:
        """Return whether the job is large enough to amortise loading the compiled loops."""
        # Fewer than 10 draws count as 10: the pass over the series then dominates the cost, and it is compiled too.
        draw_count = max(cost.draw_count, 10) if self.forecaster else cost.draw_count
        units = self.model_size.hidden_units + self.model_size.nested_hidden_units
        return (
            measurement_count * draw_count * cost.lag_count * cost.permutation_count * units
            >= MIN_COMPILED_UNIT_EVALUATIONS
        )

    def split_series(self, lengths: Tensor, cost: MethodCost, worker_count: int = 1) -> list[Tensor]:
        """Return the row indices of each chunk of a batch, such that its passes and tables fit the budget.

        The series of a chunk have similar lengths, to limit padding. Every worker gets the same number of chunks.
        """
        table_elements = 12 * (self.feature_count + cost.subset_count) * (1 + cost.lag_count * cost.permutation_count)
        generator_elements = 6 * self.forecaster.hidden_size if self.forecaster else 0
        step_bytes = (
            torch.float64.itemsize * (table_elements + generator_elements)
            + self.dtype.itemsize * self.model_size.cached_elements
        ) * (1 + cost.backpropagates)
        chunks: list[Tensor] = []
        lengths, rows = lengths.cpu().sort(descending=True, stable=True)
        while len(rows):
            max_length = int(lengths[0])
            bucket_size = min(len(rows), max(int((2 * lengths > max_length).sum()), MIN_CHUNK_STEPS // max_length))
            series_bytes = max_length * (
                step_bytes + self.dtype.itemsize * self.model_size.pairwise_elements * max_length
            )
            rounds = -(-bucket_size * series_bytes // self._get_budget_bytes())
            chunk_count = rounds * (worker_count if rounds > 1 or bucket_size * max_length >= MIN_CHUNK_STEPS else 1)
            chunks += rows[:bucket_size].tensor_split(min(chunk_count, bucket_size))
            lengths = lengths[bucket_size:]
            rows = rows[bucket_size:]
        return chunks

    def map_chunks(self, function: Callable[[Tensor], None], lengths: Tensor, cost: MethodCost, parallel: bool) -> None:
        """Call `function` on the row indices of each chunk.

        If one chunk would leave the other workers idle, the chunks run in sequence, and the workers share their tiles.
        """
        worker_count = self.worker_count if parallel else 1
        chunks = self.split_series(lengths, cost, worker_count)
        step_counts = [int(lengths[rows].sum()) for rows in chunks]
        map_in_threads(
            function, chunks, worker_count if max(step_counts) * worker_count <= 1.2 * sum(step_counts) else 1
        )

    def map_tiles(
        self, function: Callable[[Indices], Tensor], entries: Indices, cost: EntryCost, output_count: int
    ) -> Tensor:
        """Apply `function` to tiles of `entries` that fit the budget, and return the results, shaped [entry, ...]."""
        entry_elements = cost.draw_count * cost.lag_count * (3 * self.feature_count + 4 * output_count)
        step_elements = 0
        if self.forecaster:
            components = self.forecaster.components
            rollout_elements = 3 * components * (3 + self.forecaster.rank) * self.feature_count + 1024
            entry_elements += cost.rollout_count * rollout_elements
            step_elements += cost.shared_rollout_count * rollout_elements
            if size := cost.subset_size:
                entry_elements += size * (
                    components * (self.feature_count + 4 * size) + cost.draw_count * (size + 2 * components)
                )
                step_elements += components * self.feature_count * (2 * cost.draw_count + self.feature_count + 48)
        keys = compute_row_keys(entries.series, entries.steps)
        total_elements = (entry_elements + step_elements * (keys.diff(prepend=keys[:1]) != 0)).cumsum(0)
        tile_index = torch.float64.itemsize * total_elements // self._get_worker_bytes(1, MAX_CPU_TILE_BYTES)
        sizes = tile_index.unique_consecutive(return_counts=True)[1].tolist()
        tiles = zip(entries.series.split(sizes), entries.steps.split(sizes), entries.items.split(sizes), strict=True)
        return torch.cat(
            map_in_threads(function, [Indices(*tile, entries.device) for tile in tiles], self.worker_count)
        )

    def split_rows(self, model_size: ModelSize, steps: Tensor, lag_count: int, copy_count: int) -> Iterator[slice]:
        """Yield the slice of rows for each model call.

        Args:
            model_size: The size of the model.
            steps: Each row's first step, sorted. Only a recurrent model gets different steps in one call.
            lag_count: The number of steps for which each row runs.
            copy_count: The number of copies of each row in the call.
        """
        unique_steps, counts = (steps * (not model_size.hidden_units)).unique_consecutive(return_counts=True)
        for step, count, end in zip(unique_steps.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True):
            row_elements = lag_count * min(step + lag_count, model_size.window) * model_size.activation_elements
            row_elements += lag_count * (step + lag_count) * model_size.attention_score_elements
            if model_size.hidden_units:
                capacity = max(MIN_RECURRENT_ROWS, self.get_max_cell_rows(row_elements))
            elif (
                model_size.attention_cache_elements
            ):  # The copies of a series share its history, which adds little to the working set.
                capacity = min(
                    self._get_worker_bytes(1, MAX_CPU_TILE_BYTES // 2) // (row_elements * self.dtype.itemsize),
                    self._get_budget_bytes()
                    // ((step + 1) * model_size.attention_cache_elements // 2 * self.dtype.itemsize),
                )
            else:
                capacity = self._get_budget_bytes() // (row_elements * self.dtype.itemsize)
            max_rows = max(1, capacity // copy_count)
            yield from (slice(start, min(start + max_rows, end)) for start in range(end - count, end, max_rows))

    def split_steps(self, series_count: int, step_count: int) -> list[range]:
        """Return the ranges of steps whose windows or prefixes fit the budget when differentiated together."""
        step_elements = 2 * series_count * min(step_count, self.model_size.window) * self.model_size.activation_elements
        max_steps = max(1, self._get_budget_bytes() // (step_elements * self.dtype.itemsize))
        return [range(start, start + max_steps) for start in range(0, step_count, max_steps)]

    def split_intervals(self, spans: Tensor, column_count: int, output_count: int) -> list[Tensor]:
        """Return the indices of each group of intervals, given their lengths in `spans`.

        A group's intervals have similar lengths, and their inputs, gradients and attributions fit the budget.
        """
        step_bytes = torch.float64.itemsize * column_count * (16 + 4 * output_count)
        groups: list[Tensor] = []
        rows = spans.argsort(descending=True, stable=True)
        while len(rows):
            max_span = int(spans[rows[0]])
            bucket_size = max(int((3 * spans[rows] > 2 * max_span).sum()), MIN_INTERVAL_GROUP_STEPS // max_span)
            groups.append(rows[: max(1, min(bucket_size, self._get_budget_bytes() // (max_span * step_bytes)))])
            rows = rows[len(groups[-1]) :]
        return groups

    def get_max_interval_rows(self, span: int, length: int, column_count: int, needs_gradients: bool) -> int:
        """Return the maximum rows per model call, if each row changes the last `span` of its `length` steps."""
        step_count = max(span, min(length, self.model_size.window))
        row_elements = step_count * (
            self.model_size.activation_elements * (4 if needs_gradients else 1) + 4 * column_count
        )
        row_elements += self.model_size.cached_elements + length * (
            span * self.model_size.attention_score_elements + self.model_size.attention_cache_elements
        )
        return max(1, self._get_worker_bytes(1, self._get_budget_bytes()) // (row_elements * self.dtype.itemsize))

    def get_max_cell_rows(self, row_elements: int) -> int:
        """Return the maximum rows per call of a recurrent cell, if each row holds `row_elements` elements."""
        return max(1, self._get_worker_bytes(4, MAX_CPU_CELL_BYTES) // (row_elements * self.dtype.itemsize))
