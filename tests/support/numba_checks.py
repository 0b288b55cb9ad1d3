"""Checks of the Numba loops: against torch's networks, and for out-of-bounds access."""

import ctypes
import mmap

import numpy as np
import torch

from fitlight.attribution.backends.numba.layer import NumbaLayer
from tests.support.helpers import assert_close, make_numba_pass


@torch.no_grad()
def assert_loops_match_torch(model, x, dynamic_columns, draw_count, lag_count=2):
    """Compare the pass, single counterfactual steps and rollouts of the Numba backend with calls of `model`."""
    series_count, step_count, column_count = x.shape
    cached_pass = make_numba_pass(model, x, dynamic_columns)
    assert all(isinstance(layer, NumbaLayer) for layer in cached_pass.weights.layers)
    assert_close(cached_pass.outputs, torch.stack([model(x[:, : step + 1]) for step in range(step_count)], 1), 2e-5)

    # Each step gets one to three entries, in which a random subset of the dynamic columns varies.
    has_entry = torch.rand(step_count, series_count, 3) < 0.6
    has_entry[..., 0] = True
    steps, series, _ = has_entry.nonzero().T
    values = x[series, steps][:, None, dynamic_columns].repeat(1, draw_count, 1)
    noise = torch.randn_like(values)
    is_varying = torch.rand(series_count, step_count)[series, steps, None, None] < torch.rand(len(dynamic_columns))
    values += noise * is_varying
    rollout_inputs = torch.randn(len(steps), draw_count, lag_count, column_count)

    step_outputs = cached_pass.evaluate_step(series, steps, values)
    rollout_outputs = cached_pass.run_rollout(series, steps, rollout_inputs)
    for entry, (row, step) in enumerate(zip(series, steps, strict=True)):
        prefix = x[row, : step + 1].repeat(draw_count, 1, 1)
        prefix[:, step, dynamic_columns] = values[entry]
        assert_close(step_outputs[entry], model(prefix), 2e-5)
        assert_close(
            rollout_outputs[entry, :, -1], model(torch.cat([prefix[:, :step], rollout_inputs[entry]], 1)), 2e-5
        )


def add_guard_pages(call_loop, align_to_end):
    """Wrap `call_loop` so that each array starts or ends at a protected page, where an out-of-bounds access crashes."""

    def call_guarded_loop(loop, *arguments):
        arguments = [torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in arguments]
        buffers = {}
        for tensor in filter(_is_nonempty_tensor, arguments):
            original = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            buffers[original.data_ptr()] = original, _copy_between_guard_pages(original, align_to_end)

        def relocate_tensor(tensor):
            _, guarded_bytes = buffers[tensor.untyped_storage().data_ptr()]
            guarded = guarded_bytes.view(tensor.dtype)
            return guarded.as_strided(tensor.shape, tensor.stride(), guarded.storage_offset() + tensor.storage_offset())

        call_loop(loop, *(relocate_tensor(value) if _is_nonempty_tensor(value) else value for value in arguments))
        for original, guarded_bytes in buffers.values():
            original.copy_(guarded_bytes)

    return call_guarded_loop


def _is_nonempty_tensor(value):
    return isinstance(value, torch.Tensor) and value.numel() > 0


def _copy_between_guard_pages(original, align_to_end):
    """Return a copy of the byte tensor `original` in a new mapping whose first and last pages are inaccessible."""
    usable_bytes = -(-len(original) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, usable_bytes + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for guard_address in (pages.data_ptr(), pages.data_ptr() + mmap.PAGESIZE + usable_bytes):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard_address), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (usable_bytes - len(original) if align_to_end else 0)
    return pages[start : start + len(original)].copy_(original)
