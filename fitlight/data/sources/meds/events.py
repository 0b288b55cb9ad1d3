"""The binning of the events in each label's look-back window."""

from collections import Counter
from collections.abc import Sequence

import duckdb
import numpy as np
import pyarrow as pa

from fitlight.core.errors import FitlightError, format_option
from fitlight.data import disk
from fitlight.data.sources.meds.codes import TEXT_SQL, Code, normalize_unit, parse_result
from fitlight.data.sources.meds.layout import BIRTH_CODE
from fitlight.data.sources.table.readings import CensoringRule

MAX_BLOCK_ELEMENTS = 1 << 24
MICROSECONDS_PER_YEAR = 365.25 * 86400e6


class EventBinner:
    """The conversion of events to the columns of `codes`.

    Args:
        codes: The codes, in the order of their columns.
        censored: What a result such as >50 becomes. None ignores all text, as models of earlier versions require.

    Attributes:
        event_counts: [code]: the number of events in the windows.
        unmatched_counts: By (code index, text or unit): the number of results that no column represents. The text is
            empty for a code without levels, whose text is free.
    """

    def __init__(self, codes: Sequence[Code], censored: CensoringRule | None) -> None:
        self.codes = codes
        self.censored = censored
        self.offsets = np.cumsum([0, *(code.column_count for code in codes)])
        self.has_levels = np.array([bool(code.levels) for code in codes])
        self.event_counts = np.zeros(len(codes))
        self.unmatched_counts: Counter[tuple[int, str]] = Counter()

    def bin_events(
        self,
        db: duckdb.DuckDBPyConnection,
        all_codes: Sequence[str],
        subjects: np.ndarray,
        step_count: int,
        step_microseconds: int,
    ) -> np.ndarray:
        """Return each step's mean numbers and latest levels, or NaN without an event, shaped [series × step, column].

        Step k covers (start + k × step, start + (k + 1) × step], so that the last step includes the prediction time.

        Args:
            db: A connection with `events` and `windows`.
            all_codes: The distinct codes in `events`.
            subjects: [series]: each series' subject id, in ascending order.
            step_count: The number of steps in a series.
            step_microseconds: The duration of a step.
        """
        db.register("selected_codes", self._match_codes(all_codes))
        column_count = int(self.offsets[-1])
        static_columns = np.flatnonzero(np.repeat([code.is_static for code in self.codes], np.diff(self.offsets)))
        is_numeric = np.repeat([code.has_number for code in self.codes], np.diff(self.offsets))
        indicator_columns = static_columns[~is_numeric[static_columns]]
        text_sql = TEXT_SQL if self.censored else "NULL::VARCHAR"
        unit_sql = "unit" if any(code.units for code in self.codes) else "NULL::VARCHAR"
        values = disk.create_temporary_array(len(subjects) * step_count, column_count)
        series_per_block = max(1, MAX_BLOCK_ELEMENTS // (step_count * column_count))
        for first in range(0, len(subjects), series_per_block):
            last = min(first + series_per_block, len(subjects)) - 1
            results = db.sql(
                f"""
                SELECT (series - $first) * {step_count}
                        + if(is_static, 0, (epoch_us(e.time) - epoch_us(w.start) - 1) // {step_microseconds}) AS step,
                    code_index, {text_sql} AS text,
                    if(has_units, {unit_sql}, NULL) AS unit, count(*) AS count,
                    coalesce(is_birth OR NOT has_number OR isfinite(numeric_value), false) AS has_mean,
                    avg(CASE WHEN is_birth
                        THEN (epoch_us(w.prediction_time) - epoch_us(e.time)) / {MICROSECONDS_PER_YEAR}
                        WHEN has_number THEN numeric_value ELSE 1 END) AS mean,
                    coalesce(max(epoch_us(e.time)), {-(2**62)}) AS time
                FROM events e JOIN selected_codes USING (code) JOIN windows w ON e.subject_id = w.subject_id
                WHERE e.subject_id BETWEEN $low AND $high AND series BETWEEN $first AND $last
                    AND if(is_static, e.time IS NULL OR is_birth OR (is_prefix AND e.time <= w.prediction_time),
                        e.time > w.start AND e.time <= w.prediction_time)
                GROUP BY ALL
                """,
                params={"first": first, "last": last, "low": int(subjects[first]), "high": int(subjects[last])},
            ).to_arrow_table()
            block = np.full((last + 1 - first, step_count, column_count), np.nan, np.float32)
            self._fill_block(block.reshape(-1, column_count), results)
            block[:, 0, indicator_columns] = np.nan_to_num(block[:, 0, indicator_columns])
            block[:, 1:, static_columns] = block[:, :1, static_columns]
            values[first * step_count : (last + 1) * step_count] = block.reshape(-1, column_count)
            disk.release_pages(values)
        return values

    def _match_codes(self, all_codes: Sequence[str]) -> pa.Table:
        """Return a row for each code in the events that one of `codes` reads, with any level in its suffix."""
        rows = []
        for index, code in enumerate(self.codes):
            names = [code.code]
            if is_birth := code.code == BIRTH_CODE:
                names += [name for name in all_codes if name.startswith(BIRTH_CODE) and name != BIRTH_CODE]
            elif code.is_prefix:
                names += [name for name in all_codes if name.startswith(f"{code.code}//")]
            flags = {key: getattr(code, key) for key in ("has_number", "is_static", "is_prefix")}
            flags |= {"is_birth": is_birth, "has_units": bool(code.units)}
            rows += [{"code": name, "code_index": index, **flags} for name in names]
        levels = [(row["code"].partition("//")[2] or None) if row["is_prefix"] else None for row in rows]
        return pa.Table.from_pylist(rows).append_column("level", pa.array(levels, pa.string()))

    def _fill_block(self, block: np.ndarray, results: pa.Table) -> None:
        """Write `results`, which are grouped by step, code, text and unit, into the [step, column] `block`."""
        results = results.filter(results["has_mean"].to_numpy() | results["text"].is_valid().to_numpy())
        steps, code_indices, counts, means, times = (
            results[name].to_numpy() for name in ("step", "code_index", "count", "mean", "time")
        )
        texts, units = (results[name].fill_null("").combine_chunks().dictionary_encode() for name in ("text", "unit"))
        shape = (len(self.codes), len(texts.dictionary) or 1, len(units.dictionary) or 1)
        keys, inverse = np.unique(
            np.ravel_multi_index((code_indices, texts.indices.to_numpy(), units.indices.to_numpy()), shape),
            return_inverse=True,
        )
        text_list, unit_list = texts.dictionary.to_pylist(), units.dictionary.to_pylist()
        decoded = [
            self._decode_result(int(index), text_list[text].strip(), unit_list[unit].strip(), int(count))
            for index, text, unit, count in zip(
                *np.unravel_index(keys, shape), np.bincount(inverse, counts), strict=True
            )
        ]
        value_columns, level_columns, numbers, is_result = np.array(decoded).reshape(-1, 4).T
        self.event_counts += np.bincount(code_indices, counts, len(self.codes))

        numbers = np.where(np.isnan(numbers[inverse]), means, numbers[inverse])
        rows = np.flatnonzero((value_columns >= 0)[inverse] & np.isfinite(numbers))
        cells = steps[rows] * block.shape[1] + value_columns.astype(int)[inverse[rows]]
        cells, cell_indices = np.unique(cells, return_inverse=True)
        sums = np.bincount(cell_indices, numbers[rows] * counts[rows])
        block.reshape(-1)[cells] = sums / np.bincount(cell_indices, counts[rows])

        level_rows = np.flatnonzero(((is_result > 0) & self.has_levels[keys // (shape[1] * shape[2])])[inverse])
        for index in np.flatnonzero(self.has_levels).tolist():
            rows = level_rows[code_indices[level_rows] == index]
            block[steps[rows], self.offsets[index + 1] - len(self.codes[index].levels) : self.offsets[index + 1]] = 0
            if not self.codes[index].has_event_levels:
                latest_times = np.full(len(block), np.iinfo(np.int64).min)
                np.maximum.at(latest_times, steps[rows], times[rows])
                rows = rows[times[rows] == latest_times[steps[rows]]]
            rows = rows[level_columns[inverse[rows]] >= 0]
            block[steps[rows], level_columns[inverse[rows]].astype(int)] = 1

    def _decode_result(self, index: int, text: str, unit: str, count: int) -> tuple[int, int, float, bool]:
        """Decode the `text` and `unit`, either of which may be empty, of `count` events of the code at `index`.

        Returns:
            The value's column or -1; the level's column or -1; the number in `text` or NaN; and whether the events have
            a result, which replaces the code's earlier level.
        """
        code, offset = self.codes[index], int(self.offsets[index])
        levels = [level.casefold() for level in code.levels]
        indicator_column = offset if code.value_column_count and not code.has_number else -1
        if text.casefold() in levels:
            return indicator_column, offset + code.value_column_count + levels.index(text.casefold()), np.nan, True
        sign, number = parse_result(text)
        if not code.has_number or (text and np.isnan(number)):
            if text or indicator_column < 0:
                self.unmatched_counts[index, text if levels else ""] += count
            return indicator_column, -1, np.nan, bool(text)
        if sign and self.censored == "error":
            raise FitlightError(
                f"the code {code.code!r} has the text_value {text!r}: "
                f"set {format_option('censored')} to limit, half or missing"
            )
        if sign and self.censored == "missing":
            return -1, -1, np.nan, False
        number /= 2 if self.censored == "half" and sign in ("<", "≤") else 1
        units = [normalize_unit(name) for name in code.units]
        if (key := normalize_unit(unit)) and key not in units:
            self.unmatched_counts[index, unit] += count
            return -1, -1, np.nan, True
        return offset + (units.index(key) if key else 0), -1, number, True
