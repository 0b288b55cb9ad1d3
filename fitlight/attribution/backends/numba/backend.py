"""The backend that uses compiled loops, in single precision on the CPU.

Numba is imported on first use, so that a model without a recurrent layer never waits for it.
"""

from functools import partial

import torch
from torch import Tensor, nn

from fitlight.attribution.backends.eager.backend import EAGER
from fitlight.attribution.backends.heads import Head
from fitlight.attribution.backends.protocol import Backend, RecurrentLayer, Samples, SamplingRequest
from fitlight.attribution.draws import Draws

FACTORED_OVERHEAD_ENTRIES = 5
MIN_FACTORED_EVALUATIONS = 60
"""A factored step is faster once draws × (entries of a step − `FACTORED_OVERHEAD_ENTRIES`) reaches this."""


class NumbaBackend(Backend):
    rollout_dtype = torch.float32
    unrolls_faster_than_torch = True

    def for_network(self, rnn: nn.RNNBase) -> Backend:
        weight = next(rnn.parameters())
        return self if weight.device.type == "cpu" and weight.dtype == torch.float32 and not rnn.proj_size else EAGER

    def create_layer(self, rnn: nn.RNNBase, index: int, dynamic: Tensor | None, head: Head | None) -> RecurrentLayer:
        from fitlight.attribution.backends.numba.layer import NumbaLayer

        return NumbaLayer(rnn, index, dynamic, head)

    def draw_samples(self, request: SamplingRequest, draws: Draws) -> Samples:
        from fitlight.attribution.backends.numba.conditional_samples import condition_on_feature, materialize_samples
        from fitlight.attribution.backends.numba.layer import NumbaLayer

        conditions = request.conditions
        if request.is_point or conditions.members.shape[1] > 1:
            return EAGER.draw_samples(request, draws)
        member = conditions.members.where(conditions.is_member, -1)[:, 0]
        noise = draws.generate_noise(request.elapsed, *request.gaussians.mean.shape[1:])
        samples, component_weights = condition_on_feature(
            request.gaussians,
            request.x,
            request.perturbable,
            conditions.row,
            member,
            *noise,
            draws.get_pair_quantiles(),
        )
        is_centred = not draws.stream

        def step_factored(layer: RecurrentLayer, entries: slice, *recorded: Tensor) -> Tensor:
            assert isinstance(layer, NumbaLayer)
            return layer.step_factored(samples.select_entries(entries), is_centred, *recorded)

        saved_evaluations = draws.count * (len(member) / len(request.x) - FACTORED_OVERHEAD_ENTRIES)
        is_factored = saved_evaluations >= MIN_FACTORED_EVALUATIONS and draws.count % 2 == 0
        return Samples(
            draws.count,
            draws.get_draw_weights(component_weights),
            partial(materialize_samples, samples, draws.count, is_centred),
            step_factored if is_factored else None,
        )


NUMBA = NumbaBackend()
