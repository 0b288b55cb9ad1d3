"""The compiled loops of a recurrent layer and its head. The gates stay in the processor's registers.

Widths are padded to a multiple of `LANES`, and `NumbaLayer` allocates the arrays. Throughout:

- `unit` is the first hidden unit of a slice of `LANES` units.
- Weights are shaped [slice, column, gate, lane].
- `sums` is four blocks, one for each pre-activation, and `gate_parts` maps each gate of the weights to one of them.
- `head` has the rows (lower limits, upper limits, the weights of each output), or none if no head is fused.
"""

from typing import Any

import numpy as np
from numba import float32, int64, intp

from fitlight.attribution.backends.gates import CELLS, PART_COUNT, compute_tanh
from fitlight.attribution.backends.numba.compiler import Loop, compile_loop, compile_once, force_inline
from fitlight.attribution.backends.numba.lanes import (
    BLOCK_ROWS,
    LANES,
    clamp_max,
    clamp_min,
    create_zero_block,
    gather_scalars,
    load_block,
    store_block,
    store_row_sums,
)

GROUP_ROWS = 8 * BLOCK_ROWS
"""The number of rows that are multiplied by one slice of the weights while it is in the L1 cache."""
for _formula in (compute_tanh, *(cell.formula for cell in CELLS.values())):
    force_inline(_formula)


@compile_once
def compile_unroll_loop(mode: str) -> Loop:
    """Return the loop that runs [time, series, column] inputs through time.

    It writes `hidden` and `cell` from their second step on, `out`, and `preactivations` unless that is empty.

    The last block of series overflows into the first rows of later steps. So its group runs first, and the other groups
    overwrite those rows. Each of these arrays needs `BLOCK_ROWS` spare rows after its end.
    """
    formula, input_parts, state_parts = CELLS[mode]
    has_cell = mode == "LSTM"

    def unroll_steps(  # type: ignore[no-untyped-def]
        inputs, column_order, fixed_count, input_weights, state_weights, bias, head, hidden, cell, preactivations, out
    ) -> None:
        step_count, series_count, column_count = inputs.shape
        width = hidden.shape[2]
        step_stride, row_stride, column_stride = _get_element_strides(inputs)
        state = cell if has_cell else hidden
        output_count = out.shape[2]
        input_offsets = np.zeros(series_count + BLOCK_ROWS, np.intp)
        state_offsets = np.empty(BLOCK_ROWS, np.intp)
        for row in range(series_count):
            input_offsets[row] = row * row_stride
        for row in range(BLOCK_ROWS):
            state_offsets[row] = row * width
        for group_start in range((series_count - 1) // GROUP_ROWS * GROUP_ROWS, -1, -GROUP_ROWS):
            for step in range(step_count):
                for unit in range(0, width, LANES):
                    for row in range(group_start, min(group_start + GROUP_ROWS, series_count), BLOCK_ROWS):
                        offset = (step * series_count + row) * width
                        sums = create_zero_sums()  # The bias is added later, to leave the registers to this product.
                        for k in range(state_weights.shape[1]):
                            sums = add_column(
                                sums,
                                gather_scalars(hidden, offset + k, state_offsets, 0),
                                state_weights,
                                unit,
                                k,
                                state_parts,
                            )
                        a, b, c, d = load_shared_sums(bias, unit)
                        sums = sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d
                        carried_state = load_block(state, offset + unit, width)
                        for i in range(column_count + 1):
                            # The pre-activations are recorded after the fixed columns, and before the dynamic ones.
                            if i == fixed_count and len(preactivations):
                                for part, block in enumerate((*sums, carried_state)):
                                    store_block(
                                        preactivations,
                                        offset * PART_COUNT + part * width + unit,
                                        PART_COUNT * width,
                                        block,
                                    )
                            if i < column_count:
                                x = gather_scalars(
                                    inputs, step * step_stride + column_order[i] * column_stride, input_offsets, row
                                )
                                sums = add_column(sums, x, input_weights, unit, i, input_parts)
                        new_hidden, new_cell = formula(sums[0], sums[1], sums[2], sums[3], carried_state)
                        store_block(hidden, offset + series_count * width + unit, width, new_hidden)
                        if has_cell:
                            store_block(cell, offset + series_count * width + unit, width, new_cell)
                for row in range(
                    step * series_count + group_start,
                    step * series_count + min(group_start + GROUP_ROWS, series_count),
                    BLOCK_ROWS,
                ):
                    for output in range(output_count):
                        lane_sums = _apply_head(head, output, hidden, series_count + row)
                        store_row_sums(out, row * output_count + output, output_count, lane_sums)

    return compile_loop(
        unroll_steps,
        f"unroll_{mode}",
        float32[:, :, :],  # inputs
        int64[::1],  # column_order
        intp,  # fixed_count
        float32[:, :, :, ::1],  # input_weights
        float32[:, :, :, ::1],  # state_weights
        float32[:, ::1],  # bias
        float32[:, ::1],  # head
        float32[:, :, ::1],  # hidden
        float32[:, :, ::1],  # cell
        float32[:, :, :, ::1],  # preactivations
        float32[:, :, ::1],  # out
    )


@compile_once
def compile_step_loop(mode: str) -> Loop:
    """Return the loop that runs one step of [draw, entry, column] inputs, and writes [draw, entry, output] `out`.

    `flat_index` holds each entry's index into the flattened [time, series] axes of `preactivations`. `shared_parts` and
    `hidden` are scratch buffers.
    """
    formula, input_parts, _ = CELLS[mode]

    def step_counterfactuals(  # type: ignore[no-untyped-def]
        inputs, preactivations, flat_index, weights, head, out, shared_parts, hidden
    ) -> None:
        draw_count, entry_count, column_count = inputs.shape
        width = hidden.shape[1]
        end = 0
        draw_stride, entry_stride, column_stride = _get_element_strides(inputs)
        row_offsets = np.empty(GROUP_ROWS, np.intp)
        out_index = np.empty((2, GROUP_ROWS), np.intp)
        varying_columns = np.empty(column_count, np.intp)
        row_sums = np.empty(GROUP_ROWS, np.float32)
        while end < entry_count:
            # The entries of a step share their pre-activations, and the terms of the columns that are equal in all.
            start = end
            varying_count = 0
            while end < entry_count and flat_index[end] == flat_index[start]:
                end += 1
            copy_preactivations(shared_parts, preactivations, flat_index[start])
            for column in range(column_count):
                if _is_column_varying(inputs, start, end, column):
                    varying_columns[varying_count] = column
                    varying_count += 1
                else:
                    add_constant_column(shared_parts, inputs[0, start, column], weights, column, input_parts)

            draw = 0
            entry = start
            while draw < draw_count:
                # Collect the offsets, draws and entries of the next group of rows. Padding rows read offset 0.
                row_count = 0
                while row_count < GROUP_ROWS and draw < draw_count:
                    row_offsets[row_count] = draw * draw_stride + entry * entry_stride
                    out_index[0, row_count] = draw
                    out_index[1, row_count] = entry
                    row_count += 1
                    draw += entry + 1 == end
                    entry = start if entry + 1 == end else entry + 1
                for row in range(row_count, GROUP_ROWS):
                    row_offsets[row] = 0
                for unit in range(0, width, LANES):
                    for row in range(0, row_count, BLOCK_ROWS):
                        sums = load_shared_sums(shared_parts, unit)
                        for i in range(varying_count):
                            x = gather_scalars(inputs, varying_columns[i] * column_stride, row_offsets, row)
                            sums = add_column(sums, x, weights, unit, varying_columns[i], input_parts)
                        new_hidden, _ = formula(
                            sums[0], sums[1], sums[2], sums[3], load_block(shared_parts, 4 * width + unit, 0)
                        )
                        store_block(hidden, row * width + unit, width, new_hidden)
                write_outputs(out, out_index, row_count, head, hidden, row_sums)

    return compile_loop(
        step_counterfactuals,
        f"step_{mode}",
        float32[:, :, :],  # inputs
        float32[:, :, :, ::1],  # preactivations
        int64[::1],  # flat_index
        float32[:, :, :, ::1],  # weights
        float32[:, ::1],  # head
        float32[:, :, :],  # out
        float32[:, ::1],  # shared_parts
        float32[:, ::1],  # hidden
    )


@force_inline
def copy_preactivations(shared_parts: np.ndarray, preactivations: np.ndarray, flat_index: int) -> None:
    """Copy the recorded pre-activations of one step of one series into [part, width] `shared_parts`."""
    for offset in range(0, shared_parts.size, LANES):
        store_block(shared_parts, offset, 0, load_block(preactivations, flat_index * shared_parts.size + offset, 0))


@force_inline
def add_constant_column(
    shared_parts: np.ndarray, x: float, weights: np.ndarray, column: int, gate_parts: tuple[int, ...]
) -> None:
    """Add to `shared_parts` the terms of a `column` that equals `x` in all rows."""
    width = shared_parts.shape[1]
    for unit in range(0, width, LANES):
        offset = (unit * weights.shape[1] + column * LANES) * len(gate_parts)
        for part in gate_parts:
            store_block(
                shared_parts,
                part * width + unit,
                0,
                load_block(shared_parts, part * width + unit, 0) + x * load_block(weights, offset, 0),
            )
            offset = offset + LANES


@force_inline
def write_outputs(
    out: np.ndarray, out_index: np.ndarray, row_count: int, head: np.ndarray, hidden: np.ndarray, row_sums: np.ndarray
) -> None:
    """Write the head's outputs for `row_count` rows of `hidden`, or without a head the rows, to `out[out_index]`."""
    for output in range(len(head) - 2):
        for row in range(0, row_count, BLOCK_ROWS):
            store_row_sums(row_sums, row, 1, _apply_head(head, output, hidden, row))
        for row in range(row_count):
            out[out_index[0, row], out_index[1, row], output] = row_sums[row]
    for row in range(0 if len(head) else row_count):
        for unit in range(out.shape[2]):
            out[out_index[0, row], out_index[1, row], unit] = hidden[row, unit]


@force_inline
def _get_element_strides(inputs: np.ndarray) -> tuple[int, int, int]:
    return inputs.strides[0] // 4, inputs.strides[1] // 4, inputs.strides[2] // 4


@force_inline
def create_zero_sums() -> Any:
    return create_zero_block(), create_zero_block(), create_zero_block(), create_zero_block()


@force_inline
def load_shared_sums(parts: np.ndarray, unit: int) -> Any:
    """Return four sums that are equal in all rows, from one slice of [part, width] `parts`."""
    width = parts.shape[1]
    return (
        load_block(parts, unit, 0),
        load_block(parts, width + unit, 0),
        load_block(parts, 2 * width + unit, 0),
        load_block(parts, 3 * width + unit, 0),
    )


@force_inline
def add_column(sums: Any, x: Any, weights: np.ndarray, unit: int, column: int, gate_parts: tuple[int, ...]) -> Any:
    """Return `sums` plus the block `x` times the weights of one `column`."""
    offset = (unit * weights.shape[1] + column * LANES) * len(gate_parts)
    for part in gate_parts:
        sums = add_to_part(sums, part, x * load_block(weights, offset, 0))
        offset = offset + LANES
    return sums


@force_inline
def add_to_part(sums: Any, part: int, term: Any) -> Any:
    """Return `sums` with the block `term` added to `sums[part]`."""
    a, b, c, d = sums
    a = a + term if part == 0 else a
    b = b + term if part == 1 else b
    c = c + term if part == 2 else c
    d = d + term if part == 3 else d
    return a, b, c, d


@force_inline
def _apply_head(head: np.ndarray, output: int, hidden: np.ndarray, row: int) -> Any:
    """Return a block whose lanes sum to one `output`, less its bias, for the block of `hidden` that starts at `row`."""
    width = head.shape[1]
    lane_sums = create_zero_block()
    for unit in range(0, width, LANES):
        clamped = clamp_max(
            clamp_min(load_block(hidden, row * width + unit, width), load_block(head, unit, 0)),
            load_block(head, width + unit, 0),
        )
        lane_sums = lane_sums + clamped * load_block(head, (2 + output) * width + unit, 0)
    return lane_sums


@force_inline
def _is_column_varying(inputs: np.ndarray, start: int, end: int, column: int) -> bool:
    """Return whether `column` differs between any draws of the entries from `start` to `end`."""
    for draw in range(len(inputs)):
        for entry in range(start, end):
            if inputs[draw, entry, column] != inputs[0, start, column]:
                return True
    return False
