"""FIT's peak memory beyond its input and result, as a share of `memory_mb`. Each case is a new process, on Linux.

python benchmarks/memory.py [CASE ...]
"""

import multiprocessing

import torch
from common import BINARY, check_target, create_parser, exit_with_status, read_memory_mb, reset_peak_memory
from torch import nn

import fitlight

CASES = {
    "many series": (1500, 48, 27, 10, False),
    "long series": (8, 2000, 10, 10, False),
    "100 features": (40, 48, 100, 10, False),
    "5,000 draws": (2, 20, 27, 5000, False),
    "an opaque model": (60, 24, 10, 10, True),
}
"""The arguments of `measure_budget_share`."""
BUDGET_MB = 256


def measure_budget_share(series_count, step_count, feature_count, draw_count, is_opaque):
    x = torch.randn(series_count, step_count, feature_count)
    generator = fitlight.fit_generator(torch.randn(40, 20, feature_count), measured="all", max_epochs=2)
    model = fitlight.Recurrent(nn.LSTM(feature_count, 128, 2, batch_first=True), nn.Linear(128, 1))
    explainer = fitlight.FIT((lambda x: model(x)) if is_opaque else model, generator, **BINARY)
    explainer.attribute(x[:1, :2], measured="all", compile=True)  # `memory_mb` does not cover loading Numba.
    initial_mb = reset_peak_memory()
    result = explainer.explain(x, measured="all", n_samples=draw_count, memory_mb=BUDGET_MB)
    retained_bytes = x.nbytes + sum(value.nbytes for value in vars(result).values() if isinstance(value, torch.Tensor))
    return (read_memory_mb("VmHWM") - initial_mb - retained_bytes / 2**20) / BUDGET_MB


if __name__ == "__main__":
    names = create_parser(__doc__, CASES).parse_args().parts
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        exit_with_status(check_target(name, pool.apply(measure_budget_share, CASES[name]), maximum=1) for name in names)
