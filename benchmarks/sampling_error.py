"""Compare the `error` that FIT's default draws report with their true error against 4,096 draws.

python benchmarks/sampling_error.py [--seed N]

The series are random walks, and the generator is their true distribution, so only sampling causes an error.
"""

import argparse
import sys

import torch
from common import check_target
from torch import nn

import fitlight

STEP_SCALE = 0.6
REFERENCE_DRAWS = 4096


class RandomWalk(fitlight.Forecaster):
    def encode(self, x, measured):
        return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)

    def forward(self, hidden):
        return fitlight.Gaussians.independent(hidden, torch.full_like(hidden, STEP_SCALE))


def create_models():
    """Return models of four features by name. All return logits."""
    gru = fitlight.Recurrent(nn.GRU(4, 16, batch_first=True), nn.Linear(16, 1))
    for parameter in gru.parameters():
        parameter.data *= 4
    features, thresholds, leaves = torch.randint(4, (40, 2)), torch.randn(40, 2), torch.randn(40)
    functions = {
        "trees": lambda x: (x[:, features] > thresholds).all(-1).float() @ leaves,
        "thresholds": lambda x: 3.0 * (x[:, 0] > 1) - 2.0 * (x[:, 1] < -0.5) - 1,
        "hinge": lambda x: 3 * (x[:, 0] - 1).relu() + 0.5 * x[:, 1] - 4,
        "product": lambda x: x[:, 0] * x[:, 1] + 0.3 * x[:, 2],
    }
    return {"GRU": gru} | {name: fitlight.Window(function, 1, flatten=True) for name, function in functions.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="The error estimate was designed on seed 0.")
    torch.manual_seed(parser.parse_args().seed)
    x = (STEP_SCALE * torch.randn(80, 8, 4)).cumsum(1)
    generator = RandomWalk(fitlight.Background(x, measured="all").statistics)
    successes = []
    for name, model in create_models().items():
        explainer = fitlight.FIT(model, generator, task="binary", output="logits")
        result = explainer.explain(x, measured="all")
        reference = explainer.attribute(x, measured="all", n_samples=REFERENCE_DRAWS, seed=1)
        true_error = (result.scores - reference).abs().amax(-1)
        worst_ratio = (true_error / result.error).where(true_error > 0.01, 0).max()
        print(f"{name}: where the true error exceeds 0.01 nats, it is at most {worst_ratio:.1f} times the reported one")
        ratio = float(true_error.norm() / result.error.norm())
        successes.append(check_target(f"{name}: true over reported error, RMS", ratio, minimum=0.5, maximum=1.3))
    sys.exit(not all(successes))
