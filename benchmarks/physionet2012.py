"""The default draws against ten draws on Challenge 2012's models, and training with one core busy.

python benchmarks/physionet2012.py [PART ...] --root DIRECTORY [--series N] [--keep DIRECTORY]
"""

import subprocess
import sys
import time
import warnings

import torch
from common import (
    BINARY,
    ROLES,
    check_target,
    create_parser,
    exit_with_status,
    get_checkpoint_path,
    load_physionet2012,
    open_work_directory,
    resolve_path,
    run_command,
)

import fitlight

DRAW_COUNTS = (10, None)
MIN_RISK_CHANGE = 0.1
MIN_SCORE_NATS = 0.001


def run_seeds(function, batch, series_count, seed_count, n_samples):
    """Call `function` on the first `series_count` series for each seed, and return the best time and the results."""
    x, measured = batch.values[:series_count], batch.measured[:series_count]
    seconds, results = [], []
    for seed in range(seed_count):
        start = time.perf_counter()
        results.append(function(x, measured=measured, n_samples=n_samples, seed=seed))
        seconds.append(time.perf_counter() - start)
    return min(seconds), results


def run_fit(directory, args, *options, **environment):
    """Run `fit` in a subdirectory, which shares the data cache but keeps its models out of `directory`."""
    data_options = [f"--data.root={args.root}", f"--data.cache={directory / 'data/cache'}"]
    return run_command(directory / "fit", "fit", *options, *data_options, **environment)


def benchmark_draws(directory, args):
    """Compare times, and FIT's errors against 1,024 draws over three seeds, on the mortality GRU."""
    blackbox, generator, data = load_physionet2012(directory, args.root)
    batch = data.tensors("test")
    for method, count in ((fitlight.FIT, args.series), (fitlight.FITForecast, args.series // 5)):
        explainer = method(blackbox, generator, **BINARY)
        seconds, scores = zip(*(run_seeds(explainer.attribute, batch, count, 3, n) for n in DRAW_COUNTS), strict=True)
        label = (
            f"{method.__name__} on {count} stays: ten draws, {seconds[0]:.2f} s, over the default, {seconds[1]:.2f} s"
        )
        yield check_target(label, seconds[0] / seconds[1], minimum=3)
        if method is fitlight.FIT:
            reference = explainer.attribute(
                batch.values[:count], measured=batch.measured[:count], n_samples=1024, seed=99
            )
            errors = [
                float(((torch.stack(s) - reference).square().mean() / reference.square().mean()).sqrt()) for s in scores
            ]
            label = f"relative error: the default, {errors[1]:.3f}, over ten draws, {errors[0]:.3f}"
            yield check_target(label, errors[1] / errors[0], maximum=1)


def benchmark_trees(directory, args):
    """Compare two seeds' top features at the steps where the trees' risk changes by over `MIN_RISK_CHANGE`."""
    _, generator, data = load_physionet2012(directory, args.root)
    run_fit(directory, args, "--config=trees_causes.yaml", "--data=PhysioNet2012")
    model = fitlight.Trees.load(get_checkpoint_path(directory / "fit", "trees", "physionet2012"))
    explainer = fitlight.FIT(model, generator, **BINARY)
    for n_samples in DRAW_COUNTS:
        seconds, results = run_seeds(explainer.explain, data.tensors("test"), args.series // 5, 2, n_samples)
        is_large = results[0].prediction[..., 0].diff().abs() > MIN_RISK_CHANGE
        scores = torch.stack([result.scores[:, 1:][is_large] for result in results])
        agreement = (scores[0].argmax(-1) == scores[1].argmax(-1)).float()
        print(f"{n_samples=}: {seconds:.1f} s, same top feature at {agreement.mean():.2f} of {len(agreement)} steps")
        is_scored = scores.amax((0, 2)) > MIN_SCORE_NATS
        print(f"  and at {agreement[is_scored].mean():.2f} of the {is_scored.sum()} with a score over {MIN_SCORE_NATS}")
    yield check_target("default draws: two seeds agree on the top feature", float(agreement.mean()), minimum=0.95)


def benchmark_busy_core(directory, args):
    """Time one epoch with the default threads and with one thread, while another process occupies a core."""
    load_physionet2012(directory, args.root)  # This fills the data cache, which neither timed run should pay for.
    options = ["--trainer.max_epochs=1", "--trainer.logger=false", "--trainer.enable_checkpointing=false"]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            for role in ROLES:
                config = f"--config={role}_physionet2012.yaml"
                default_seconds = run_fit(directory, args, config, *options).seconds
                single_seconds = run_fit(directory, args, config, *options, OMP_NUM_THREADS="1").seconds
                label = (
                    f"the {role} with a core busy: {default_seconds:.1f} s over {single_seconds:.1f} s on one thread"
                )
                yield check_target(label, default_seconds / single_seconds, maximum=1.2)
        finally:
            busy_process.kill()


if __name__ == "__main__":
    parts = {"draws": benchmark_draws, "trees": benchmark_trees, "busy": benchmark_busy_core}
    parser = create_parser(__doc__, parts)
    parser.add_argument("--root", type=resolve_path, default="data/physionet2012")
    parser.add_argument("--series", type=int, default=500, help="FIT's stays. The forecast and the trees use a fifth.")
    parser.add_argument("--keep", type=resolve_path, help="Work in this directory, and reuse its models.")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with open_work_directory(args.keep) as directory:
        exit_with_status(is_met for part in args.parts for is_met in parts[part](directory, args))
