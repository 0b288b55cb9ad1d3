"""DeepLift's rescale rule, for activations in modules, functions and recurrent cells, and its rule for products."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fitlight.attribution.backends.gates import CELLS, PART_COUNT
from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.inference.dispatch import RNN_OPERATION_NAMES
from fitlight.attribution.methods.gradients import GradientMethod, PredictionSum
from fitlight.core.errors import NotApplicableError

ACTIVATION_NAMES = {
    *("relu", "relu6", "leaky_relu", "prelu", "_prelu_kernel", "threshold", "_threshold", "elu", "selu", "celu"),
    *("gelu", "silu", "mish", "softplus", "softsign", "sigmoid", "log_sigmoid", "tanh", "hardtanh", "hardsigmoid"),
    *("hardswish", "exp", "log", "log1p", "logit", "sqrt", "square", "abs", "clamp", "clamp_min", "clamp_max"),
}
MIN_INPUT_DELTA = 1e-6
"""Below this input difference, a secant slope is dominated by rounding, so the gradient is used instead."""
COMPLETENESS_TOLERANCE = 1e-3
"""The allowed completeness error besides rounding, relative to the largest change of the prediction."""


class RescaleMode(TorchFunctionMode):
    """A mode that records each activation on the baseline, then makes its gradient the secant slope in a second run."""

    def __init__(self, unrolls_rnn: bool) -> None:
        super().__init__()
        self.unrolls_rnn = unrolls_rnn
        """Whether a fused RNN is replaced by its cell formulas, and products have their rule."""
        self.records: list[tuple[Tensor, Tensor]] = []
        self.baseline_records: Iterator[tuple[Tensor, Tensor]] | None = None
        """None during the baseline run. In the second run, an iterator over `records`."""
        self.has_rnn = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        full_name = getattr(func, "__name__", "").partition(".")[0]
        name = full_name.removesuffix("_")
        self.has_rnn |= name in RNN_OPERATION_NAMES
        x, *other_args = args or [None]
        if not isinstance(x, Tensor) or not x.requires_grad:
            return func(*args, **kwargs)
        if self.unrolls_rnn and name in RNN_OPERATION_NAMES and _is_unrollable(*other_args):
            with self:
                return _unroll_rnn(name, x, *other_args)
        if self.unrolls_rnn and full_name in ("mul", "__mul__") and getattr(args[-1], "requires_grad", False):
            return self._rescale_product(*args)
        if name in ACTIVATION_NAMES:
            result = self._rescale_activation(x, lambda x: func(x.clone(), *other_args, **kwargs))
            return x.copy_(result) if kwargs.get("inplace") or full_name != name else result
        if name in ("softmax", "_softmax", "log_softmax", "_log_softmax", "logsumexp"):
            return self._rescale_softmax(name, x, *other_args, **kwargs)
        if name == "max_pool1d":
            pool_kwargs = {key: value for key, value in kwargs.items() if key != "return_indices"}
            return self._rescale_max_pool(x, *F.max_pool1d_with_indices(x, *other_args, **pool_kwargs))
        return func(*args, **kwargs)

    def _rescale_activation(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `activation(x)`. In the second run, its gradient is the secant slope from the baseline."""
        y = activation(x)
        if self.baseline_records is None:
            self.records.append((x.detach().clone(), y.detach().clone()))
            return y
        baseline_x, baseline_y = next(self.baseline_records)
        delta = x.detach() - baseline_x
        has_changed = delta.abs() > MIN_INPUT_DELTA * baseline_x.abs().clamp(max=1)
        slope = (y.detach() - baseline_y) / delta.where(has_changed, 1)
        return (y.detach() + slope * (x - x.detach())).where(has_changed & slope.isfinite(), y)

    def _rescale_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left * right`. In the second run, each factor's gradient is the other's mean over both runs.

        That gives each factor its Shapley value, so the two contributions sum to the change of the product.
        """
        if self.baseline_records is None:
            self.records.append((left.detach().clone(), right.detach().clone()))
            return left * right
        baseline_left, baseline_right = next(self.baseline_records)
        linear = left * (right.detach() + baseline_right) / 2 + right * (left.detach() + baseline_left) / 2
        return (left * right).detach() + (linear - linear.detach())

    def _rescale_softmax(self, name: str, x: Tensor, dim: int = -1, *args: Any, **kwargs: Any) -> Tensor:
        """Return softmax, log-softmax or logsumexp, decomposed into rescaled exponentials and a logarithm.

        In double precision, the maximum need not be subtracted.
        """
        exponentials = self._rescale_activation(x.double(), lambda x: x.clamp(-700, 700).exp())
        log_sum = self._rescale_activation(exponentials.sum(dim, keepdim=True), torch.log)
        if name == "logsumexp":
            return (log_sum if kwargs.get("keepdim", any(args)) else log_sum.squeeze(dim)).to(x.dtype)
        return (x - log_sum if "log" in name else self._rescale_activation(x - log_sum, torch.exp)).to(x.dtype)

    def _rescale_max_pool(self, x: Tensor, y: Tensor, indices: Tensor) -> Tensor:
        """Return the maxima `y`, with their gradient split between the baseline's argmax and the current `indices`.

        The change of a maximum lies between the changes of those two elements.
        """
        if self.baseline_records is None:
            self.records.append((x.detach().clone(), indices))
            return y
        baseline_x, baseline_indices = next(self.baseline_records)
        former_max = x.gather(-1, baseline_indices)
        margin = (y - former_max).detach()
        baseline_margin = baseline_x.gather(-1, baseline_indices) - baseline_x.gather(-1, indices)
        weight = (margin / (margin + baseline_margin)).nan_to_num(1)
        return y.detach() + weight * (y - y.detach()) + (1 - weight) * (former_max - former_max.detach())


def _is_unrollable(*arguments: Any) -> bool:
    """Return whether the arguments after a fused RNN's input are those of a unidirectional one without packing."""
    return isinstance(arguments[2], bool) and not arguments[6]


def _unroll_rnn(
    name: str, x: Tensor, state: Any, weights: list[Tensor], has_biases: bool, layer_count: int, *flags: Any
) -> tuple[Tensor, ...]:
    """Return what the fused RNN operation `name` returns, computed from its cell formula one step at a time."""
    cell = CELLS[name.upper()]
    initial_h, initial_c = state if name == "lstm" else (state, state)
    time_axis = 1 if flags[-1] else 0
    steps = list(x.unbind(time_axis))
    weights_per_layer = len(weights) // layer_count
    final_states = []
    for layer in range(layer_count):
        weight_ih, weight_hh, *others = weights[layer * weights_per_layer : (layer + 1) * weights_per_layer]
        bias_ih, bias_hh = others[:2] if has_biases else (None, None)
        h, c = initial_h[layer], initial_c[layer]
        for index, inputs in enumerate(steps):
            parts = [c.new_zeros(())] * (PART_COUNT - 1) + [c]
            input_terms = F.linear(inputs, weight_ih, bias_ih).split(c.shape[-1], -1)
            state_terms = F.linear(h, weight_hh, bias_hh).split(c.shape[-1], -1)
            for part, term in zip(cell.input_parts + cell.state_parts, input_terms + state_terms, strict=True):
                parts[part] = parts[part] + term
            h, c = cell.formula(*parts)
            for weight_hr in others[2 * has_biases :]:  # An LSTM's projection
                h = F.linear(h, weight_hr)
            steps[index] = h
        final_states.append((h, c))
    final_h, final_c = map(torch.stack, zip(*final_states, strict=True))
    return (torch.stack(steps, time_axis), final_h, final_c)[: 3 if name == "lstm" else 2]


class DeepLiftMethod(GradientMethod):
    """DeepLift, with the training mean as its baseline. A step's scores sum to its prediction minus the baseline's.

    The rules also apply inside a GRU, LSTM or RNN. A model that violates this completeness, such as one with attention
    or a layer norm, is rejected.
    Shrikumar, Greenside and Kundaje, ICML 2017.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> explainer = fitlight.DeepLift(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "deeplift"
    unrolls_rnn: ClassVar[bool] = True

    def check_gradients(self, forward: ForwardPass) -> None:
        """Also raise `NotApplicableError` if the scores of `forward` violate completeness."""
        super().check_gradients(forward)
        self.score(forward)

    def attribute_steps(self, function: PredictionSum, x: Tensor, baselines: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        with RescaleMode(self.unrolls_rnn) as mode:
            baseline_prediction = function.predict_rows(baselines.clone().requires_grad_()).detach()
            mode.baseline_records = iter(mode.records)
            prediction = function.predict_rows(x)
        scores = torch.autograd.grad(prediction.sum(), x)[0] * (x.detach() - baselines)
        change = prediction.detach() - baseline_prediction
        error = float((scores.sum(2) - change).abs().max())
        must_be_complete = self.unrolls_rnn or not mode.has_rnn
        if must_be_complete and not error <= (
            COMPLETENESS_TOLERANCE * change.abs().max() + 1e-5 * (1 + baseline_prediction.abs().max())
        ):
            raise NotApplicableError(
                f"deeplift's scores miss the change of the prediction by {error:.2g}: it has no rule for an operation "
                "of the model, such as attention or a layer norm. Use ig"
            )
        return scores


class DeepLiftOutsideRNNMethod(DeepLiftMethod):
    """The FIT paper's DeepLift baseline: the rescale rule outside a fused RNN, and gradient × input inside it.

    On a recurrent model its scores are not complete, and can have the wrong sign. It exists to reproduce the paper.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)  # [series, time, feature]
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> background = fitlight.Background(x, measured="all")
        >>> method = fitlight.METHODS["deeplift_outside_rnn"]
        >>> explainer = method(model, background, task="binary", output="logits")
        >>> explainer.attribute(x, measured="all").shape
        torch.Size([8, 6, 3])
    """

    name = "deeplift_outside_rnn"
    unrolls_rnn = compared_by_default = False
