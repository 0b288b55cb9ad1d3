"""A recurrent layer that runs in compiled loops: in single precision, on the CPU, and without a projection."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitlight.attribution.backends.eager.layer import EagerLayer
from fitlight.attribution.backends.gates import PART_COUNT
from fitlight.attribution.backends.heads import FoldedHead, Head
from fitlight.attribution.backends.numba.compiler import allocate_aligned, call_loop
from fitlight.attribution.backends.numba.conditional_samples import ConditionalSamples
from fitlight.attribution.backends.numba.factored_loop import GROUP_PAIRS, compile_factored_loop, count_table_rows
from fitlight.attribution.backends.numba.lanes import BLOCK_ROWS, LANES
from fitlight.attribution.backends.numba.loops import GROUP_ROWS, compile_step_loop, compile_unroll_loop
from fitlight.attribution.backends.protocol import LayerTrace


class NumbaLayer(EagerLayer):
    """The weights and buffers of one layer in the layouts that the loops expect. A `FoldedHead` runs in the loops."""

    def __init__(self, rnn: nn.RNNBase, index: int, dynamic: Tensor | None, head: Head | None) -> None:
        super().__init__(rnn, index, dynamic, head)
        self.padded_width = self.width + -self.width % LANES
        self.column_order = torch.cat([self.fixed_columns, self.dynamic_columns])
        self.packed_input_weights = self._pack_weights(self.weight_ih[:, self.column_order])
        self.packed_state_weights = self._pack_weights(self.weight_hh)
        self.packed_dynamic_weights = self._pack_weights(self.weight_ih[:, self.dynamic_columns])
        self.packed_bias = self._pad_width(self.bias)
        self.fused_head = fused = head if isinstance(head, FoldedHead) else None
        self.packed_head = (
            self._pad_width(torch.cat([fused.low[None], fused.high[None], fused.weight]))
            if fused
            else allocate_aligned(0, 0)
        )
        self.activations = len(fused.bias) if fused else self.width

    def unroll_steps(self, inputs: Tensor, h: Tensor, c: Tensor, keep: bool = True) -> LayerTrace:
        step_count, series_count, column_count = inputs.shape
        assert column_count == len(self.column_order)
        hidden = _allocate_steps(step_count + 1, series_count, self.padded_width)
        cell = _allocate_steps(*hidden.shape) if self.mode == "LSTM" else hidden
        cell[0] = self._pad_width(c)
        hidden[0] = self._pad_width(h)
        preactivations = _allocate_steps(step_count * keep, series_count, PART_COUNT, self.padded_width)
        out = _allocate_steps(step_count, series_count, len(self.fused_head.bias) if self.fused_head else 0)
        call_loop(
            compile_unroll_loop(self.mode),
            inputs,
            self.column_order,
            len(self.fixed_columns),
            self.packed_input_weights,
            self.packed_state_weights,
            self.packed_bias,
            self.packed_head,
            hidden,
            cell,
            preactivations,
            out,
        )
        hidden = hidden[..., : self.width]
        outputs = out.add_(self.fused_head.bias) if self.fused_head else self._compute_outputs(hidden[1:])
        return LayerTrace(outputs, hidden, cell[..., : self.width], preactivations)

    def step_counterfactuals(self, inputs: Tensor, preactivations: Tensor, steps: Tensor, series: Tensor) -> Tensor:
        draw_count, entry_count, column_count = inputs.shape
        assert (column_count, entry_count) == (len(self.dynamic_columns), len(steps))
        out = self._allocate_outputs(draw_count, entry_count)
        call_loop(
            compile_step_loop(self.mode),
            inputs,
            preactivations,
            np.ravel_multi_index((steps.numpy(), series.numpy()), preactivations.shape[:2]),
            self.packed_dynamic_weights,
            self.packed_head,
            out,
            allocate_aligned(PART_COUNT, self.padded_width),
            allocate_aligned(GROUP_ROWS, self.padded_width),
        )
        return out.add_(self.fused_head.bias) if self.fused_head else self._compute_outputs(out)

    def step_factored(
        self, samples: ConditionalSamples, is_centred: bool, preactivations: Tensor, steps: Tensor, series: Tensor
    ) -> Tensor:
        """Return `step_counterfactuals` of the antithetic pairs in `samples`, without materializing them."""
        entry_count, pair_count = samples.scaled_deviations.shape
        assert (samples.x.shape[1], entry_count) == (len(self.dynamic_columns), len(steps))
        out = self._allocate_outputs(2 * pair_count, entry_count)
        slice_count, _, gate_count, _ = self.packed_dynamic_weights.shape
        table_rows = count_table_rows(samples.vectors.shape[1], samples.terms.shape[1])
        call_loop(
            compile_factored_loop(self.mode),
            preactivations,
            np.ravel_multi_index((steps.numpy(), series.numpy()), preactivations.shape[:2]),
            self.packed_dynamic_weights,
            self.packed_head,
            out.transpose(0, 1),
            allocate_aligned(PART_COUNT, self.padded_width),
            allocate_aligned(2 * GROUP_PAIRS, self.padded_width),
            allocate_aligned(slice_count, table_rows, gate_count, LANES),
            is_centred,
            *samples,
        )
        return out.add_(self.fused_head.bias) if self.fused_head else self._compute_outputs(out)

    def _allocate_outputs(self, draw_count: int, entry_count: int) -> Tensor:
        """Return a [draw, entry, output] buffer for the fused head's outputs, or else for the hidden states."""
        if self.fused_head:
            return allocate_aligned(len(self.fused_head.bias), draw_count, entry_count).movedim(0, 2)
        return allocate_aligned(draw_count, entry_count, self.width)

    def _pad_width(self, rows: Tensor) -> Tensor:
        return F.pad(rows, (0, self.padded_width - self.width)).contiguous()

    def _pack_weights(self, weights: Tensor) -> Tensor:
        """Rearrange [gate × width, column] `weights` as [slice, column, gate, lane]. A slice is `LANES` units."""
        by_column = self._pad_width(weights.T.unflatten(1, (-1, self.width)))
        return by_column.unflatten(2, (-1, LANES)).permute(2, 0, 1, 3).contiguous()


def _allocate_steps(step_count: int, series_count: int, *shape: int) -> Tensor:
    """Return a [step, series, *shape] buffer, followed in memory by the spare rows that the unroll loop writes to."""
    rows = allocate_aligned(step_count * series_count + BLOCK_ROWS, *shape)
    return rows[:-BLOCK_ROWS].view(step_count, series_count, *shape)
