"""Blockwise access to the arrays of a result, in a file or in memory."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Schema
from fitlight.results.layout import STEP_AXES, SUMMARY_AXES, TEXT_ARRAYS
from fitlight.results.time_axis import TimeAxis

MAX_BLOCK_ELEMENTS = 1 << 21
"""The maximum number of elements of one array in a block, unless a single series has more."""
MAX_BLOCK_SERIES = 1000
"""The maximum number of series in a block. HDF5 allocates several kilobytes for each chunk of a read."""


class ResultData:
    """Named arrays with their attributes: the base of `Result`, `Explanation` and `Parts`.

    Args:
        arrays: HDF5 datasets, NumPy arrays, tensors or lists of strings. `data[name]` returns a NumPy array, or for a
            file a dataset, which is read when it is sliced.
        attrs: The attributes, as the scores file stores them.
    """

    name = "this result"
    source_files: Sequence[Path] = ()
    """The files that the result derives from. Files written from it get permissions as restrictive as theirs."""

    def __init__(self, arrays: Mapping[str, Any], attrs: Mapping[str, Any]) -> None:
        self.arrays = arrays
        self.attrs: dict[str, Any] = dict(attrs)
        self._array_names = set(arrays)
        self._loaded_arrays: dict[str, Any] = {}
        self._row_by_id: dict[str, int] = {}  # Filled on demand, as reading all ids of a large file is slow.

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded_arrays:  # An HDF5 dataset lookup is slower than reading one series.
            needs_default_ids = name == "series" and name not in self._array_names
            array: Any = list(map(str, range(len(self.arrays["length"])))) if needs_default_ids else self.arrays[name]
            if isinstance(array, list):
                array = np.array(array, object)
            self._loaded_arrays[name] = array.cpu().numpy() if hasattr(array, "cpu") else array
        return self._loaded_arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self._array_names or name == "series"

    def __len__(self) -> int:
        return len(self["series"])

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_dict(json.loads(self.attrs["schema"]))

    @property
    def method(self) -> str:
        return str(self.attrs["method"])

    @property
    def warnings(self) -> list[str]:
        """The reasons to distrust the scores, such as a poor generator or a model that performs at chance level."""
        return list(json.loads(self.attrs.get("warnings", "[]")))

    @property
    def signed(self) -> bool:
        """Whether the sign of a score is a direction, so that importance is its absolute value."""
        return bool(self.attrs.get("signed"))

    @property
    def output_scores_name(self) -> str | None:
        """The name of the array that has separate scores for each output, or None if there is none."""
        if "signed_scores" in self:
            return "signed_scores"
        return "output_scores" if "output_scores" in self and self.attrs.get("by_output", True) else None

    @property
    def has_directions(self) -> bool:
        """Whether signed scores exist for each output. With several outputs, they may be unsigned or absent."""
        return self.signed and (len(self.schema.outputs) == 1 or "signed_scores" in self)

    @property
    def causal(self) -> bool:
        """Whether a step's scores depend on no later step. If unrecorded, only a forecast's lag scores are causal."""
        return bool(self.attrs.get("causal", "lag_scores" not in self or "lasting" in self.attrs))

    @property
    def is_selection(self) -> bool:
        """Whether `select` has removed some times or features."""
        return bool(self.attrs.get("part"))

    @cached_property
    def ids(self) -> list[str]:
        """The ids of the series, as strings."""
        return list(self.read_array("series"))

    @property
    def subsets(self) -> list[str]:
        return list(self.read_array("subset")) if "subset" in self else []

    def read_array(self, name: str, index: Any = slice(None)) -> Any:
        """Return the array `name` at `index`, with text decoded to `str`."""
        array = self[name]
        return (array.asstr() if name in (*TEXT_ARRAYS, "subset") and hasattr(array, "asstr") else array)[index]

    def series(self, series_id: str | int) -> dict[str, np.ndarray]:
        """Return the arrays of one series by name, truncated to its length, and the `time` since its first step."""
        (row,) = self.find_rows([series_id])
        length = self["length"][row]
        arrays = {name: self[name][row, :length] for name in STEP_AXES if name in self}
        arrays |= {name: self[name][row] for name in SUMMARY_AXES if name in self}
        return arrays | {"time": np.arange(length) * self.schema.step}

    def get_time_axis(self, series_id: str | int) -> TimeAxis:
        """Return the mapping between the steps of one series and the data's original times."""
        (row,) = self.find_rows([series_id])
        return TimeAxis(self.schema, self.read_array("start_time", row) if "start_time" in self else None)

    def iterate_blocks(self, *names: str, rows: Sequence[int] | None = None) -> Iterator[list[np.ndarray]]:
        """Yield the arrays `names` in blocks of series, each truncated to its longest series.

        With `rows`, each block is one of those rows. Otherwise the blocks cover all series.
        """
        block_size = max(
            1, min(MAX_BLOCK_SERIES, MAX_BLOCK_ELEMENTS // max(math.prod(self[name].shape[1:]) for name in names))
        )
        for start in range(0, len(self), block_size) if rows is None else rows:
            block = slice(start, start + (block_size if rows is None else 1))
            step_count = self["length"][block].max()
            yield [
                self[name][block, :step_count] if name in STEP_AXES else self.read_array(name, block) for name in names
            ]

    def compute_max_over_time(self, name: str) -> np.ndarray:
        """Return the maximum over time of the array `name`, ignoring NaN, shaped [series, ...]."""
        return np.concatenate([np.fmax.reduce(block, 1) for (block,) in self.iterate_blocks(name)])

    def most_moved(self, count: int, output: int | None = None) -> list[str]:
        """Return the ids of the `count` series whose prediction has the widest range, in descending order of range.

        The range is that of the output with the index `output`, or by default the widest of any output.
        """
        outputs = slice(None) if output is None else [output]
        ranges = [
            (np.nanmax(block, 1) - np.nanmin(block, 1))[:, outputs].max(-1)
            for (block,) in self.iterate_blocks("prediction")
        ]
        rows = np.argsort(-np.concatenate(ranges), kind="stable")[:count].tolist()
        ids = [self.read_array("series", row) for row in rows]
        self._row_by_id.update(zip(ids, rows, strict=True))
        return ids

    def find_rows(self, series: Sequence[str | int]) -> list[int]:
        """Return the row index of each id in `series`. An unknown id raises `FitlightError`."""
        if not self._row_by_id.keys() >= set(map(str, series)):
            self._row_by_id.update((series_id, row) for row, series_id in enumerate(self.ids))
        if unknown_ids := [series_id for series_id in map(str, series) if series_id not in self._row_by_id]:
            split = self.attrs.get("split", "all")
            advice = f" It holds the {split} split only: explain again with {format_option('split', 'all')}."
            raise FitlightError(
                f"{self.name} has no series {unknown_ids[0]}; its first ids are {self.ids[:3]}."
                + ("" if split == "all" else advice)
            )
        return [self._row_by_id[str(series_id)] for series_id in series]
