"""Whole commands on many ICU-sized stays, on Linux.

python benchmarks/scale.py [PART ...] [--series N] [--repeats N]
"""

from functools import cache

from common import (
    BINARY,
    ROLES,
    check_target,
    create_parser,
    exit_with_status,
    get_checkpoint_path,
    load_models,
    measure_best_seconds,
    measure_seconds,
    open_work_directory,
    run_command,
    write_stays,
)

import fitlight
from fitlight.data import Table
from fitlight.runs.trainer import silence_lightning


@cache
def train_models(directory, feature_count=37, blackbox_size=150, generator_size=None):
    """Train both models for one epoch, and return the `predict` arguments that name them."""
    directory.mkdir(exist_ok=True)
    write_stays(directory / "train.h5", 200, feature_count)
    for role, hidden_size in zip(ROLES, (blackbox_size, generator_size), strict=True):
        size_options = [f"--model.hidden_size={hidden_size}"] if hidden_size else []
        run_command(
            directory,
            "fit",
            f"--config={role}_table.yaml",
            "--data.path=train.h5",
            "--trainer.max_epochs=1",
            *size_options,
        )
    return (
        "predict",
        "--config=fit_table.yaml",
        *(f"--{role}={get_checkpoint_path(directory, role, 'table')}" for role in ROLES),
    )


def benchmark_command(directory, args):
    """Compare `predict` without `Why` with `attribute` alone."""
    path = write_stays(directory / "stays.h5", args.series, 37)
    command_seconds = run_command(
        directory / "command", *train_models(directory), "--data.path", path, "--why=false"
    ).seconds
    blackbox, generator = load_models(directory, "table")
    explainer = fitlight.FIT(blackbox, generator, **BINARY)
    batch = Table(str(path), cache=None).prepare_for(blackbox.trained_on).tensors("all")
    seconds = measure_seconds(explainer.attribute, batch.values, measured=batch.measured)
    label = (
        f"predict without Why on {args.series:,} stays, {command_seconds:.0f} s, over attribute alone, {seconds:.0f} s"
    )
    yield check_target(label, command_seconds / seconds, maximum=1.5)


def benchmark_memory(directory, args):
    """Compare the peak at two sizes, from an empty cache. Small models and one draw suffice, as their cost is fixed."""
    directory /= "memory"
    command = [*train_models(directory, 12, 8, 8), "--model.n_samples=1", "--data.batch_size=500"]
    counts = args.series, 10 * args.series
    peaks = [
        run_command(directory, *command, "--data.path", write_stays(directory / "stays.h5", count, 12, 0.05)).peak_mb
        for count in counts
    ]
    label = f"peak memory for {counts[1]:,} series, {peaks[1]:.0f} MB, over {counts[0]:,}, {peaks[0]:.0f} MB"
    yield check_target(label, peaks[1] / peaks[0], maximum=1.2)


def benchmark_ranks(directory, args):
    """Compare one rank with two, from the first batch to the merged file."""
    command = [
        *train_models(directory),
        "--output=scores.h5",
        "--overwrite",
        "--trainer.accelerator=cpu",
        "--trainer.logger=false",
    ]
    for series_count in (args.series // 5, args.series):
        path, seconds = write_stays(directory / "stays.h5", series_count, 37), []
        for rank_count in (1, 2) * args.repeats:
            run = run_command(
                directory, *command, "--data.path", path, "--trainer.devices", rank_count, OMP_NUM_THREADS="1"
            )
            seconds.append(float(run.find_matches(r"^explained .* in ([\d.]+) s")[0]))
            print(f"{rank_count} one-thread ranks: {seconds[-1]} s, and {run.seconds:.1f} s from start to exit")
        yield check_target(
            f"{series_count:,} stays: one rank over two", min(seconds[::2]) / min(seconds[1::2]), minimum=1.7
        )


def train_epoch(model, optimizer, data):
    for batch in data.batches("train"):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()


def benchmark_training(directory, args):
    data = Table(str(write_stays(directory / "stays.h5", args.series // 10, 37)), cache=None)
    for hidden_size in (64, 150):
        seconds = []
        for model_class in (fitlight.Generator, fitlight.BlackBox):
            model = model_class.for_data(data, hidden_size=hidden_size)
            model.log = lambda *args, **kwargs: None
            seconds.append(measure_best_seconds(train_epoch, model, model.configure_optimizers()["optimizer"], data))
        label = f"width {hidden_size}: a generator epoch, {seconds[0]:.2f} s, over a black-box epoch"
        yield check_target(label, seconds[0] / seconds[1], maximum=4)


if __name__ == "__main__":
    parts = {
        "command": benchmark_command,
        "memory": benchmark_memory,
        "ranks": benchmark_ranks,
        "training": benchmark_training,
    }
    parser = create_parser(__doc__, parts)
    parser.add_argument("--series", type=int, default=20_000, help="The other sizes are fixed multiples of it.")
    parser.add_argument("--repeats", type=int, default=2, help="The ranks' times are the best of this many runs.")
    args = parser.parse_args()
    silence_lightning()
    with open_work_directory() as directory:
        exit_with_status(is_met for part in args.parts for is_met in parts[part](directory, args))
