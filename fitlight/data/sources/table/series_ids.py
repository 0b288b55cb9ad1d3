"""Assignment of a table's rows to series: by id, by file, or by time within one long recording."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.disk import ArrayLoader, Spool
from fitlight.data.sources.table.origins import remove_extension
from fitlight.data.sources.table.table_file import NULL_STRINGS, TableFile, Vocabulary
from fitlight.data.sources.table.text_files import normalize_text
from fitlight.data.sources.table.times import TimeColumn, floor_steps


def assign_series_by_id(
    table: TableFile, id_name: str, spool: Spool, main_ids: list[str] | None = None, are_file_names: bool = False
) -> tuple[list[str], list[ArrayLoader]]:
    """Return the series ids, and each row's series index per chunk, or -1 outside every series.

    The ids are `main_ids` for a labels or statics file, and otherwise the table's own, in order of appearance.
    If the ids `are_file_names`, their extension is optional.
    """
    vocabulary = Vocabulary(lambda text: remove_extension(normalize_text(text))) if are_file_names else Vocabulary()
    code_chunks = [spool.store_array(codes) for codes in table.read_codes(table.get_column_index(id_name), vocabulary)]
    _check_unassigned_rows_are_empty(table, id_name, code_chunks)
    if not (ids := vocabulary.strings):
        raise FitlightError(f"{table.path} has no rows")
    if main_ids is None:
        _check_ids(ids, table)
        return ids, code_chunks
    _check_id_formats_match(main_ids, ids, table)
    index_by_id = {series_id: index for index, series_id in enumerate(main_ids)}
    series_by_code = np.array([*(index_by_id.get(series_id, -1) for series_id in ids), -1], np.int32)
    if (series_by_code < 0).all():
        raise FitlightError(
            f"no id in {table.path}, such as {ids[0]!r}, matches an id of the data, such as {main_ids[0]!r}"
        )
    return main_ids, [spool.store_array(series_by_code[load_codes()]) for load_codes in code_chunks]


def assign_series_by_file(table: TableFile, file_ids: list[str], spool: Spool) -> tuple[list[str], list[ArrayLoader]]:
    """Return one series id per file, and each row's series index per chunk, or -1 for an empty row."""
    ids = list(map(normalize_text, file_ids))
    if duplicates := [series_id for series_id, count in Counter(ids).items() if count > 1]:
        raise FitlightError(
            f"several files in {table.path} are named {duplicates[0]!r}: select one format with a glob, such as '*.csv'"
        )
    masks = _add_file_indices(table, table.read_nonempty_row_masks())
    return ids, [spool.store_array(np.where(mask, files, -1).astype(np.int32)) for files, mask in masks]


def infer_series_per_file(table: TableFile, times: TimeColumn, duration: float) -> bool:
    """Return whether each file is a series, rather than a shard of one recording. Raise if that is ambiguous.

    Most series overlap in time, whereas shards follow each other, mostly within one `duration`.
    """
    starts, ends = np.full((2, len(table.metadata.file_row_counts)), np.nan)
    for files, row_times in _add_file_indices(table, (row_times for row_times, _ in times.read_chunks())):
        np.fmin.at(starts, files, row_times)
        np.fmax.at(ends, files, row_times)
    order = np.argsort(starts)[: np.isfinite(starts).sum()]
    starts, ends, previous_ends = starts[order[1:]], ends[order[1:]], np.maximum.accumulate(ends[order])[:-1]
    is_overlapping = (starts + ends) / 2 <= previous_ends
    if not is_overlapping.any() and 2 * (starts - previous_ends <= duration).sum() >= len(starts):
        return False
    if is_overlapping.mean() >= 0.5:
        return True
    raise FitlightError(
        f"the files of {table.path} may be one series each, or shards of one recording: "
        f"set {format_option('series_per_file', True)} or {format_option('series_per_file', False)}"
    )


def _add_file_indices(table: TableFile, chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each row's file index, shaped [row], with each of the table's [row] `chunks`."""
    file_stops = np.cumsum(table.metadata.file_row_counts)
    first_row = 0
    for chunk in chunks:
        yield np.searchsorted(file_stops, first_row + np.arange(len(chunk)), "right"), chunk
        first_row += len(chunk)


def _check_ids(ids: list[str], table: TableFile) -> None:
    """Raise if an id means null, or if both 1 and 1.0 occur. Otherwise ids are text, so 007 differs from 7."""
    if null_ids := [series_id for series_id in ids if series_id.casefold() in NULL_STRINGS]:
        raise FitlightError(f"{table.path} has rows whose id is {null_ids[0]!r}: fill in their ids, or delete them")
    id_set = set(ids)
    for series_id in ids:
        if series_id.endswith(".0") and series_id[:-2] in id_set:
            raise FitlightError(f"{table.path} has both the ids {series_id[:-2]!r} and {series_id!r}: use one format")


def _check_id_formats_match(main_ids: list[str], other_ids: list[str], table: TableFile) -> None:
    """Raise if two files' ids differ only in leading zeros or a trailing .0, as after editing in a spreadsheet.

    Those series would otherwise lose their labels.
    """

    def index_by_digits(ids: Iterable[str]) -> dict[str, str]:
        return {match[1]: series_id for series_id in ids if (match := re.fullmatch(r"0*(\d+?)(\.0)?", series_id))}

    main_only = index_by_digits(set(main_ids) - set(other_ids))
    other_only = index_by_digits(set(other_ids) - set(main_ids))
    if shared := sorted(main_only.keys() & other_only.keys()):
        examples = ", ".join(f"{other_only[digits]!r} for {main_only[digits]!r}" for digits in shared[:3])
        raise FitlightError(f"{table.path} formats ids differently from the data ({examples}): use one format")


def _check_unassigned_rows_are_empty(table: TableFile, column_name: str, code_chunks: list[ArrayLoader]) -> None:
    """Raise if a row with a negative code, whose cell in `column_name` is empty, has any other content."""
    if all((load_codes() >= 0).all() for load_codes in code_chunks):
        return
    first_row_number = 1
    for load_codes, is_nonempty in zip(code_chunks, table.read_nonempty_row_masks(), strict=True):
        if (is_invalid := is_nonempty & (load_codes() < 0)).any():
            raise FitlightError(
                f"column {column_name!r} is empty in row {first_row_number + is_invalid.argmax()} "
                f"below the header of {table.path}"
            )
        first_row_number += len(is_nonempty)


class RecordingWindows:
    """One long recording, split into series of equal `duration`. Windows without a row are omitted.

    Attributes:
        start_time: The start of the step that contains the recording's first row.
        indices: [series]: the number of durations between `start_time` and the window's start.
        starts: [series]: the window's start time.
    """

    def __init__(
        self, table: TableFile, time_name: str, times: TimeColumn, step_length: float, duration: float, spool: Spool
    ) -> None:
        if abs(duration / step_length - round(duration / step_length)) > 1e-6:
            raise FitlightError(
                f"{format_option('duration')} must be a whole number of steps to split a recording into series, "
                f"got {duration / step_length:g} steps"
            )
        self.duration = duration
        chunks = [
            (spool.store_array(row_times), spool.store_array(offsets)) for row_times, offsets in times.read_chunks()
        ]
        _check_unassigned_rows_are_empty(
            table, time_name, [spool.store_array(-np.isnan(load_times()).astype(np.int8)) for load_times, _ in chunks]
        )
        step_starts = (
            floor_steps((load_times() + load_offsets()) / step_length, times.in_seconds) * step_length - load_offsets()
            for load_times, load_offsets in chunks
        )
        self.start_time = min((np.fmin.reduce(starts, initial=np.inf) for starts in step_starts), default=np.inf)
        if self.start_time == np.inf:
            raise FitlightError(f"{table.path} has no rows")
        indices_per_chunk = [
            np.unique(floor_steps((load_times() - self.start_time) / duration, times.in_seconds))
            for load_times, _ in chunks
        ]
        indices = np.unique(np.concatenate(indices_per_chunk))
        self.indices = indices[~np.isnan(indices)]
        self.starts = self.start_time + self.indices * duration

    def assign_series(self, times: TimeColumn, spool: Spool) -> list[ArrayLoader]:
        """Return each row's series index per chunk, or -1 outside every series."""
        series_chunks = []
        for row_times, _ in times.read_chunks():
            indices = floor_steps((row_times - self.start_time) / self.duration, times.in_seconds)
            series = np.searchsorted(self.indices, indices).clip(max=len(self.indices) - 1)
            series_chunks.append(
                spool.store_array(np.where(self.indices[series] == indices, series, -1).astype(np.int32))
            )
        return series_chunks
