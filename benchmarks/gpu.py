"""FIT's throughput on ICU-sized stays.

python benchmarks/gpu.py [--device cuda] [--series N]

A stay has 48 steps of 37 features, 23% measured, and the model is GRU 150. The time includes the copies both ways.
"""

import argparse
import sys
import warnings

import torch
from common import check_target, create_generator, create_paper_model, measure_best_seconds

import fitlight

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--series", type=int, default=20_000)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    x = torch.randn(args.series, 48, 37)
    measured = torch.rand(x.shape) < 0.23
    model = create_paper_model(37, 150).to(args.device)
    explainer = fitlight.FIT(model, create_generator(x), task="multiclass", output="logits")
    print(torch.cuda.get_device_name(args.device) if "cuda" in args.device else args.device, "torch", torch.__version__)
    explainer.attribute(x[:100], measured=measured[:100])
    for n_samples in (10, None):
        rate = args.series / measure_best_seconds(
            explainer.attribute, x, measured=measured, n_samples=n_samples, repeats=2
        )
        print(f"n_samples={n_samples}: {rate:,.0f} stays a second")
    sys.exit(not check_target("stays a second; the target is for an H100", rate, minimum=20_000))
