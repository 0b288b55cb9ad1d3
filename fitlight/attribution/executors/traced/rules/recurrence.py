"""The rule for a GRU, LSTM or RNN, which continues from its recorded state."""

from functools import cache

import torch
from torch import Tensor, nn

from fitlight.attribution.executors.recurrent import RecurrentPass, UnpackedWeights
from fitlight.attribution.executors.traced.graph import Node, TracingError
from fitlight.attribution.executors.traced.layout import ReplayBatch, get_roles, make_feature_axis
from fitlight.attribution.executors.traced.rules.plan import RULES, Plan, Replay
from fitlight.attribution.inference.dispatch import RNN_OPERATION_NAMES, flatten_arguments
from fitlight.attribution.wrappers.recurrent import Recurrent


def get_initial_state(node: Node) -> list[Tensor]:
    """Return the h_0 of an RNN's `node`, and the c_0 of an LSTM's, each shaped [layer, series, width]."""
    return [part.value for part in flatten_arguments([node.arguments["hx"]])]


def build_rnn_module(node: Node) -> nn.RNNBase:
    """Return a batch-first module in eval mode that shares the weights of an RNN's `node`."""
    weights = [weight.value for weight in node.arguments["params"]]
    state = get_initial_state(node)
    hidden_size = state[-1].shape[2]
    module: nn.RNNBase = nn.RNNBase.__new__({"gru": nn.GRU, "lstm": nn.LSTM}.get(node.name, nn.RNN))
    nn.RNNBase.__init__(
        module,
        mode=node.name.upper(),
        input_size=weights[0].shape[1],
        hidden_size=hidden_size,
        num_layers=node.arguments["num_layers"],
        bias=node.arguments["has_biases"],
        batch_first=True,
        proj_size=state[0].shape[2] if state[0].shape[2] != hidden_size else 0,
        device="meta",
    )
    for (name, _), weight in zip(list(module.named_parameters()), weights, strict=True):
        setattr(module, name, nn.Parameter(weight.detach(), requires_grad=False))
    return module.eval()


@RULES.register_for(*RNN_OPERATION_NAMES)
def plan_rnn(plan: Plan, node: Node) -> Replay:
    """Plan the outputs of a unidirectional RNN over the time axis, which a `RecurrentPass` computes."""
    if node.arguments["bidirectional"]:
        raise TracingError("its recurrent network is bidirectional")
    if node.result_index or "batch_first" not in node.arguments:
        raise TracingError("it reads a final state other than the last layer's hidden one, or packs unequal series")
    operand, layout = plan.get_unary_operand(node)
    series_dim = 0 if node.arguments["batch_first"] else 1
    if get_roles(layout.axes[series_dim]) != ("series",) or not layout.is_time_dim(1 - series_dim):
        raise TracingError("its recurrent network does not run along the steps of each series")
    plan.recurrent_unit_count += get_initial_state(node)[-1].shape[2]

    @cache
    def get_recurrent_pass() -> RecurrentPass:
        inputs = operand.value.transpose(0, series_dim)
        columns = torch.arange(inputs.shape[2], device=inputs.device)
        state = [part.transpose(0, 1) for part in get_initial_state(node)]
        with torch.no_grad():
            weights = UnpackedWeights(Recurrent(build_rnn_module(node), nn.Identity()), columns, plan.backend)
            return RecurrentPass(weights, inputs, plan.scheduler, (state[0], state[-1]))

    def run_changed_steps(batch: ReplayBatch) -> Tensor:
        recurrent_pass = get_recurrent_pass()
        inputs = batch.changed[operand].transpose(0, series_dim)
        series = batch.series.cpu()
        steps = torch.full_like(series, batch.start_step) if batch.group_steps is None else batch.group_steps.cpu()
        steps = (steps - layout.offset).clamp(0, recurrent_pass.inputs.shape[1] - 1)
        if batch.lag_count > 1 or torch.is_grad_enabled():
            outputs = recurrent_pass.run_from_step(
                series.repeat_interleave(batch.copy_count), steps.repeat_interleave(batch.copy_count), inputs
            )
        else:
            outputs = recurrent_pass.evaluate_step(series, steps, inputs.reshape(len(series), batch.copy_count, -1))
        return outputs.reshape(*inputs.shape[:2], -1).transpose(0, series_dim)

    return Replay(layout.replace_axis(2, make_feature_axis(node.shape[2])), run_changed_steps)
