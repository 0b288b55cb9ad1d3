"""Rules for operations that only move data. Slicing or shifting along time changes the layout's offset."""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from fitlight.attribution.executors.traced.graph import Node, TracingError
from fitlight.attribution.executors.traced.layout import (
    Axis,
    Factor,
    Layout,
    ReplayBatch,
    is_feature_axis,
    make_feature_axis,
    merge_feature_factors,
    narrow_clamped,
)
from fitlight.attribution.executors.traced.rules.plan import RULES, Plan, Reader, Replay, check_supported
from fitlight.attribution.executors.traced.rules.stepwise import plan_along_dim_argument, plan_along_dims

MAX_INITIAL_STEPS = 16
"""A slice that ends within this many steps, and in the first half of the series, is taken to be fixed at the start."""


@RULES.register_for("alias", "detach", "clone")
def plan_identity(plan: Plan, node: Node) -> Replay:
    return Replay(plan.get_unary_operand(node)[1], None)


@RULES.register_for("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def plan_reshape(plan: Plan, node: Node) -> Replay:
    """Plan a reshape by assigning the operand's factors to the new axes in order. Only feature factors can be split."""
    operand, operand_layout = plan.get_unary_operand(node)
    check_supported(node, node.value.dtype == operand.value.dtype)
    factors = list(merge_feature_factors(factor for axis in operand_layout.axes for factor in axis))
    axes: list[Axis] = []
    for remaining_size in node.shape:
        axis: list[Factor] = []
        while remaining_size > 1:
            role, factor_size = factors.pop(0)
            if role == "feature" and factor_size > remaining_size and factor_size % remaining_size == 0:
                factors.insert(0, Factor(role, factor_size // remaining_size))
                factor_size = remaining_size
            check_supported(node, remaining_size % factor_size == 0)
            axis.append(Factor(role, factor_size))
            remaining_size //= factor_size
        axes.append(tuple(axis))
    layout = Layout(tuple(axes), operand_layout.offset)
    if layout == operand_layout:
        return Replay(layout, None)
    return Replay(layout, lambda batch: batch.changed[operand].reshape(batch.get_shape(layout)))


@RULES.register_for("permute", "transpose", "t")
def plan_permute(plan: Plan, node: Node) -> Replay:
    operand, operand_layout = plan.get_unary_operand(node)
    order = list(node.arguments.get("dims", range(len(node.shape))))
    if node.name != "permute":
        first_dim = node.arguments.get("dim0", 0)
        second_dim = node.arguments.get("dim1", -1)
        order[first_dim], order[second_dim] = order[second_dim], order[first_dim]
    layout = Layout(tuple(operand_layout.axes[dim] for dim in order), operand_layout.offset)
    return Replay(layout, lambda batch: batch.changed[operand].permute(order))


@RULES.register_for("expand", "repeat")
def plan_expand(plan: Plan, node: Node) -> Replay:
    """Plan an `expand` or a `repeat` that enlarges only feature axes or new leading axes."""
    operand, operand_layout = plan.get_unary_operand(node)
    new_dim_count = len(node.shape) - len(operand.shape)
    axes = [make_feature_axis(size) for size in node.shape[:new_dim_count]]
    for axis, old_size, new_size in zip(operand_layout.axes, operand.shape, node.shape[new_dim_count:], strict=True):
        check_supported(node, old_size == new_size or is_feature_axis(axis))
        axes.append(axis if old_size == new_size else make_feature_axis(new_size))
    layout = Layout(tuple(axes), operand_layout.offset)
    if node.name == "repeat":
        return Replay(layout, plan.bind_unary_operation(node))
    return Replay(layout, lambda batch: batch.changed[operand].expand(batch.get_shape(layout)))


def plan_last_step(layout: Layout, read_values: Reader, keepdim: bool) -> Replay:
    """Plan the selection of the last step. Each changed step is the last of its prefix, so lags become rows.

    Args:
        layout: The layout before the selection.
        read_values: Returns the values at each changed step, with `layout`.
        keepdim: Whether the time axis remains, with size 1.
    """
    time_dim = layout.find_dim("time")
    series_dim = layout.find_dim("series")
    if layout.has_role("keys"):
        raise TracingError("it picks one step of its attention's weights")
    merged_dim = series_dim - 1 if time_dim < series_dim else series_dim
    layout = layout.replace_axis(series_dim, (Factor("last_step", layout.axes[series_dim][0].size),))

    def merge_lags_into_rows(batch: ReplayBatch) -> Tensor:
        values = read_values(batch).movedim(time_dim, merged_dim + 1).flatten(merged_dim, merged_dim + 1)
        return values.unsqueeze(time_dim) if keepdim else values

    kept_axes = [make_feature_axis(1)] if keepdim else []
    return Replay(layout.replace_axis(time_dim, *kept_axes, offset=0), merge_lags_into_rows)


@RULES.register_for("slice", "select")
def plan_slice(plan: Plan, node: Node) -> Replay | None:
    """Plan a slice. Along time it is the initial steps (a constant), a shift, or one step relative to the last."""
    operand, layout = plan.get_unary_operand(node)
    dim = node.arguments["dim"] % len(operand.shape)
    start = node.arguments.get("index", node.arguments.get("start")) or 0
    if node.shape == operand.shape and (start >= 0 or is_feature_axis(layout.axes[dim])):
        return Replay(layout, None)
    if not layout.is_time_dim(dim):
        return plan_along_dims(plan, node, [dim])
    count = node.shape[dim] if node.name == "slice" else 1
    if node.arguments.get("step", 1) != 1 or not count or (start < 0 and count > 1):
        raise TracingError("it reads a window of its last steps, or only some steps")
    first_step = start % operand.shape[dim] + layout.offset
    if start >= 0 and first_step + count <= min(MAX_INITIAL_STEPS, plan.step_count // 2):
        plan.min_start_step = max(plan.min_start_step, first_step + count)
        return None
    if count > 1:
        plan.is_stepwise = False
        return Replay(layout.replace_axis(dim, (Factor("time", count),), offset=first_step), None)
    delay = plan.step_count - 1 - first_step
    if delay < 0:
        raise TracingError("a step's values depend on whether more steps follow")
    plan.min_start_step = max(plan.min_start_step, delay + layout.offset)
    read_delayed = plan.create_reader(operand, replace(layout, offset=layout.offset + delay))
    return plan_last_step(layout, read_delayed, keepdim=node.name == "slice")


@RULES.register_for("roll")
def plan_roll(plan: Plan, node: Node) -> Replay:
    """Plan a roll along time as a shift. The last steps wrap around to the front, and must not be read there."""
    layout = plan.get_unary_operand(node)[1]
    dims = node.arguments["dims"]
    if len(dims) != 1 or not layout.is_time_dim(dims[0]):
        return plan_along_dim_argument(plan, node)  # type: ignore[return-value]
    (shift,) = node.arguments["shifts"]
    if shift < 0 or _reads_initial_steps(plan, node, dims[0] % len(node.shape), shift):
        raise TracingError("its `roll` wraps the last steps around to the first")
    plan.is_stepwise = False
    return Replay(replace(layout, offset=layout.offset - shift), None)


def _reads_initial_steps(plan: Plan, node: Node, dim: int, count: int) -> bool:
    """Return whether an operation reads, rather than overwrites, the first `count` values of `node` along `dim`."""
    for consumer in plan.nodes:
        if node not in consumer.operands:
            continue
        if consumer.name in ("fill", "zero", "copy") and node not in consumer.operands[1:]:
            continue
        if consumer.name not in ("slice", "select", "alias"):
            return True
        start = consumer.arguments.get("index", consumer.arguments.get("start")) or 0
        skips_steps = consumer.arguments.get("dim", dim) % len(node.shape) == dim and start >= count
        if not skips_steps and _reads_initial_steps(plan, consumer, dim, node.shape[dim]):
            return True
    return False


@RULES.register_for("cat")
def plan_cat(plan: Plan, node: Node) -> Replay:
    dim = node.arguments["dim"] % len(node.shape)
    if any(plan.layouts[operand].is_time_dim(dim) for operand in node.operands if plan.is_replayed(operand)):
        return _plan_cat_along_time(plan, node, dim)
    layout = plan.broadcast_layouts(node, feature_dims=[dim - len(node.shape)])
    read_operands = plan.create_reader(node.operands, layout)
    return Replay(layout, lambda batch: torch.cat(read_operands(batch), dim))


def _plan_cat_along_time(plan: Plan, node: Node, dim: int) -> Replay:
    """Plan a concatenation along the time axis `dim`. The result's offset is the largest that any piece requires."""
    boundaries = [0, *accumulate(operand.shape[dim] for operand in node.operands)]
    pieces = list(zip(node.operands, boundaries, boundaries[1:], strict=False))
    replayed_pieces = [(operand, start, end) for operand, start, end in pieces if plan.is_replayed(operand)]
    layouts = [plan.layouts[operand] for operand, _, _ in replayed_pieces]
    for layout in layouts:
        check_supported(
            node, layout.has_role("time") and not layout.has_role("keys") and layout.find_dim("time") == dim
        )
    offset = max(plan.layouts[operand].offset - start for operand, start, _ in replayed_pieces)
    if replayed_pieces[-1][2] < boundaries[-1] and replayed_pieces[-1][2] + offset < plan.step_count:
        raise TracingError("a step's values depend on whether more steps follow")
    result_layout = layouts[0].replace_axis(dim, (Factor("time", node.shape[dim]),), offset=offset)
    plan.is_stepwise = False
    operand, start, end = replayed_pieces[0]
    if len(replayed_pieces) == 1 and start + offset <= plan.min_start_step and end + offset >= plan.step_count:
        # The other pieces are padding: this one holds every step that a replay can change.
        return Replay(result_layout, lambda batch: batch.changed[operand].to(node.value.dtype))
    plan.needs_common_start = True

    def concatenate_changed_steps(batch: ReplayBatch) -> Tensor:
        batch_start = min(batch.start_step - offset, boundaries[-1] - 1)
        windows = []
        for piece, piece_start, piece_end in pieces:
            overlap_start = max(piece_start, batch_start)
            count = min(piece_end, batch_start + batch.lag_count) - overlap_start
            if count > 0 and piece in plan.layouts:
                first_lag = overlap_start - piece_start + plan.layouts[piece].offset - batch.start_step
                windows.append(batch.select_window(piece, plan.layouts[piece], first_lag, count))
            elif count > 0:
                first_lag = overlap_start + offset - batch.start_step
                windows.append(batch.select_recorded(node.value, result_layout, first_lag, count))
        return narrow_clamped(torch.cat(windows, dim) if len(windows) > 1 else windows[0], dim, 0, batch.lag_count)

    return Replay(result_layout, concatenate_changed_steps)
