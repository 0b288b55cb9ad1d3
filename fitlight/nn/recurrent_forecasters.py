"""The trainable forecasters: a GRU encoder with a mixture or a latent-variable decoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitlight.core.imputation import count_steps_since, find_last_measured, forward_fill
from fitlight.core.statistics import FeatureStatistics
from fitlight.nn.forecasters import Forecaster, lag_one_step
from fitlight.nn.gaussians import Gaussians
from fitlight.nn.ragged import run_ragged_batch

MAX_INPUT_Z_SCORE = 10.0
"""The bound to which the GRU's inputs are clipped, in standard deviations."""


class ForecasterConfig(NamedTuple):
    """The hyperparameters of a trainable forecaster. `Generator` documents each."""

    hidden_size: int
    decoder_size: int
    components: int
    rank: int
    floor: float
    batch_norm: bool


class RecurrentForecaster(Forecaster):
    """A GRU over past values and their recency, and the conversion of a decoder's output to `Gaussians`.

    Inputs are standardised with the training statistics, so the model's inputs need not be scaled. A hidden state
    concatenates the GRU state, the last measured values (standardised), and their recency: 1 / the number of steps
    since the measurement, or 0 before the first. For each component and feature, the decoder gives a coefficient of
    the previous value, a shift of the mean, a diagonal scale, and `rank` factor loadings.
    """

    mean: Tensor
    scale: Tensor
    """The training means and standard deviations of the dynamic features."""
    context: Tensor
    """[2, context feature]: the training means and standard deviations of the context features."""
    floor: Tensor
    step_size: Tensor

    def __init__(self, statistics: FeatureStatistics, config: ForecasterConfig) -> None:
        dynamic = statistics.dynamic
        super().__init__(statistics, config.components, min(config.rank, len(dynamic) - 1))
        self.hidden_size = config.hidden_size
        self.outputs_per_component = (3 + self.rank) * len(dynamic)
        self.rnn = nn.GRU(len(statistics.mean) + len(dynamic), config.hidden_size, batch_first=True)
        self.norm = nn.BatchNorm1d(config.hidden_size) if config.batch_norm else nn.Identity()
        mean = torch.tensor(statistics.mean)
        scale = torch.tensor(statistics.scale)
        # Discrete features get a higher variance floor. Otherwise each level would take a narrow component of its own.
        min_level_gaps = [min(torch.tensor(levels).diff().tolist(), default=0.0) for levels in statistics.levels]
        buffers = {
            "mean": mean[dynamic],
            "scale": scale[dynamic],
            "context": torch.stack([mean, scale])[:, statistics.context],
            "floor": (0.15 * torch.tensor(min_level_gaps)).maximum(config.floor * scale)[dynamic],
            "step_size": torch.tensor(statistics.step_size)[dynamic],
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def encode(self, x: Tensor, measured: Tensor, lengths: Tensor | None = None) -> Tensor:
        dynamic = self.statistics.dynamic
        standardised = (x[..., dynamic] - self.mean) / self.scale
        last_measured = find_last_measured(measured[..., dynamic])
        recency = lag_one_step((last_measured >= 0) / (1 + count_steps_since(last_measured).to(x.dtype)))
        previous = lag_one_step(forward_fill(standardised, measured[..., dynamic]))
        states = run_ragged_batch(
            self.rnn, self._build_inputs(previous, recency, x[..., self.statistics.context]), lengths
        )
        return torch.cat([states, previous, recency], -1)

    def advance(self, hidden: Tensor, x: Tensor, measured: Tensor, context: Tensor) -> Tensor:
        state, previous, recency = self._split_hidden(hidden)
        previous = ((x - self.mean) / self.scale).where(measured | (recency == 0), previous)
        recency = (recency / (1 + recency)).masked_fill_(measured, 1)
        state = torch.gru_cell(self._build_inputs(previous, recency, context), state, *self.rnn.all_weights[0])
        return torch.cat([state, previous, recency], -1)

    def _build_inputs(self, previous: Tensor, recency: Tensor, context: Tensor) -> Tensor:
        """Return the GRU's clipped inputs. `previous` is already standardised, and `context` is not."""
        standardised = (context - self.context[0]) / self.context[1]
        return torch.cat([previous, recency, standardised], -1).clamp(-MAX_INPUT_Z_SCORE, MAX_INPUT_Z_SCORE)

    def _split_hidden(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Split `hidden` into the GRU state, the previous values and their recency."""
        return hidden.split([self.rnn.hidden_size, len(self.step_size), len(self.step_size)], -1)

    def forward(self, hidden: Tensor) -> Gaussians:
        log_weights, parameters, unit = self._decode_parameters(hidden, 3 + self.rank)
        coefficient, shift, raw_scale, factor = parameters.split([1, 1, 1, self.rank], 2)
        return Gaussians(
            log_weights=log_weights,
            mean=self._assemble_means(hidden, coefficient.squeeze(2), shift.squeeze(2), unit),
            factor=factor * (0.5 * unit[:, :, None]),
            scale=self.floor.addcmul(F.softplus(2 * raw_scale.squeeze(2)), unit),
        )

    def predict_mean(self, hidden: Tensor) -> Tensor:
        # Only the two parameters of the mean are decoded, because those of the covariance dominate the cost.
        log_weights, parameters, unit = self._decode_parameters(hidden, 2)
        coefficient, shift = (log_weights.exp()[:, None] @ parameters.flatten(2)).chunk(2, -1)
        return self._assemble_means(hidden, coefficient, shift, unit)[:, 0]

    def _decode_parameters(self, hidden: Tensor, parameter_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Decode the first `parameter_count` parameters of each component and feature.

        Returns:
            The log weights, [row, component]; the parameters, [row, component, parameter, feature]; and their unit,
            [row, 1, feature]: the typical step size, or the standard deviation before a feature's first measurement.
        """
        state, _, recency = self._split_hidden(hidden)
        output_shape = (-1, 3 + self.rank, len(self.step_size))
        with torch.autocast(hidden.device.type, enabled=False):
            # In training, batch normalisation needs at least two rows.
            state = state if self.training and len(state) < 2 else self.norm(state)
            logits, activations, output_layer = self._decode_state(state)
            weight = output_layer.weight.unflatten(0, output_shape)[:, :parameter_count].flatten(0, 2)
            bias = output_layer.bias.unflatten(0, output_shape)[:, :parameter_count].flatten(0, 2)
            parameters = F.linear(activations, weight, bias).view(
                len(state), self.components, parameter_count, len(self.step_size)
            )
        return logits.log_softmax(-1), parameters, self.step_size.where(recency > 0, self.scale)[:, None]

    def _assemble_means(self, hidden: Tensor, coefficient: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        """Return the means in the input's units, shaped like `shift`.

        A `coefficient` and `shift` of 0 give the previous value, so training starts near `RandomWalk`.
        """
        centred_previous = (self._split_hidden(hidden)[1] * self.scale)[:, None]
        return (centred_previous + self.mean).addcmul(coefficient, centred_previous).addcmul(shift, unit)

    def _decode_state(self, state: Tensor) -> tuple[Tensor, Tensor, nn.Linear]:
        """Return the components' logits, the output layer's input, and that layer, for a [row, hidden] GRU `state`."""
        raise NotImplementedError


class Mixture(RecurrentForecaster):
    """A fixed number of Gaussians with learned weights. Its likelihood is exact."""

    def __init__(self, statistics: FeatureStatistics, config: ForecasterConfig) -> None:
        super().__init__(statistics, config)
        self.trunk = nn.Sequential(nn.Linear(config.hidden_size, config.decoder_size), nn.SiLU())
        self.logits = nn.Linear(config.decoder_size, self.components)
        self.decoder = nn.Linear(config.decoder_size, self.components * self.outputs_per_component)

    def _decode_state(self, state: Tensor) -> tuple[Tensor, Tensor, nn.Linear]:
        activations = self.trunk(state)
        return self.logits(activations), activations, self.decoder


class Latent(RecurrentForecaster):
    """The paper's model (A.3): a diagonal Gaussian latent Z_t and a decoder. Each component decodes a sample of Z_t.

    The noise is resampled in training and fixed in eval mode, so that a forecast depends only on its own series.
    """

    draws: Tensor

    def __init__(self, statistics: FeatureStatistics, config: ForecasterConfig) -> None:
        super().__init__(statistics, config)
        self.latent = nn.Linear(config.hidden_size, 2 * config.hidden_size)
        self.decoder = nn.Sequential(
            nn.Linear(config.hidden_size, config.decoder_size),
            nn.SiLU(),
            nn.Linear(config.decoder_size, self.outputs_per_component),
        )
        self.register_buffer("draws", self._sample_noise(torch.zeros(config.hidden_size)))

    def _sample_noise(self, template: Tensor) -> Tensor:
        """Return standard normal quantiles, shuffled in each latent dimension and shaped [1, component, latent].

        The latent size, device and dtype are those of `template`.
        """
        order = torch.rand(1, self.components, template.shape[-1], device=template.device).argsort(1)
        return torch.special.ndtri((order + 0.5) / self.components).to(template.dtype)

    def _decode_state(self, state: Tensor) -> tuple[Tensor, Tensor, nn.Linear]:
        mean, raw_scale = self.latent(state)[:, None].chunk(2, -1)
        noise = self._sample_noise(mean) if self.training else self.draws
        hidden_layer, activation, output_layer = self.decoder
        assert isinstance(output_layer, nn.Linear)
        activations = activation(hidden_layer(mean + F.softplus(raw_scale) * noise))
        return state.new_zeros(len(state), self.components), activations, output_layer
