"""The wrapper that exposes a recurrent model's components, so that it can run one step at a time."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from fitlight.attribution.inference.caller import ModelCaller, ModelFunction, compute_max_difference, get_last_output
from fitlight.attribution.inference.inference_context import inference_context
from fitlight.core.errors import FitlightError


class Recurrent(nn.Module):
    """A model composed of a per-step encoder, a recurrent network and a head, which fitlight runs step by step.

    Called on a [series, time, feature] prefix, it returns the last step's outputs, shaped [series, output].

    Args:
        rnn: An `nn.GRU`, `nn.LSTM` or `nn.RNN` of any depth, in either `batch_first` layout.
        head: Maps the network's output, [row, hidden], to the model's output.
        encoder: Maps a step's features, [row, feature], to the network's input.
        initial_state: `h_0`, or `(h_0, c_0)`, each [layer, hidden] or [layer, 1, hidden]. By default zeros.
        check_against: The original model. An error is raised if its outputs differ from this model's.

    Example:
        >>> import torch, fitlight
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 16, batch_first=True), head=torch.nn.Linear(16, 1))
        >>> model(torch.randn(8, 6, 3)).shape
        torch.Size([8, 1])
    """

    def __init__(
        self,
        rnn: nn.RNNBase,
        head: Callable[[Tensor], Tensor],
        encoder: Callable[[Tensor], Tensor] | None = None,
        initial_state: Tensor | tuple[Tensor, Tensor] | None = None,
        check_against: ModelFunction | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(rnn, nn.RNNBase):
            raise FitlightError(f"`rnn` must be an nn.GRU, nn.LSTM or nn.RNN, got {type(rnn).__name__}")
        if rnn.bidirectional:
            raise FitlightError("a bidirectional `rnn` cannot be stepped: pass the model itself, not a Recurrent")
        self.rnn = rnn
        self.head = head
        self.encoder = encoder
        # The tuple prevents registration, so these two are not moved, saved or trained with this module.
        self._given = (initial_state, check_against)
        self.create_initial_state(1)  # This validates `initial_state`.
        if check_against is not None and encoder is None:
            noise = torch.randn(3, 5, rnn.input_size, generator=torch.Generator().manual_seed(0))
            for x in (noise.to(next(rnn.parameters())), noise[:, :1].to(next(rnn.parameters()))):
                with inference_context(self):
                    self.check_last_outputs(x, get_last_output(self(x), len(x)), allow_failure=True)

    @property
    def has_reference(self) -> bool:
        """Whether `check_against` was given."""
        return self._given[1] is not None

    def create_initial_state(self, series_count: int) -> tuple[Tensor, Tensor]:
        """Return `h_0` and `c_0`, each shaped [layer, series, width]. Only an LSTM uses `c_0`."""
        rnn = self.rnn
        initial_state = self._given[0]
        states = [initial_state] if isinstance(initial_state, Tensor) else list(initial_state or ())
        shapes = [(rnn.num_layers, 1, width) for width in (rnn.proj_size or rnn.hidden_size, rnn.hidden_size)]
        expected_shapes = shapes if rnn.mode == "LSTM" else shapes[:1]
        if states and [state.numel() for state in states] != [layers * width for layers, _, width in expected_shapes]:
            raise FitlightError(
                f"`initial_state` must have the shapes {expected_shapes}, shared by all series, "
                f"got {[tuple(state.shape) for state in states]}"
            )
        states += [torch.zeros(shape) for shape in shapes[len(states) :]]
        weight = next(rnn.parameters())
        return (
            states[0].reshape(shapes[0]).to(weight).repeat(1, series_count, 1),
            states[1].reshape(shapes[1]).to(weight).repeat(1, series_count, 1),
        )

    def encode_inputs(self, x: Tensor) -> Tensor:
        """Return the input of `rnn`, shaped [..., input_size], for [..., feature] values."""
        if self.encoder is not None:
            x = self.encoder(x.flatten(0, -2).clone()).unflatten(0, x.shape[:-1])
        if x.shape[-1] != self.rnn.input_size:
            raise FitlightError(f"the recurrent network reads {self.rnn.input_size} features, but gets {x.shape[-1]}")
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.compute_hidden(x, *self.create_initial_state(len(x)))[:, -1])

    def compute_hidden(self, x: Tensor, h: Tensor, c: Tensor) -> Tensor:
        """Return the outputs of `rnn`, shaped [series, time, hidden], starting from the states `h` and `c`."""
        axes = (0, 0) if self.rnn.batch_first else (0, 1)
        state = (h, c) if self.rnn.mode == "LSTM" else h
        return self.rnn(self.encode_inputs(x).transpose(*axes), state)[0].transpose(*axes)

    def check_last_outputs(self, x: Tensor, outputs: Tensor, allow_failure: bool) -> None:
        """Raise `FitlightError` if `outputs` differ from those of `forward`, or of `check_against`, on `x`.

        Args:
            x: The [series, time, feature] inputs.
            outputs: The [series, output] outputs at the last step.
            allow_failure: Whether to skip a model that fails on `x`, as it may if `x` is synthetic or truncated.
        """
        if not outputs.isfinite().all():
            return  # `Likelihood.check_outputs` reports non-finite outputs.
        for name, model in (("its network's own forward pass", self), ("check_against", self._given[1])):
            difference = 0.0 if model is None else self._compute_difference(model, x, outputs)
            if difference is None and not allow_failure:
                raise FitlightError(
                    f"{name} fails, or does not return [series, outputs], on an input of shape {list(x.shape)}"
                )
            if difference:
                raise FitlightError(
                    f"Recurrent differs from {name} by up to {difference:.3g}: "
                    "is a layer missing from `encoder` or `head`, or is there an `initial_state`?"
                )

    def _compute_difference(self, model: ModelFunction, x: Tensor, expected: Tensor) -> float | None:
        """Return how far the last outputs of `model` are from `expected`, or None if it fails or no shape matches.

        A model around a time-major network may or may not transpose its input and its output, so the best-matching
        layout is used.
        """
        differences = []
        for inputs in [x] if self.rnn.batch_first else [x, x.transpose(0, 1)]:
            with inference_context(model), suppress(FitlightError):
                output = ModelCaller(model)(inputs.clone())
                candidates = [output, output[-1], output[:, -1]] if output.ndim > 1 else [output]
                matches = [last for last in candidates if len(last) == len(x) and last.numel() == expected.numel()]
                differences += [compute_max_difference(last.reshape_as(expected), expected) for last in matches]
        return min(differences, default=None)
