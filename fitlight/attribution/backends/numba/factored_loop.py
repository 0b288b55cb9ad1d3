"""One step of a recurrent layer for `ConditionalSamples`, without materializing the draws.

The vectors that a step's entries share are multiplied by `weight_ih` once, into a table. The pre-activations of each
draw are then a weighted sum of four rows of that table. `loops` defines the layouts.
"""

from typing import Any

import numpy as np
from numba import boolean, float32, int64

from fitlight.attribution.backends.gates import CELLS
from fitlight.attribution.backends.numba.compiler import Loop, compile_loop, compile_once, force_inline
from fitlight.attribution.backends.numba.conditional_samples import (
    DIAGONAL,
    FIRST_LOADING,
    SAMPLE_FIELD_TYPES,
    SCALED_RESIDUAL,
    WEIGHT_ERROR,
)
from fitlight.attribution.backends.numba.lanes import (
    BLOCK_ROWS,
    LANES,
    gather_rows,
    gather_scalars,
    load_block,
    store_block,
)
from fitlight.attribution.backends.numba.loops import (
    add_column,
    add_constant_column,
    add_to_part,
    copy_preactivations,
    create_zero_sums,
    load_shared_sums,
    write_outputs,
)

GROUP_ENTRIES = 12
"""The number of entries whose table rows are computed together. It is a multiple of `BLOCK_ROWS`."""
GROUP_PAIRS = 30
"""The number of antithetic pairs that are evaluated together. It is a multiple of `BLOCK_ROWS`."""


def count_table_rows(vector_count: int, component_count: int) -> int:
    """Return the table's size: the vectors, one spare block, and a group's mean corrections and covariance columns."""
    return vector_count + BLOCK_ROWS + GROUP_ENTRIES * (1 + component_count)


@compile_once
def compile_factored_loop(mode: str) -> Loop:
    """Return the loop that runs one step of `ConditionalSamples`, and writes [entry, draw, output] `out`.

    `shared_parts`, `hidden` and `table` are scratch buffers. `table` is [slice, row, gate, lane], like the weights.
    """
    formula, gate_parts, _ = CELLS[mode]
    table_stride = len(gate_parts) * LANES

    def step_factored(  # type: ignore[no-untyped-def]
        preactivations, flat_index, weights, head, out, shared_parts, hidden, table, is_centred,
        x, columns, counts, vectors, rows, members, terms, pairs, scaled_deviations,
    ) -> None:  # fmt: skip
        entry_count, component_count, term_count = terms.shape
        rank = term_count - FIRST_LOADING
        width = hidden.shape[1]
        feature_count = x.shape[1]
        corrections_row = vectors.shape[1] + BLOCK_ROWS
        # The lists of offsets for the gathers. List n starts at the flat index `n * list_length`.
        #   0: each vector, in `vectors`.
        #   1, 2: each entry's terms, in `terms`, and its observed feature, in `weights`.
        #   3 to 6: each pair's mean correction, component mean, covariance column and deviation, in `table`.
        #   7: each pair, in a row of `coefficients`.
        offsets = np.zeros((8, corrections_row + GROUP_ENTRIES + GROUP_PAIRS), np.intp)
        list_length = offsets.shape[1]
        coefficients = np.zeros((2, GROUP_PAIRS), np.float32)
        row_sums = np.empty(2 * GROUP_PAIRS, np.float32)
        out_index = np.empty((2, 2 * GROUP_PAIRS), np.intp)
        for i in range(GROUP_PAIRS):
            offsets[7, i] = i
        end = 0
        while end < entry_count:
            # For the entries of one step, add the unmeasured columns, and multiply the vectors by the weights.
            start = end
            row = rows[start]
            while end < entry_count and rows[end] == row:
                end += 1
            column_count, vector_count = counts[row, 0], counts[row, 1]
            copy_preactivations(shared_parts, preactivations, flat_index[start])
            i = 0
            for column in range(feature_count):
                if i < column_count and columns[row, i] == column:
                    i += 1
                else:
                    add_constant_column(shared_parts, x[row, column], weights, column, gate_parts)
            for i in range(vector_count + BLOCK_ROWS):
                offsets[0, i] = (row * vectors.shape[1] + min(i, vector_count - 1)) * feature_count
            for unit in range(0, width, LANES):
                for block_start in range(0, vector_count, BLOCK_ROWS):
                    sums = create_zero_sums()
                    for i in range(column_count):
                        sums = add_column(
                            sums,
                            gather_scalars(vectors, i, offsets, block_start),
                            weights,
                            unit,
                            columns[row, i],
                            gate_parts,
                        )
                    _store_sums(table, unit, block_start, sums, gate_parts)

            for group_start in range(start, end, GROUP_ENTRIES):
                # Compute the table rows of each entry's covariance columns and mean correction.
                group_size = min(GROUP_ENTRIES, end - group_start)
                for i in range(GROUP_ENTRIES):
                    entry = group_start + min(i, group_size - 1)
                    offsets[1, i] = entry * component_count * term_count
                    offsets[2, i] = columns[row, max(members[entry], 0)] * table_stride
                for unit in range(0, width, LANES):
                    for block_start in range(0, group_size, BLOCK_ROWS):
                        terms_start = list_length + block_start
                        for k in range(component_count):
                            diagonal = gather_scalars(terms, k * term_count + DIAGONAL, offsets, terms_start)
                            sums = _add_gathered_rows(
                                create_zero_sums(),
                                diagonal,
                                weights,
                                unit,
                                offsets,
                                2 * list_length + block_start,
                                gate_parts,
                            )
                            for r in range(rank):
                                loading = gather_scalars(
                                    terms, k * term_count + FIRST_LOADING + r, offsets, terms_start
                                )
                                sums = add_column(
                                    sums, loading, table, unit, component_count + k * rank + r, gate_parts
                                )
                            _store_sums(
                                table, unit, corrections_row + (1 + k) * GROUP_ENTRIES + block_start, sums, gate_parts
                            )
                        sums = create_zero_sums()
                        for k in range(component_count if is_centred else 0):
                            weight_error = gather_scalars(terms, k * term_count + WEIGHT_ERROR, offsets, terms_start)
                            coefficient = weight_error * gather_scalars(
                                terms, k * term_count + SCALED_RESIDUAL, offsets, terms_start
                            )
                            sums = add_column(sums, weight_error, table, unit, k, gate_parts)
                            sums = _add_consecutive_rows(
                                sums,
                                coefficient,
                                table,
                                unit,
                                corrections_row + (1 + k) * GROUP_ENTRIES + block_start,
                                gate_parts,
                            )
                        _store_sums(table, unit, corrections_row + block_start, sums, gate_parts)

                entry = group_start
                pair = 0
                while entry < group_start + group_size:
                    # Collect the next group of pairs, and evaluate each at its midpoint ± its deviation.
                    pair_count = 0
                    while pair_count < GROUP_PAIRS and entry < group_start + group_size:
                        k = pairs[entry, pair, 0]
                        offsets[3, pair_count] = (corrections_row + entry - group_start) * table_stride
                        offsets[4, pair_count] = k * table_stride
                        offsets[5, pair_count] = (
                            corrections_row + (1 + k) * GROUP_ENTRIES + entry - group_start
                        ) * table_stride
                        offsets[6, pair_count] = pairs[entry, pair, 1] * table_stride
                        coefficients[0, pair_count] = terms[entry, k, SCALED_RESIDUAL]
                        coefficients[1, pair_count] = -scaled_deviations[entry, pair]
                        for side in range(2):
                            out_index[0, 2 * pair_count + side] = entry
                            out_index[1, 2 * pair_count + side] = 2 * pair + side
                        pair_count += 1
                        pair += 1
                        if pair == pairs.shape[1]:
                            entry += 1
                            pair = 0
                    for unit in range(0, width, LANES):
                        for block_start in range(0, pair_count, BLOCK_ROWS):
                            midpoint = _add_gathered_rows(
                                load_shared_sums(shared_parts, unit),
                                1,
                                table,
                                unit,
                                offsets,
                                3 * list_length + block_start,
                                gate_parts,
                            )
                            midpoint = _add_gathered_rows(
                                midpoint, 1, table, unit, offsets, 4 * list_length + block_start, gate_parts
                            )
                            residual = gather_scalars(coefficients, 0, offsets, 7 * list_length + block_start)
                            midpoint = _add_gathered_rows(
                                midpoint, residual, table, unit, offsets, 5 * list_length + block_start, gate_parts
                            )
                            coefficient = gather_scalars(
                                coefficients, GROUP_PAIRS, offsets, 7 * list_length + block_start
                            )
                            deviation = _add_gathered_rows(
                                create_zero_sums(),
                                coefficient,
                                table,
                                unit,
                                offsets,
                                5 * list_length + block_start,
                                gate_parts,
                            )
                            a, b, c, d = midpoint
                            da, db, dc, dd = _add_gathered_rows(
                                deviation, 1, table, unit, offsets, 6 * list_length + block_start, gate_parts
                            )
                            carried_state = load_block(shared_parts, 4 * width + unit, 0)
                            new_hidden, _ = formula(a + da, b + db, c + dc, d + dd, carried_state)
                            store_block(hidden, 2 * block_start * width + unit, 2 * width, new_hidden)
                            new_hidden, _ = formula(a - da, b - db, c - dc, d - dd, carried_state)
                            store_block(hidden, (2 * block_start + 1) * width + unit, 2 * width, new_hidden)
                    write_outputs(out, out_index, 2 * pair_count, head, hidden, row_sums)

    return compile_loop(
        step_factored,
        f"step_factored_{mode}",
        float32[:, :, :, ::1],  # preactivations
        int64[::1],  # flat_index
        float32[:, :, :, ::1],  # weights
        float32[:, ::1],  # head
        float32[:, :, :],  # out
        float32[:, ::1],  # shared_parts
        float32[:, ::1],  # hidden
        float32[:, :, :, ::1],  # table
        boolean,  # is_centred
        *SAMPLE_FIELD_TYPES,
    )


@force_inline
def _store_sums(table: np.ndarray, unit: int, start: int, sums: Any, gate_parts: tuple[int, ...]) -> None:
    """Store `sums` in the block of `table` rows that begins at row `start`."""
    offset = (unit * table.shape[1] + start * LANES) * len(gate_parts)
    for part in gate_parts:
        block = sums[0] if part == 0 else sums[1] if part == 1 else sums[2] if part == 2 else sums[3]
        store_block(table, offset, len(gate_parts) * LANES, block)
        offset = offset + LANES


@force_inline
def _add_gathered_rows(
    sums: Any, x: Any, table: np.ndarray, unit: int, row_offsets: np.ndarray, start: int, gate_parts: tuple[int, ...]
) -> Any:
    """Return `sums` plus `x` times the `table` rows at `row_offsets`, from its flat index `start` on."""
    offset = unit * table.shape[1] * len(gate_parts)
    for part in gate_parts:
        sums = add_to_part(sums, part, x * gather_rows(table, offset, row_offsets, start))
        offset = offset + LANES
    return sums


@force_inline
def _add_consecutive_rows(
    sums: Any, x: Any, table: np.ndarray, unit: int, start: int, gate_parts: tuple[int, ...]
) -> Any:
    """Return `sums` plus `x` times the block of `table` rows that begins at row `start`."""
    offset = (unit * table.shape[1] + start * LANES) * len(gate_parts)
    for part in gate_parts:
        sums = add_to_part(sums, part, x * load_block(table, offset, len(gate_parts) * LANES))
        offset = offset + LANES
    return sums
