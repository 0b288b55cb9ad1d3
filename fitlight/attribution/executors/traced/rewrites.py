"""Rewrites of operations in terms of simpler ones, so that fewer operations need a rule.

A rewrite takes the tracer, the operation and all its arguments in the schema's order, and runs while the tracer is
active. It returns the operation's result, or `NotImplemented` to have the operation recorded unchanged.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._ops import OpOverload

from fitlight.attribution.executors.traced.graph import Node, OperationRegistry
from fitlight.attribution.inference.dispatch import RNN_OPERATION_NAMES

REWRITES = OperationRegistry[Callable[..., Any]]()
"""The rewrites by operation name, or by "name.overload" for a single overload."""


class Trace(Protocol):
    """The methods of `Tracer` that a rewrite may call."""

    def depends_on_input(self, tensor: Any) -> bool: ...

    def get_node(self, tensor: Tensor) -> Node: ...


@REWRITES.register_for("mm", "bmm", "mv")
def rewrite_product(trace: Trace, operation: OpOverload, left: Tensor, right: Tensor) -> Tensor:
    """Rewrite a matrix product as `matmul`."""
    return left @ right


@REWRITES.register_for("addmm", "baddbmm")
def rewrite_addmm(
    trace: Trace, operation: OpOverload, bias: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float
) -> Tensor:
    """Rewrite `beta * bias + alpha * left @ right` as `matmul` and pointwise operations."""
    product = left @ right if alpha == 1 else left @ right * alpha
    return product.add(bias, alpha=beta) if beta else product


@REWRITES.register_for("stack")
def rewrite_stack(trace: Trace, operation: OpOverload, tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@REWRITES.register_for("cat")
def rewrite_cat(trace: Trace, operation: OpOverload, tensors: list[Tensor], dim: int) -> Any:
    """Drop the empty tensors from a concatenation."""
    nonempty = [tensor for tensor in tensors if tensor.numel()]
    return torch.cat(nonempty, dim) if 0 < len(nonempty) < len(tensors) else NotImplemented


@REWRITES.register_for("split.Tensor", "unsafe_split", "split_with_sizes")
def rewrite_split(trace: Trace, operation: OpOverload, x: Tensor, sizes: int | list[int], dim: int) -> list[Tensor]:
    """Rewrite a split as one slice for each piece."""
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@REWRITES.register_for("unbind")
def rewrite_unbind(trace: Trace, operation: OpOverload, x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@REWRITES.register_for("select")
def rewrite_select(trace: Trace, operation: OpOverload, x: Tensor, dim: int, index: int) -> Any:
    """Rewrite `cat(pieces)[-1]` as `pieces[-1][-1]`, so that an RNN's `h_n[-1]` does not depend on its lower layers."""
    node = trace.get_node(x)
    if node.name != "cat" or dim != 0 or node.arguments["dim"] != 0 or index not in (-1, len(x) - 1):
        return NotImplemented
    return node.operands[-1].value.select(0, -1)


def _pad_by_concatenation(
    x: Tensor, pads: list[int], make_padding: Callable[[Tensor, int, int, int], Tensor]
) -> Tensor:
    """Return `F.pad(x, pads)`, computed with `slice` and `cat`.

    Args:
        x: The tensor to pad.
        pads: The sizes before and after each axis, from the last axis backwards. A negative size crops.
        make_padding: Returns the padding of one side, given the tensor, the axis, the edge's index and the size.
    """
    for index, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        dim = x.ndim - 1 - index
        if min(before, after) < 0:
            x = torch.ops.aten.slice(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
        leading = [make_padding(x, dim, 0, before)] if before > 0 else []
        trailing = [make_padding(x, dim, -1, after)] if after > 0 else []
        x = torch.cat([*leading, x, *trailing], dim) if leading or trailing else x
    return x


def _get_resized_shape(x: Tensor, dim: int, size: int) -> list[int]:
    """Return the shape of `x` with `size` on the non-negative axis `dim`."""
    return [*x.shape[:dim], size, *x.shape[dim + 1 :]]


@REWRITES.register_for("constant_pad_nd")
def rewrite_constant_pad(trace: Trace, operation: OpOverload, x: Tensor, pads: list[int], value: float) -> Tensor:
    return _pad_by_concatenation(x, pads, lambda x, dim, _, size: x.new_full(_get_resized_shape(x, dim, size), value))


@REWRITES.register_for("replication_pad1d")
def rewrite_replication_pad(trace: Trace, operation: OpOverload, x: Tensor, pads: list[int]) -> Tensor:
    return _pad_by_concatenation(
        x, pads, lambda x, dim, edge, size: x.narrow(dim, edge, 1).expand(_get_resized_shape(x, dim, size))
    )


@REWRITES.register_for("convolution", "_convolution")
def rewrite_convolution(
    trace: Trace, operation: OpOverload, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Any:
    """Rewrite a 1-D convolution as explicit padding and an unpadded `convolution`. `_convolution` has more options."""
    stride, padding, dilation, transposed, _, groups = options[:6]
    if x.ndim != 3 or transposed or (not padding[0] and len(options) == 6):
        return NotImplemented
    return torch.conv1d(torch.constant_pad_nd(x, 2 * padding), weight, bias, stride, 0, dilation, groups)


@REWRITES.register_for("sum", "mean", "amax")
def rewrite_reduction(trace: Trace, operation: OpOverload, x: Tensor, dims: Any, *options: Any) -> Any:
    """Rewrite a reduction over several axes as one for each axis. `options` are `keepdim` and perhaps `dtype`."""
    if not isinstance(dims, list | tuple) or len(dims) < 2:
        return NotImplemented
    for dim in sorted((dim % x.ndim for dim in dims), reverse=True):
        x = operation(x, [dim], options[0], **({"dtype": options[1]} if len(options) > 1 else {}))
    return x


@REWRITES.register_for("tril", "triu", "tril_", "triu_")
def rewrite_triangle(trace: Trace, operation: OpOverload, x: Tensor, diagonal: int) -> Tensor:
    """Rewrite `tril` or `triu` as `masked_fill` with a constant mask."""
    mask = ~operation(x.new_ones(x.shape[-2:], dtype=torch.bool), diagonal)
    return x.masked_fill_(mask, 0) if operation._schema.is_mutable else x.masked_fill(mask, 0)


@REWRITES.register_for("index_put_")
def rewrite_index_put(
    trace: Trace, operation: OpOverload, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool
) -> Any:
    """Rewrite the assignment of a constant scalar to `x[indices]` as `masked_fill_`."""
    if values.ndim or accumulate or trace.depends_on_input(values):
        return NotImplemented
    if len(indices) == 1 and indices[0].dtype == torch.bool:
        return x.masked_fill_(indices[0].reshape(*indices[0].shape, *[1] * (x.ndim - indices[0].ndim)), values)
    if any(map(trace.depends_on_input, indices)):
        return NotImplemented
    # With integer indices only, the mask broadcasts along the axes that are not indexed.
    shape = list(x.shape)
    if all(index is None or index.dtype != torch.bool for index in indices):
        shape = [size if dim < len(indices) and indices[dim] is not None else 1 for dim, size in enumerate(shape)]
    mask = x.new_zeros(shape, dtype=torch.bool)
    return x.masked_fill_(operation(mask, indices, mask.new_ones(())), values)


def _is_arange(index: Tensor, size: int) -> bool:
    return index.tolist() == list(range(size))


def _get_common_value(tensor: Tensor) -> int | None:
    """Return the value of all elements of `tensor`, or None unless they have exactly one."""
    values = tensor.unique().tolist()
    return values[0] if len(values) == 1 else None


@REWRITES.register_for("index")
def rewrite_index(trace: Trace, operation: OpOverload, x: Tensor, indices: list[Any]) -> Any:
    """Rewrite integer indexing as `embedding`, `index_select` or `select`."""
    indices_by_dim = {dim: index for dim, index in enumerate(indices) if index is not None}
    first_index, *other_indices = indices_by_dim.values()
    if any(index.dtype == torch.bool for index in indices_by_dim.values()):
        return NotImplemented
    if not trace.depends_on_input(x):
        return torch.embedding(x, first_index % len(x)) if (x.ndim, len(indices)) == (2, 1) else NotImplemented
    if any(trace.depends_on_input(index) or index.ndim != 1 for index in indices_by_dim.values()):
        return NotImplemented
    if not other_indices:
        (dim,) = indices_by_dim
        return x.index_select(dim, first_index.to(x.device) % x.shape[dim])
    step = _get_common_value(other_indices[0])  # The pattern is x[arange(series_count), lengths - 1].
    return x[:, step] if len(indices) == 2 and step is not None and _is_arange(first_index, len(x)) else NotImplemented


@REWRITES.register_for("index_select")
def rewrite_index_select(trace: Trace, operation: OpOverload, x: Tensor, dim: int, index: Tensor) -> Any:
    """Drop an identity permutation. Packing applies one when it sorts series of equal lengths."""
    return x if not trace.depends_on_input(index) and _is_arange(index, x.shape[dim]) else NotImplemented


@REWRITES.register_for("gather")
def rewrite_gather(trace: Trace, operation: OpOverload, x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Any:
    """Rewrite a `gather` of one constant index as `select`."""
    if trace.depends_on_input(index) or list(index.shape) != _get_resized_shape(x, dim % x.ndim, 1):
        return NotImplemented
    common_index = _get_common_value(index)
    return NotImplemented if common_index is None else x.select(dim, common_index).unsqueeze(dim)


@REWRITES.register_for("_pack_padded_sequence")
def rewrite_pack(trace: Trace, operation: OpOverload, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """Rewrite the packing of full-length series as a reshape to [time * series, ...]."""
    if trace.depends_on_input(lengths) or _get_common_value(lengths) != x.shape[batch_first]:
        return NotImplemented
    x = x.transpose(0, 1) if batch_first else x
    return x.flatten(0, 1), torch.full([len(x)], x.shape[1])


@REWRITES.register_for("_pad_packed_sequence")
def rewrite_unpack(
    trace: Trace,
    operation: OpOverload,
    x: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding_value: float,
    total_length: int,
) -> Any:
    """Rewrite the unpacking of equally long series as a reshape."""
    if _get_common_value(batch_sizes) is None or total_length > len(batch_sizes):
        return NotImplemented
    x = x.unflatten(0, (len(batch_sizes), -1))
    return x.transpose(0, 1) if batch_first else x, torch.full([x.shape[1]], len(x))


@REWRITES.register_for(*(f"{name}.data" for name in RNN_OPERATION_NAMES))
def rewrite_packed_rnn(trace: Trace, operation: OpOverload, x: Tensor, batch_sizes: Tensor, *options: Any) -> Any:
    """Rewrite an RNN over packed, equally long series as the time-first, unpacked overload."""
    if _get_common_value(batch_sizes) is None:
        return NotImplemented
    outputs, *states = operation.overloadpacket.input(x.unflatten(0, (len(batch_sizes), -1)), *options, False)
    return outputs.flatten(0, 1), *states


@REWRITES.register_for(*(f"{name}.input" for name in RNN_OPERATION_NAMES))
def rewrite_rnn(trace: Trace, operation: OpOverload, x: Tensor, *options: Any) -> Any:
    """Rewrite the final hidden state of an RNN's last layer as the last step of its outputs.

    The inner call has `dropout=1`, which has no effect in eval mode, and keeps this rewrite from applying again.
    """
    *leading_options, dropout, train, bidirectional, batch_first = options
    if dropout == 1 or train or bidirectional:
        return NotImplemented
    outputs, hidden_state, *cell_state = operation(x, *leading_options, 1.0, False, False, batch_first)
    return outputs, torch.cat([hidden_state[:-1], outputs.select(int(batch_first), -1)[None]]), *cell_state
