"""`FIT.attribute` against time_interpret's `Fit`, in one run.

python benchmarks/speed.py [PART ...] [--series N]

Both explain the same model on the same fully measured inputs, without gradients. Each uses its own default generator.
The peer's is trained for one epoch, as weights do not affect its time. The peer takes 5 to 13 minutes for 200 series.
"""

import multiprocessing
import os
import statistics
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from unittest.mock import patch

import pytorch_lightning as pl
import torch
from common import (
    ICU_MEASURED_SHARE,
    MULTICLASS,
    PAPER_SHAPES,
    Transformer,
    check_target,
    create_generator,
    create_paper_model,
    create_parser,
    exit_with_status,
    measure_best_seconds,
    measure_seconds,
)
from draws import compute_error_ratios
from tint.attr import Fit
from torch import nn

import fitlight
from fitlight.core.series import Series
from fitlight.runs.trainer import silence_lightning


def measure_median_seconds(explainer, x, measured="all", **options):
    return statistics.median(measure_seconds(explainer.attribute, x, measured=measured, **options) for _ in range(5))


def measure_peer_seconds(model, x):
    """Return time_interpret's time for ten draws, after a warm-up on three steps."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    peer = Fit(model, features=x, trainer=pl.Trainer(max_epochs=1, enable_model_summary=False, **quiet))
    with torch.no_grad():
        peer.attribute(x[:, :3].clone(), n_samples=10)
        return measure_seconds(peer.attribute, x.clone(), n_samples=10)


def find_min_draws(error_ratios):
    """Return the smallest draw count whose error is at most that of ten independent draws."""
    return min((count for count, ratio in error_ratios.items() if count and ratio <= 1), default=10)


def measure_first_call(series_count, step_count, feature_count, hidden_size):
    silence_lightning()
    x = torch.randn(series_count, step_count, feature_count)
    explainer = fitlight.FIT(create_paper_model(feature_count, hidden_size), create_generator(x), **MULTICLASS)
    return measure_seconds(explainer.attribute, x, measured="all", n_samples=10)


def measure_cold_seconds(*shape):
    """Return the time of a new process's first call, with an empty and then with a populated Numba cache."""
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        patch.dict(os.environ, NUMBA_CACHE_DIR=cache_directory),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        return [pool.submit(measure_first_call, *shape).result() for _ in range(2)]


def train_models(series_count, step_count, feature_count, hidden_size):
    """Return correlated autoregressive series, a model trained on a label of two features, and a generator."""
    shape = (series_count + 400, step_count)
    noise = torch.randn(*shape, feature_count) + 0.7 * torch.randn(*shape, 1)
    x = torch.stack(list(accumulate(noise.unbind(1), lambda previous, new: 0.8 * previous + 0.5 * new)), 1)
    labels = torch.bernoulli((x[..., 0] + x[..., 1].abs() - 1).sigmoid()).long()
    model = create_paper_model(feature_count, hidden_size).train()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for rows in torch.randint(series_count, len(x), (80, 32)):
        optimizer.zero_grad()
        logits = model.head(model.rnn(x[rows])[0].flatten(0, 1))
        nn.functional.cross_entropy(logits, labels[rows].flatten()).backward()
        optimizer.step()
    return x[:series_count], model.eval(), fitlight.fit_generator(x[series_count:], measured="all", max_epochs=8)


def benchmark_recurrent(series_count):
    for shape in PAPER_SHAPES:
        step_count, feature_count, hidden_size = shape
        x, model, generator = train_models(series_count, *shape)
        explainer = fitlight.FIT(model, generator, **MULTICLASS)
        peer_seconds = measure_peer_seconds(model, x)
        print(f"T={step_count} D={feature_count} GRU {hidden_size}: time_interpret {peer_seconds:.1f} s")
        print("cold: {:.2f} s compiling, and {:.2f} s after".format(*measure_cold_seconds(series_count, *shape)))
        print(f"without compiling: {measure_median_seconds(explainer, x, n_samples=10, compile=False):.2f} s")
        seconds = {count: measure_median_seconds(explainer, x, n_samples=count) for count in (10, None)}
        yield check_target(f"ten draws, {seconds[10]:.3f} s: speedup", peer_seconds / seconds[10], minimum=1000)
        errors = compute_error_ratios(explainer, x[:8, :24], "all", [1, 2, 4, 10, None], reference_draws=2000)
        yield check_target("default draws: error over that of ten independent draws", errors[None], maximum=1)
        yield check_target(f"default draws, {seconds[None]:.3f} s: speedup", peer_seconds / seconds[None], minimum=2000)
        min_draws = find_min_draws(errors)
        min_seconds = measure_median_seconds(explainer, x, n_samples=min_draws)
        print(
            f"{min_draws} draws suffice for that error: {min_seconds:.3f} s, speedup {peer_seconds / min_seconds:.0f}"
        )
        head = nn.Sequential(nn.Linear(hidden_size, 64), nn.ReLU(), nn.Linear(64, 2))
        with_mlp = fitlight.FIT(fitlight.Recurrent(model.rnn, head), generator, **MULTICLASS)
        print(f"MLP head of 64 over the paper's: {measure_median_seconds(with_mlp, x, n_samples=10) / seconds[10]:.2f}")
        long_seconds = measure_best_seconds(
            explainer.attribute, x.repeat(1, 4, 1), measured="all", n_samples=10, repeats=2
        )
        yield check_target("time at 4 T over time at T", long_seconds / seconds[10], maximum=5)
        if feature_count > 3:
            sparse_seconds = measure_median_seconds(
                explainer, x, torch.rand(x.shape) < ICU_MEASURED_SHARE, n_samples=10
            )
            yield check_target("all measured over 23%", seconds[10] / sparse_seconds, minimum=2)


def benchmark_transformer(series_count):
    for name, causal, target in (("causal", True, 150), ("bidirectional", False, 3)):
        x, model = torch.randn(series_count // 2, 24, 10), Transformer(10, causal).eval()
        explainer = fitlight.FIT(model, create_generator(x), **MULTICLASS)
        peer_seconds = measure_peer_seconds(model, x)
        min_draws = find_min_draws(compute_error_ratios(explainer, x[:2, :6], "all", [1, 2, 3, 4, 10], 2000))
        seconds = measure_best_seconds(explainer.attribute, x, measured="all", n_samples=min_draws)
        label = f"{name} Transformer, {list(x.shape)}, {min_draws} draws: {peer_seconds:.1f} s over {seconds:.3f} s"
        yield check_target(label, peer_seconds / seconds, minimum=target)


@torch.no_grad()
def benchmark_limit(_):
    """Print one core's time per GRU evaluation, and the time of its input product alone at the peak FLOP rate."""
    thread_count, matrix = torch.get_num_threads(), torch.randn(1024, 1024)
    torch.set_num_threads(1)
    products = [(torch.mm, matrix, matrix), (nn.functional.linear, matrix.to_mkldnn(), matrix.to_mkldnn())]
    flops = 2 * 1024**3 / min(measure_best_seconds(*product, repeats=20) for product in products)
    values, series = torch.randn(10, 2800, 27).transpose(0, 1), torch.arange(2800) // 28
    batch = Series.from_arrays(torch.randn(100, 2, 27), "all")
    background = fitlight.Background(batch.values, measured="all")
    explainer = fitlight.Occlusion(create_paper_model(27, 150), background, **MULTICLASS, compile=True)
    forward_pass = explainer.create_job(explainer.get_executor(batch), batch).create_pass(batch, None)
    seconds = measure_best_seconds(forward_pass.evaluate_step, series, 0 * series, values, repeats=100) / 28000
    print(f"{seconds * 1e9:.0f} ns for each evaluation of GRU 150 on 27 features")
    print(f"peak {flops / 1e9:.0f} GFLOPS, at which its product with W_ih takes {2 * 27 * 450 / flops * 1e9:.0f} ns")
    torch.set_num_threads(thread_count)
    return []


if __name__ == "__main__":
    parts = {"recurrent": benchmark_recurrent, "transformer": benchmark_transformer, "limit": benchmark_limit}
    parser = create_parser(__doc__, parts)
    parser.add_argument("--series", type=int, default=200)
    args = parser.parse_args()
    silence_lightning()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.series} series")
    exit_with_status(is_met for part in args.parts for is_met in parts[part](args.series))
