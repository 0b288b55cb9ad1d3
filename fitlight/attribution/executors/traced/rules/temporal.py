"""Rules for convolutions, rolling windows and cumulative reductions, which combine recorded and changed steps."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fitlight.attribution.executors.traced.graph import Node, TracingError
from fitlight.attribution.executors.traced.layout import (
    Factor,
    Layout,
    ReplayBatch,
    get_roles,
    is_feature_axis,
    make_feature_axis,
)
from fitlight.attribution.executors.traced.rules.plan import RULES, Plan, Reader, Replay, check_supported
from fitlight.attribution.executors.traced.rules.shapes import plan_last_step
from fitlight.attribution.executors.traced.rules.stepwise import plan_along_dim_argument, plan_along_dims

SCANS: dict[str, tuple[Callable[[Tensor, int], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    **dict.fromkeys(("cumsum", "sum", "mean"), (torch.cumsum, torch.add)),
    **dict.fromkeys(("cummax", "amax", "max"), (lambda x, dim: x.cummax(dim).values, torch.maximum)),
    "cumprod": (torch.cumprod, torch.mul),
    "logcumsumexp": (torch.logcumsumexp, torch.logaddexp),
}
"""By operation name: its cumulative form along an axis, and the binary operation that combines two partial results."""


def _plan_sliding_layout(plan: Plan, node: Node, dim: int, stride: int) -> Layout:
    """Return the layout after an unpadded window slides along the time axis `dim`, aligned with its last step."""
    operand, layout = plan.get_unary_operand(node)
    if stride != 1 or node.shape[dim] < 2 or layout.has_role("keys"):
        raise TracingError(f"its `{node.name}` does not give a value for every step")
    plan.mark_recorded_read(layout)
    lookback = operand.shape[dim] - node.shape[dim]
    return layout.replace_axis(dim, (Factor("time", node.shape[dim]),), offset=layout.offset + lookback)


@RULES.register_for("convolution")
def plan_convolution(plan: Plan, node: Node) -> Replay:
    """Plan a convolution along time as its recorded output plus the convolution of the change in its input."""
    operand, input_layout = plan.get_unary_operand(node)
    if not input_layout.is_time_dim(-1):
        return plan_along_dims(plan, node, range(1, len(node.shape)))
    check_supported(
        node, len(node.shape) == 3 and not node.arguments["transposed"] and is_feature_axis(input_layout.axes[1])
    )
    layout = _plan_sliding_layout(plan, node, 2, node.arguments["stride"][0])
    layout = layout.replace_axis(1, make_feature_axis(node.shape[1]))
    weight = node.arguments["weight"].value.detach()
    last_tap = weight[..., -1].T.contiguous()
    (dilation,) = node.arguments["dilation"]
    groups = node.arguments["groups"]
    is_series_first = get_roles(input_layout.axes[0]) == ("series",)

    def convolve_changes(batch: ReplayBatch) -> Tensor:
        changed = batch.changed[operand]
        if batch.lag_count == groups == 1 and is_series_first:
            # Only the last tap reads the changed step. The other taps' sum is shared by all copies of a series.
            recorded_input = batch.select_recorded(operand.value, input_layout, per_copy=False)[..., 0]
            recorded_output = batch.select_recorded(node.value, layout, per_copy=False)[..., 0]
            outputs = (changed[..., 0] @ last_tap).unflatten(0, (len(recorded_input), -1))
            outputs.add_(recorded_output.addmm(recorded_input, last_tap, alpha=-1)[:, None])
            return outputs.flatten(0, 1)[..., None]
        tap_count = min(weight.shape[2], (batch.lag_count - 1) // dilation + 1)
        delta = F.pad(changed - batch.select_recorded(operand.value, input_layout), ((tap_count - 1) * dilation, 0))
        return batch.select_recorded(node.value, layout) + F.conv1d(
            delta, weight[..., -tap_count:], dilation=dilation, groups=groups
        )

    return Replay(layout, convolve_changes)


@RULES.register_for("avg_pool1d", "max_pool1d", "unfold")
def plan_rolling_window(plan: Plan, node: Node) -> Replay:
    """Plan a rolling window along time, which is applied to the changed steps and the recorded ones before them."""
    operand, input_layout = plan.get_unary_operand(node)
    dim = node.arguments.get("dimension", -1) % len(operand.shape)
    check_supported(node, input_layout.is_time_dim(dim) and not any(node.arguments.get("padding", [])))
    stride = node.arguments.get("step") or (node.arguments["stride"] or node.arguments["kernel_size"])[0]
    layout = _plan_sliding_layout(plan, node, dim, stride)
    lookback = layout.offset - input_layout.offset
    plan.needs_common_start = True
    if node.name == "unfold":
        layout = Layout((*layout.axes, make_feature_axis(node.shape[-1])), layout.offset)
    readers = {"self": lambda batch: batch.select_window(operand, input_layout, -lookback, lookback + batch.lag_count)}
    return Replay(layout, plan.bind_operation(node, readers))


def _find_time_dim(node: Node, layout: Layout) -> int | None:
    """Return the non-negative `dim` argument of `node` if it is the time axis of `layout`, and otherwise None."""
    dim = node.arguments.get("dim")
    dim = dim[0] if isinstance(dim, list) and len(dim) == 1 else dim
    return dim % len(layout.axes) if isinstance(dim, int) and layout.is_time_dim(dim) else None


def _create_scan_reader(plan: Plan, node: Node, dim: int) -> Reader:
    """Return a reader of the cumulative form of `node` along the time axis `dim`, continued from the recorded steps."""
    operand, layout = plan.get_unary_operand(node)
    # The second result of `max` and `cummax` holds indices, which cannot be continued.
    check_supported(node, not node.result_index and not layout.has_role("keys"))
    plan.is_stepwise = False
    plan.needs_common_start = True
    scan, combine = SCANS[node.name]
    recorded_totals = scan(operand.value.to(node.value.dtype), dim)

    def continue_scan(batch: ReplayBatch) -> Tensor:
        totals = scan(batch.changed[operand].to(recorded_totals.dtype), dim)
        has_past = batch.start_step > layout.offset
        return combine(batch.select_recorded(recorded_totals, layout, -1, 1), totals) if has_past else totals

    return continue_scan


@RULES.register_for("cumsum", "cummax", "cumprod", "logcumsumexp")
def plan_scan(plan: Plan, node: Node) -> Replay | None:
    layout = plan.get_unary_operand(node)[1]
    dim = _find_time_dim(node, layout)
    return plan_along_dim_argument(plan, node) if dim is None else Replay(layout, _create_scan_reader(plan, node, dim))


@RULES.register_for("sum", "mean", "amax", "max")
def plan_reduction(plan: Plan, node: Node) -> Replay | None:
    """Plan a reduction. One over time must include the last step, and is the last step of its cumulative form."""
    operand, layout = plan.get_unary_operand(node)
    dim = _find_time_dim(node, layout)
    if dim is None:
        return plan_along_dim_argument(plan, node)
    check_supported(node, operand.shape[dim] + layout.offset == plan.step_count)
    read_totals = _create_scan_reader(plan, node, dim)

    def read_means(batch: ReplayBatch) -> Tensor:
        counts = torch.arange(batch.lag_count, device=node.value.device) + batch.start_step - layout.offset + 1
        return read_totals(batch) / counts.view(-1, *[1] * (len(operand.shape) - dim - 1))

    return plan_last_step(
        layout, read_means if node.name == "mean" else read_totals, keepdim=len(node.shape) == len(operand.shape)
    )
