"""Execution of a recurrent network on series of different lengths, skipping most of the padding."""

import torch
from torch import Tensor, nn


def run_ragged_batch(rnn: nn.RNNBase, x: Tensor, lengths: Tensor | None) -> Tensor:
    """Return the outputs of a batch-first `rnn`, shaped [series, time, hidden] and undefined past each series' length.

    The time axis is split into segments, each of which ends when a third of the active series have ended. Those series
    are then dropped. A packed sequence would drop each series as it ends, but its CPU backward pass is quadratic in
    the length.
    """
    if lengths is None:
        return rnn(x)[0]
    sorted_lengths, order = lengths.cpu().clamp(min=1).sort(descending=True, stable=True)
    if sorted_lengths[-1] == x.shape[1]:
        return rnn(x)[0]
    flat_indices = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
    outputs = []
    output_indices = []
    state = None
    start = 0
    while active_count := int((sorted_lengths > start).sum()):
        rows = order[:active_count].to(x.device)
        end = int(sorted_lengths[active_count * 2 // 3])
        if isinstance(state, Tensor):
            state = state[:, :active_count].contiguous()
        elif state is not None:
            state = tuple(tensor[:, :active_count].contiguous() for tensor in state)
        segment, state = rnn(x[rows, start:end], state)
        outputs.append(segment.flatten(0, 1))
        output_indices.append(flat_indices[rows, start:end].flatten())
        start = end
    padded = outputs[0].new_zeros(flat_indices.numel(), rnn.hidden_size)
    return padded.index_copy_(0, torch.cat(output_indices), torch.cat(outputs)).unflatten(0, flat_indices.shape)
