"""A traced forward pass that can be replayed on a few changed steps."""

import torch
from torch import Tensor

from fitlight.attribution.backends.protocol import Backend
from fitlight.attribution.engine.scheduler import ModelSize, Scheduler
from fitlight.attribution.executors.traced.graph import Node, TracingError
from fitlight.attribution.executors.traced.layout import (
    Factor,
    Layout,
    ReplayBatch,
    get_roles,
    is_feature_axis,
    make_feature_axis,
)
from fitlight.attribution.executors.traced.rules.plan import Plan, Replay, get_rule
from fitlight.attribution.inference.caller import create_model_error


class Program:
    """The replay of each node that a counterfactual can change, in execution order.

    Args:
        nodes: The graph of a trace, for at least two series and two steps.
        scheduler: Divides the work of the recurrent layers.
        backend: Runs the recurrent layers.

    Raises:
        TracingError: If an operation that depends on the input has no applicable rule, or the output's layout is
            neither [series, time, ...] nor that of the last step.
    """

    def __init__(self, nodes: list[Node], scheduler: Scheduler, backend: Backend) -> None:
        self.input = nodes[0]
        self.output = nodes[-1]
        series_count, step_count, column_count = self.input.shape
        self.plan = plan = Plan(step_count, nodes, scheduler, backend)
        plan.layouts[self.input] = Layout(
            ((Factor("series", series_count),), (Factor("time", step_count),), make_feature_axis(column_count))
        )
        self.replays: dict[Node, Replay] = {}
        for node in nodes[1:]:
            if any(map(plan.is_replayed, node.operands)) and (replay := get_rule(node)(plan, node)):
                self.replays[node] = self._remove_negative_offset(node, replay)
                plan.layouts[node] = self.replays[node].layout
                plan.min_start_step = max(plan.min_start_step, plan.layouts[node].offset)
        if plan.min_start_step >= step_count // 2:
            raise TracingError("it loops over the steps, or reaches back over half of them")
        layout = plan.layouts.get(self.output, Layout(()))
        roles = [get_roles(axis) for axis in layout.axes if not is_feature_axis(axis)]
        has_features_last = all(map(is_feature_axis, layout.axes[len(roles) :]))
        if roles not in ([("last_step",)], [("series",), ("time",)]) or not has_features_last or layout.offset > 0:
            raise TracingError("its output is neither one for each step, nor the last step's")
        self.has_output_per_step = len(roles) == 2
        self._read_output = plan.create_reader(self.output, Layout(layout.axes))
        last_consumers = {operand: node for node in self.replays for operand in node.operands}
        self._operands_to_free = {
            node: [operand for operand in node.operands if last_consumers[operand] is node] for node in self.replays
        }

    def _remove_negative_offset(self, node: Node, replay: Replay) -> Replay:
        """Return `replay` with offset 0 if its result is a delayed series of full length, and otherwise unchanged.

        Each value of such a series then belongs to the step that it was shifted to, not the step that it came from.
        """
        layout = replay.layout
        if layout.offset >= 0 or (Factor("time", self.plan.step_count),) not in layout.axes or layout.has_role("keys"):
            return replay
        self.plan.mark_recorded_read(layout)

        def compute_realigned(batch: ReplayBatch) -> Tensor:
            batch.changed[node] = replay.compute(batch) if replay.compute else batch.changed[node.operands[0]]
            return batch.select_window(node, layout, layout.offset, batch.lag_count)

        return Replay(Layout(layout.axes), compute_realigned)

    @property
    def size(self) -> ModelSize:
        """The memory estimate for one step of one series, from the recorded tensors that are not views."""
        series_count, step_count, _ = self.input.shape
        layouts = self.plan.layouts
        sizes = {node: node.value.numel() // series_count for node in layouts if not node.value._is_view()}
        step_sizes = [size // step_count for node, size in sizes.items() if not layouts[node].has_role("keys")]
        return ModelSize(
            activation_elements=4 * max(step_sizes),
            cached_elements=4 * sum(step_sizes),
            nested_hidden_units=self.plan.recurrent_unit_count,
            attention_cache_elements=self.plan.key_value_width,
            pairwise_elements=sum(
                size // step_count**2 for node, size in sizes.items() if layouts[node].has_role("keys")
            ),
        )

    def propagate_changes(self, batch: ReplayBatch, target: Node) -> None:
        """Compute `batch.changed[target]` from the values in `batch.changed`, freeing each after its last use."""
        changed = batch.changed
        try:
            for node, (_, compute) in self.replays.items():
                if target in changed:
                    return
                if node not in changed and any(operand in changed for operand in node.operands):
                    changed[node] = compute(batch) if compute else changed[node.operands[0]]
                    for operand in self._operands_to_free[node]:
                        changed.pop(operand, None)
        except IndexError as error:
            raise create_model_error(error, "a counterfactual") from error

    def compute_outputs(
        self, series: Tensor, copy_count: int, inputs: Tensor, start_step: int = 0, group_steps: Tensor | None = None
    ) -> Tensor:
        """Return the model's outputs for counterfactual `inputs`, shaped [row, lag, output].

        Args:
            series: [group]: the recorded series that each group of rows changes.
            copy_count: The number of consecutive rows in each group.
            inputs: [row, lag, column]: the inputs from the first changed step on.
            start_step: The first changed step of all rows.
            group_steps: [group]: overrides `start_step`. See `ReplayBatch.group_steps`.
        """
        series = series.to(inputs.device, non_blocking=True)
        group_steps = None if group_steps is None else group_steps.to(inputs.device, non_blocking=True)
        batch = ReplayBatch(series, copy_count, start_step, inputs.shape[1], {self.input: inputs}, group_steps)
        self.propagate_changes(batch, self.output)
        outputs = self._read_output(batch).reshape(*inputs.shape[:2], -1)
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))
