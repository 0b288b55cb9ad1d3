"""The backend that uses plain torch operations, on any device."""

import torch
from torch import Tensor, nn

from fitlight.attribution.backends.eager.conditioning import ConditionalMixture, draw_points
from fitlight.attribution.backends.eager.layer import EagerLayer
from fitlight.attribution.backends.heads import Head
from fitlight.attribution.backends.protocol import Backend, RecurrentLayer, Samples, SamplingRequest
from fitlight.attribution.draws import Draws


class EagerBackend(Backend):
    rollout_dtype = torch.float64
    unrolls_faster_than_torch = False

    def for_network(self, rnn: nn.RNNBase) -> Backend:
        return self

    def create_layer(self, rnn: nn.RNNBase, index: int, dynamic: Tensor | None, head: Head | None) -> RecurrentLayer:
        return EagerLayer(rnn, index, dynamic, head)

    def draw_samples(self, request: SamplingRequest, draws: Draws) -> Samples:
        row = request.conditions.row
        x = request.x.double()
        weights = None
        if request.is_point:
            points = request.gaussians.mean[row]
        else:
            mixture = ConditionalMixture(request.gaussians, x, request.conditions, request.dtype)
            points = draw_points(mixture, request.elapsed, draws)
            weights = draws.get_draw_weights(mixture.weights)
        # This computes `where(is_fixed, x, points)`, several times faster.
        is_drawn = (~request.is_fixed).to(points)
        torch.addcmul(x.to(points).index_select(0, row)[:, None] * (1 - is_drawn), points, is_drawn, out=points)
        return Samples(draws.count, weights, lambda: points)


EAGER = EagerBackend()
