"""One variable's readings within one partition: their cleaning, encoding and aggregation."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from fitlight.core.errors import FitlightError, format_option

CensoringRule = Literal["error", "limit", "half", "missing"]
BOOLEAN_STRINGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


@dataclass
class Readings:
    """Arrays shaped [reading], sorted by series and time. A reading is either a number or a string."""

    name: str
    series: np.ndarray
    rows: np.ndarray
    """Series and row indices are relative to the partition."""
    numbers: np.ndarray
    codes: np.ndarray
    """Indices into `strings`, or -1 for a number."""
    strings: list[str]

    def select_where(self, mask: np.ndarray) -> Self:
        return self if mask.all() else self.select_indices(np.flatnonzero(mask))

    def select_indices(self, indices: np.ndarray) -> Self:
        return replace(
            self,
            series=self.series[indices],
            rows=self.rows[indices],
            numbers=self.numbers[indices],
            codes=self.codes[indices],
        )

    def get_used_strings(self) -> dict[int, str]:
        """Return the strings that occur, by ascending code."""
        return {code: self.strings[code] for code in np.unique(self.codes[self.codes >= 0]).tolist()}

    def drop_missing(self, missing_codes: Sequence[float | str]) -> Self:
        """Return the readings that match none of the missing-value codes."""
        if not missing_codes:
            return self
        texts = {str(code).strip().casefold() for code in missing_codes}
        numbers = [float(text) for text in texts if re.fullmatch(r"[+-]?\d+\.?\d*(e[+-]?\d+)?", text)]
        codes = [code for code, string in self.get_used_strings().items() if string.casefold() in texts]
        return self.select_where(~np.isin(self.numbers, numbers) & ~np.isin(self.codes, codes))

    def drop_out_of_range(self, low: float | None, high: float | None) -> Self:
        """Return the readings in [`low`, `high`]. A bound of None is infinite."""
        return self.select_where(
            (self.numbers >= (-np.inf if low is None else low)) & (self.numbers <= (np.inf if high is None else high))
        )

    def count_values(self, max_numbers: int) -> Counter[str]:
        """Return the frequency of each string, and of the `max_numbers` smallest distinct numbers as text."""
        codes, string_counts = np.unique(self.codes[self.codes >= 0], return_counts=True)
        numbers, number_counts = np.unique(self.numbers[self.codes < 0], return_counts=True)
        counts = Counter({self.strings[code]: int(count) for code, count in zip(codes, string_counts, strict=True)})
        counts.update(
            {f"{number:.12g}": int(count) for number, count in zip(numbers[:max_numbers], number_counts, strict=False)}
        )
        return counts

    def convert_to_numbers(self, parse_number: Callable[[str], float], censored: CensoringRule) -> Self:
        """Return the readings with every string converted to a number or dropped. Raise for an invalid one."""
        number_by_code = {
            code: self._convert_string(string, parse_number, censored)
            for code, string in self.get_used_strings().items()
        }
        if (np.abs(self.numbers) > np.finfo(np.float32).max).any():
            raise self._create_not_a_number_error(f"{np.nanmax(np.abs(self.numbers)):g}")
        if not number_by_code:
            return self
        numbers = self.numbers.copy()
        is_string = self.codes >= 0
        indices = np.searchsorted(list(number_by_code), self.codes[is_string])
        numbers[is_string] = np.array(list(number_by_code.values()))[indices]
        return replace(self, numbers=numbers, codes=np.full(len(numbers), -1)).select_where(~np.isnan(numbers))

    def _convert_string(self, string: str, parse_number: Callable[[str], float], censored: CensoringRule) -> float:
        """Return the number for a censored value such as <0.01 or for a boolean, or NaN to drop the reading."""
        inequality = re.fullmatch(r"([<>≤≥])=?(.+)", string)
        if inequality and not np.isnan(limit := parse_number(inequality[2])):
            if censored == "error":
                raise FitlightError(
                    f"column {self.name!r} contains {string!r}: "
                    f"set {format_option('censored')} to limit, half or missing"
                )
            return {"limit": limit, "half": limit / 2 if inequality[1] in "<≤" else limit}.get(censored, np.nan)
        if string.casefold() in BOOLEAN_STRINGS and np.isin(self.numbers[self.codes < 0], (0, 1)).all():
            return BOOLEAN_STRINGS[string.casefold()]
        if string.casefold() != "none":
            raise self._create_not_a_number_error(string)
        return np.nan

    def _create_not_a_number_error(self, string: str) -> FitlightError:
        if re.fullmatch(r"[+-]?\d*[.,]\d+", string):
            return FitlightError(
                f"column {self.name!r} contains {string!r}, whose decimal mark is ambiguous: "
                f"set {format_option('decimal')}"
            )
        return FitlightError(
            f"column {self.name!r} contains {string!r}, which is not a number: correct it, "
            f"or see {format_option('missing')}, {format_option('categorical')} and {format_option('exclude')}"
        )

    def encode_levels(self, levels: Sequence[str]) -> Self:
        """Return the readings with each value replaced by its index in `levels`, matched case-insensitively."""
        distinct_numbers, number_indices = np.unique(self.numbers[self.codes < 0], return_inverse=True)
        strings = self.get_used_strings()
        distinct_values = [*strings.values(), *(f"{number:.12g}" for number in distinct_numbers)]
        index_by_level = {level.casefold(): index for index, level in enumerate(levels)}
        value_indices = np.searchsorted(list(strings), self.codes)
        value_indices[self.codes < 0] = len(strings) + number_indices
        numbers = np.array([index_by_level[value.casefold()] for value in distinct_values], float)[value_indices]
        return replace(self, numbers=numbers, codes=np.full(len(numbers), -1))

    def encode_strings(self) -> Self:
        """Return the readings with a unique placeholder number for each string, so that all values can be compared."""
        return replace(self, numbers=np.where(self.codes < 0, self.numbers, -1e100 * (self.codes + 1.0)))

    def find_varying_series(self) -> int | None:
        """Return the index of the first series whose numbers are not all equal, or None."""
        changes = np.flatnonzero((np.diff(self.series) == 0) & (np.diff(self.numbers) != 0))
        return int(self.series[changes[0]]) if len(changes) else None

    def get_last_per_series(self, series_count: int) -> np.ndarray:
        """Return each series' last number, or NaN, shaped [series]."""
        return _scatter_last(self.series, self.numbers, series_count)

    def get_last_per_step(self, row_steps: np.ndarray, step_count: int) -> np.ndarray:
        """Return each step's last number, or NaN, shaped [step]. `row_steps` is each row's step index, or -1."""
        steps = row_steps[self.rows]
        return _scatter_last(steps[steps >= 0], self.numbers[steps >= 0], step_count)

    def compute_mean_per_step(self, row_steps: np.ndarray, step_count: int) -> np.ndarray:
        """Return each step's mean, or NaN, shaped [step]. `row_steps` is each row's step index, or -1."""
        bins = row_steps[self.rows].clip(-1) + 1
        with np.errstate(invalid="ignore"):
            return (np.bincount(bins, self.numbers, step_count + 1) / np.bincount(bins, minlength=step_count + 1))[1:]


def _scatter_last(indices: np.ndarray, numbers: np.ndarray, size: int) -> np.ndarray:
    """Return a [size] array with the last of the `numbers` for each of the sorted `indices`, and NaN elsewhere."""
    result = np.full(size, np.nan)
    is_last = np.diff(indices, append=-1) != 0
    result[indices[is_last]] = numbers[is_last]
    return result
