"""Rules for operations that treat each step independently. A replay calls the operation on the changed steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fitlight.attribution.executors.traced.graph import Node, TracingError
from fitlight.attribution.executors.traced.layout import Layout, get_roles, is_feature_axis, make_feature_axis
from fitlight.attribution.executors.traced.rules.plan import RULES, Plan, Replay, check_supported

KEY_AXIS_OPERATIONS = ("_softmax", "_log_softmax", "_safe_softmax", "sum", "amax", "max", "logsumexp")
"""The operations that may act along the keys, as unfused attention does to normalize its weights."""
NOT_CAUSAL_MESSAGE = "its attention is not causal"
MAX_MASKED_SCORE = -1e3
"""An attention score below this has no weight after a softmax."""


@RULES.register_for("pointwise", "floor_divide", "hardswish", "_prelu_kernel", "log_sigmoid", "masked_fill", "_to_copy")
def plan_pointwise(plan: Plan, node: Node) -> Replay:
    layout = plan.broadcast_layouts(node)
    readers = {
        name: plan.create_reader(value, layout) for name, value in node.arguments.items() if isinstance(value, Node)
    }
    return Replay(layout, plan.bind_operation(node, readers))


@RULES.register_for("copy")
def plan_copy(plan: Plan, node: Node) -> Replay:
    """Plan a copy, whose result is `src` with the destination's dtype and shape."""
    layout = plan.broadcast_layouts(node)
    read_source = plan.create_reader(node.arguments["src"], layout)
    return Replay(layout, lambda batch: read_source(batch).to(node.value.dtype).expand(batch.get_shape(layout)))


@RULES.register_for("fill", "zero")
def plan_fill(plan: Plan, node: Node) -> None:
    """Check that the fill value is a constant, which makes the result one too."""
    plan.get_unary_operand(node)


def check_future_masked(plan: Plan, node: Node, is_zero: bool) -> None:
    """Raise `TracingError` unless a constant mask sets the [..., query, key] `node` at all keys after their query.

    The masked values must be 0 if `is_zero`, and otherwise below `MAX_MASKED_SCORE`. It is not enough that the recorded
    values are, since a counterfactual has others.
    """

    def select_future(tensor: Tensor) -> Tensor:
        return tensor.flatten(-2).index_select(-1, future_indices.to(tensor.device))

    def is_masked(result: Node) -> bool:
        return plan.layouts[result].has_role("keys") and any(
            is_masked(operand) if plan.is_replayed(operand) else is_mask(operand.value, result.name)
            for operand in result.operands
        )

    def is_mask(constant: Tensor, operation_name: str) -> bool:
        if constant.shape[-2:] != node.shape[-2:]:
            return False
        future = select_future(constant)
        if operation_name in ("add", "sub"):
            return bool((future.float().abs() > -MAX_MASKED_SCORE).all())
        return bool(not future.any() if operation_name == "mul" else future.all() or not future.any())

    check_supported(node, get_roles(plan.layouts[node].axes[-1]) == ("keys",) and plan.layouts[node].is_time_dim(-2))
    future_indices = torch.ones(node.shape[-2:], device=node.value.device).triu(1).flatten().nonzero()[:, 0]
    future = select_future(node.value)
    if not (is_masked(node) and (future == 0 if is_zero else future < MAX_MASKED_SCORE).all()):
        raise TracingError(NOT_CAUSAL_MESSAGE)


def plan_along_dims(plan: Plan, node: Node, dims: Sequence[int]) -> Replay:
    """Plan a unary operation that combines values along the feature axes `dims`, and keeps or drops those axes."""
    operand, layout = plan.get_unary_operand(node)
    dims = [dim % len(operand.shape) for dim in dims]
    axes = []
    for dim, axis in enumerate(layout.axes):
        if dim not in dims:
            axes.append(axis)
            continue
        if not is_feature_axis(axis):
            check_supported(node, get_roles(axis) == ("keys",) and node.name in KEY_AXIS_OPERATIONS)
            check_future_masked(plan, operand, is_zero=node.name == "sum")
        if len(node.shape) == len(operand.shape):
            axes.append(axis if node.shape[dim] == operand.shape[dim] else make_feature_axis(node.shape[dim]))
    return Replay(Layout(tuple(axes), layout.offset), plan.bind_unary_operation(node))


@RULES.register_for(
    *("_softmax", "_log_softmax", "_safe_softmax", "logsumexp", "amin", "min", "var", "std", "var_mean", "std_mean"),
    *("prod", "any", "all", "argmax", "argmin", "linalg_vector_norm", "nansum", "glu", "index_select", "flip"),
    *("sort", "topk", "cummin"),
)
def plan_along_dim_argument(plan: Plan, node: Node) -> Replay:
    """Plan an operation along the axes in its argument `dim` or `dims`. Without one it would act on all axes."""
    dims = node.arguments.get("dim", node.arguments.get("dims", []))
    check_supported(node, dims not in (None, []))
    return plan_along_dims(plan, node, [dims] if isinstance(dims, int) else dims)


@RULES.register_for("linear")
def plan_linear(plan: Plan, node: Node) -> Replay:
    return plan_along_dims(plan, node, [-1])


@RULES.register_for("layer_norm", "rms_norm", "native_layer_norm")
def plan_layer_norm(plan: Plan, node: Node) -> Replay:
    return plan_along_dims(plan, node, range(-len(node.arguments["normalized_shape"]), 0))


@RULES.register_for("batch_norm")
def plan_batch_norm(plan: Plan, node: Node) -> Replay:
    check_supported(node, not node.arguments["training"])
    return plan_along_dims(plan, node, [1])


@RULES.register_for("embedding")
def plan_embedding(plan: Plan, node: Node) -> Replay:
    check_supported(node, not plan.is_replayed(node.arguments["weight"]))
    index_layout = plan.layouts[node.arguments["indices"]]
    layout = Layout((*index_layout.axes, make_feature_axis(node.shape[-1])), index_layout.offset)
    return Replay(layout, plan.bind_unary_operation(node))
