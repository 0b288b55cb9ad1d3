"""Rules for attention, fused or as two matrix products: changed queries attend to recorded and changed keys.

Here changed tensors are grouped as [group, head, copy, lag, ...], and recorded ones are [group, head, step, ...], so
that all copies of a series share one product with its recorded steps.
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from fitlight.attribution.executors.traced.graph import Node, TracingError
from fitlight.attribution.executors.traced.layout import (
    Factor,
    Layout,
    ReplayBatch,
    get_roles,
    is_feature_axis,
    make_feature_axis,
    narrow_clamped,
)
from fitlight.attribution.executors.traced.rules.plan import RULES, Plan, Replay, check_supported
from fitlight.attribution.executors.traced.rules.stepwise import (
    MAX_MASKED_SCORE,
    NOT_CAUSAL_MESSAGE,
    check_future_masked,
    plan_along_dims,
)


def _group_rows(batch: ReplayBatch, changed: Tensor) -> Tensor:
    """Return [row, ..., lag, width] `changed` as [group, head, copy, lag, width]."""
    return changed.reshape(len(batch.series), batch.copy_count, -1, *changed.shape[-2:]).transpose(1, 2)


def _ungroup_rows(batch: ReplayBatch, grouped: Tensor, layout: Layout) -> Tensor:
    """Return [group, head, copy, lag, width] `grouped` as changed values with `layout`."""
    return grouped.transpose(1, 2).reshape(batch.get_shape(layout))


@dataclass(frozen=True)
class AttentionCache:
    """The keys or the values of one attention operation."""

    node: Node
    offset: int
    is_transposed: bool
    """Whether time is the last axis of `node`, rather than the second to last."""
    recorded: Tensor
    """[series, head, step, width]."""

    def get_changed(self, batch: ReplayBatch) -> Tensor:
        """Return the changed steps, shaped [group, head, copy, lag, width]."""
        changed = batch.changed[self.node]
        return _group_rows(batch, changed.mT if self.is_transposed else changed)

    def select_past(self, batch: ReplayBatch) -> Tensor:
        """Return the recorded steps before `batch.start_step`, shaped [group, head, step, width]."""
        return narrow_clamped(self.recorded, 2, 0, batch.start_step - self.offset).index_select(0, batch.series)

    def compute_scores(self, batch: ReplayBatch, queries: Tensor, /) -> Tensor:
        """Return the dot products of grouped `queries` with these keys, shaped [group, head, copy, lag, key]."""
        keys = self.get_changed(batch)
        past_scores = (queries.flatten(2, 3) @ self.select_past(batch).mT).unflatten(2, queries.shape[2:4])
        changed_scores = (queries * keys).sum(-1, keepdim=True) if batch.lag_count == 1 else queries @ keys.mT
        return torch.cat([past_scores, changed_scores], -1)

    def compute_weighted_sum(self, batch: ReplayBatch, weights: Tensor, /) -> Tensor:
        """Return the sum of these values by grouped `weights`, shaped [group, head, copy, lag, width]."""
        values = self.get_changed(batch)
        past_weights, changed_weights = weights.split([weights.shape[-1] - batch.lag_count, batch.lag_count], -1)
        past_sum = (past_weights.flatten(2, 3) @ self.select_past(batch)).unflatten(2, weights.shape[2:4])
        return (
            past_sum.addcmul_(changed_weights, values) if batch.lag_count == 1 else past_sum + changed_weights @ values
        )


def _get_operand_layout(plan: Plan, node: Node, operand: Node, time_dim: int) -> Layout:
    """Return the layout of `operand`, which must have series outermost, then any heads, and time on `time_dim`."""
    check_supported(node, plan.is_replayed(operand) and len(operand.shape) == len(node.shape) <= 4)
    layout = plan.layouts[operand]
    outer_roles = [role for axis in layout.axes[:-2] for role in get_roles(axis)]
    check_supported(
        node, outer_roles[:1] == ["series"] and set(outer_roles[1:]) <= {"feature"} and layout.is_time_dim(time_dim)
    )
    return layout


def _create_cache(plan: Plan, node: Node, operand: Node, offset: int, is_transposed: bool = False) -> AttentionCache:
    """Return the cache of `operand`, the keys or values of `node`. They must have the queries' length and `offset`."""
    layout = _get_operand_layout(plan, node, operand, -1 if is_transposed else -2)
    recorded = operand.value.mT if is_transposed else operand.value
    check_supported(
        node, layout.offset == offset and recorded.shape[-2] == node.shape[-2] and not layout.has_role("keys")
    )
    if recorded.shape[-2] + offset < plan.step_count:
        raise TracingError("its attention leaves out the last steps")
    series_count = next(factor.size for axis in layout.axes for factor in axis)
    plan.is_stepwise = False
    plan.needs_common_start = True
    plan.key_value_width += prod(recorded.shape[:-2]) // series_count * recorded.shape[-1]
    return AttentionCache(operand, offset, is_transposed, recorded.reshape(series_count, -1, *recorded.shape[-2:]))


@RULES.register_for("scaled_dot_product_attention")
def plan_fused_attention(plan: Plan, node: Node) -> Replay:
    """Plan causal `scaled_dot_product_attention` with a constant mask, no dropout and no grouped queries."""
    arguments = node.arguments
    query = arguments["query"]
    query_layout = _get_operand_layout(plan, node, query, -2)
    keys = _create_cache(plan, node, arguments["key"], query_layout.offset)
    values = _create_cache(plan, node, arguments["value"], query_layout.offset)
    check_supported(
        node, not (arguments["dropout_p"] or arguments["enable_gqa"] or plan.is_replayed(arguments["attn_mask"]))
    )
    bias = _compute_bias(arguments["attn_mask"], arguments["is_causal"], query.value)
    score_layout = query_layout.replace_axis(len(node.shape) - 1, (Factor("keys", node.shape[-2]),))
    layout = query_layout.replace_axis(len(node.shape) - 1, make_feature_axis(node.shape[-1]))
    scale = query.shape[-1] ** -0.5 if arguments["scale"] is None else arguments["scale"]

    def compute_attention(batch: ReplayBatch) -> Tensor:
        scores = keys.compute_scores(batch, _group_rows(batch, batch.changed[query] * scale))
        if bias is not None:
            group_bias = batch.select_recorded(bias, score_layout, per_copy=False)
            scores += group_bias.reshape(len(batch.series), -1, 1, *group_bias.shape[-2:])
        elif batch.lag_count > 1:
            scores += torch.full_like(scores[0, 0, 0], -torch.inf).triu(scores.shape[-1] - batch.lag_count + 1)
        return _ungroup_rows(batch, values.compute_weighted_sum(batch, scores.softmax(-1)), layout)

    return Replay(layout, compute_attention)


def _compute_bias(mask: Node | None, is_causal: bool, query: Tensor) -> Tensor | None:
    """Return the additive form of `mask`, shaped [series, ..., query, key], or None if it is just the causal mask.

    Raises:
        TracingError: If any query can attend to a later key.
    """
    if mask is None and is_causal:
        return None
    if mask is None:
        raise TracingError(NOT_CAUSAL_MESSAGE)
    bias = mask.value
    bias = torch.zeros_like(bias, dtype=query.dtype).where(bias, -torch.inf) if bias.dtype == torch.bool else bias
    bias = bias.expand(*bias.shape[:-2], query.shape[-2], query.shape[-2])
    # A query whose keys are all masked by the same finite number attends to all of them, the later ones included.
    is_visible = bias >= MAX_MASKED_SCORE
    if is_visible.triu(1).any() or not is_visible.any(-1).all():
        raise TracingError(NOT_CAUSAL_MESSAGE)
    return bias.expand(*query.shape[:-1], -1) if bias.tril().any() else None


@RULES.register_for("matmul")
def plan_matmul(plan: Plan, node: Node) -> Replay:
    """Plan a matrix product: one within each step, or either of the two products of unfused attention."""
    left, right = node.operands
    if not plan.is_replayed(right) and len(right.shape) < 3:
        return plan_along_dims(plan, node, [-1])
    check_supported(node, min(len(left.shape), len(right.shape)) >= 2)
    matrix_axes = [
        axis for operand in filter(plan.is_replayed, node.operands) for axis in plan.layouts[operand].axes[-2:]
    ]
    if all(map(is_feature_axis, matrix_axes)):
        layout = plan.broadcast_layouts(node, feature_dims=[-2, -1])
        readers = {name: plan.create_reader(operand, layout) for name, operand in node.arguments.items()}
        return Replay(layout, plan.bind_operation(node, readers))
    if not plan.is_replayed(right) and prod(right.shape[:-2]) == 1 and len(left.shape) == len(node.shape):
        return plan_along_dims(plan, node, [-1])
    left_layout = _get_operand_layout(plan, node, left, -2)
    check_supported(node, left.shape[:-1] == node.shape[:-1])
    if left_layout.has_role("keys"):  # weights @ values
        check_future_masked(plan, left, is_zero=True)
        multiply = _create_cache(plan, node, right, left_layout.offset).compute_weighted_sum
        last_axis = make_feature_axis(node.shape[-1])
    else:  # queries @ keys.mT
        multiply = _create_cache(plan, node, right, left_layout.offset, is_transposed=True).compute_scores
        last_axis = (Factor("keys", node.shape[-1]),)
    layout = left_layout.replace_axis(len(node.shape) - 1, last_axis)
    return Replay(
        layout, lambda batch: _ungroup_rows(batch, multiply(batch, _group_rows(batch, batch.changed[left])), layout)
    )
