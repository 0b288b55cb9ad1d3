"""The time and peak memory of every feature, on Linux.

python benchmarks/everything.py [WORD ...] [--data DIRECTORY] [--series N]

Each case runs on a small and a large input, from Python and as a command, in a process that is forked after the
imports. The imports' time is printed first. DIRECTORY holds the open ICU data sets. WORDs select cases by name.
An input is `count` stays of 48 hours and 37 features, 23% measured. Training and files use 20 times as many.
"""

import contextlib
import io
import multiprocessing
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import captum.attr  # noqa: F401
import h5py
import numpy as np
import pytorch_lightning as pl
import torch
from common import (
    BINARY,
    ICU_MEASURED_SHARE,
    MULTICLASS,
    Transformer,
    check_target,
    create_generator,
    create_paper_model,
    create_parser,
    get_checkpoint_path,
    measure_seconds,
    open_work_directory,
    patch_function,
    read_memory_mb,
    reset_peak_memory,
    resolve_path,
    run_command,
    write_stays,
)
from torch import nn

import fitlight
import fitlight.cli.evaluate
import fitlight.cli.predict
import fitlight.reporting.plots.tensorboard_export
from fitlight import data
from fitlight.__main__ import main
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.reporting.page import render_page
from fitlight.results.storage import shard_directory
from fitlight.results.storage.scores_file import merge_shards
from fitlight.runs.trainer import silence_lightning

TRAINING_COUNT = 100
FILE_SIZE_FACTOR = 20
NO_REPORT_OPTIONS = ["--figures=0", "--trainer.logger=false", "--output=bare.h5", "--overwrite"]
MODEL_CLASSES = {"blackbox": fitlight.BlackBox, "generator": fitlight.Generator, "retain": fitlight.Retain}
OTHER_SHAPES = {
    "fit, 100 features": (1, 48, 100, partial(create_paper_model, 100, 150)),
    "fit, 2,000 steps": (10, 2000, 10, partial(create_paper_model, 10, 64)),
    "fit, LSTM": (1, 48, 37, partial(create_paper_model, 37, 150, nn.LSTM)),
    "fit, Transformer": (10, 48, 37, partial(Transformer, 37)),
}
"""The divisor of the series count, the step count, the feature count and the model factory."""


def create_window_model():
    return fitlight.Window(nn.Sequential(nn.Linear(60, 32), nn.Tanh(), nn.Linear(32, 2)), 6, flatten=True)


def create_adapter_model():
    return fitlight.Adapter(create_paper_model(74, 150), lambda net, x, measured: net(torch.cat([x, x * measured], -1)))


OTHER_MODELS = {
    "fit, causal Transformer": (fitlight.FIT, 48, 37, partial(Transformer, 37, causal=True)),
    "fit, Adapter": (fitlight.FIT, 48, 37, create_adapter_model),
    "fit, Window": (fitlight.FIT, 48, 10, create_window_model),
    "why, causal Transformer": (fitlight.Why, 48, 37, partial(Transformer, 37, causal=True)),
    "lime, 500 features": (fitlight.LIME, 48, 500, partial(create_paper_model, 500, 150)),
    "dynamask, Window, 200 steps": (fitlight.Dynamask, 200, 10, create_window_model),
    "dynamask, Window, 800 steps": (fitlight.Dynamask, 800, 10, create_window_model),
}
"""The method, the step count, the feature count and the model factory."""


def load_model(role):
    return MODEL_CLASSES[role].load(get_checkpoint_path(".", role, "table"))


def load_stays(count):
    """Return `count` stays, scaled as in the black box's training."""
    return data.Table(f"{count}.h5", cache=None).prepare_for(load_model("blackbox").trained_on).tensors("all")


def create_background():
    batch = load_stays(TRAINING_COUNT)
    return fitlight.Background(batch.values, measured=batch.measured)


def create_explainer(name):
    method = fitlight.METHODS[name]
    distribution = load_model("generator") if issubclass(method, GeneratorMethod) else create_background()
    return method(load_model("retain" if name == "retain" else "blackbox"), distribution, **BINARY)


# Each prepare_* function does a case's untimed setup, and returns the callable to time.


def prepare_command(command, *options):
    progress_options = [] if command in ("show", "why") else ["--trainer.enable_progress_bar=false"]
    return partial(main, [command, *map(str, options), *progress_options])


def prepare_explain_command(command, options, count, role="blackbox"):
    models = [
        f"--blackbox={get_checkpoint_path('.', role, 'table')}",
        f"--generator={get_checkpoint_path('.', 'generator', 'table')}",
    ]
    return prepare_command(
        command, "--config=fit_table.yaml", f"--data.path={count}.h5", "--data.split=all", *models, *options
    )


def prepare_scores_command(command, options, count):
    return prepare_command(command, f"scores{count}.h5", *options)


def prepare_fit_command(role, *options):
    config = "retain.yaml" if role == "retain" else f"{role}_table.yaml"
    return prepare_command("fit", "--config", config, *options, "--trainer.max_epochs=1")


def prepare_attribute(name, count):
    batch = load_stays(count)
    return partial(create_explainer(name).attribute, batch.values, measured=batch.measured)


def prepare_why(start, count):
    blackbox, batch = load_model("blackbox"), load_stays(count)
    background = data.Table(f"{TRAINING_COUNT}.h5", cache=None).get_background(blackbox.trained_on)
    explainer = fitlight.Why(blackbox, background, **BINARY)
    return partial(explainer.explain, batch.values, measured=batch.measured, start=start, end=36)


def prepare_other_shape(divisor, step_count, feature_count, create_model, count):
    x = torch.randn(max(1, count // divisor), step_count, feature_count)
    explainer = fitlight.FIT(create_model(), create_generator(torch.randn(20, 9, feature_count)), **MULTICLASS)
    return partial(explainer.attribute, x, measured=torch.rand(x.shape) < ICU_MEASURED_SHARE)


def prepare_other_model(method, step_count, feature_count, create_model, count):
    x, training = torch.randn(max(1, count // 10), step_count, feature_count), torch.randn(20, 9, feature_count)
    distribution = (
        create_generator(training) if method is fitlight.FIT else fitlight.Background(training, measured="all")
    )
    explainer = method(create_model(), distribution, **MULTICLASS)
    return partial(explainer.explain, x, measured=torch.rand(x.shape) < ICU_MEASURED_SHARE)


def prepare_table_call(function, count):
    return partial(function, create_explainer("fit"), fitlight.read_table(f"{count}.h5", split="all"))


def prepare_scores_call(function, count):
    return partial(function, fitlight.open_scores(f"scores{count}.h5"))


def prepare_evaluation(count):
    batch = load_stays(count)
    return partial(
        fitlight.evaluate, create_explainer("fit"), batch.values, measured=batch.measured, labels=batch.labels
    )


def prepare_monitor(count):
    monitor, batch = fitlight.Monitor(create_explainer("fit")), load_stays(count)
    return lambda: [monitor.update(batch.values[:, step], measured=batch.measured[:, step]) for step in range(48)]


def prepare_monitor_why(count):
    monitor, batch = fitlight.Monitor(create_explainer("fit"), create_background()), load_stays(count)
    for step in range(12):
        monitor.update(batch.values[:, step], measured=batch.measured[:, step])
    return lambda: [monitor.why(patient) for patient in range(min(count, 10))]


def prepare_training(role, count):
    trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    source = data.Table(f"{FILE_SIZE_FACTOR * count}.h5", cache=None)
    return lambda: trainer.fit(MODEL_CLASSES[role].for_data(source), source)


def prepare_training_command(role, count):
    return prepare_fit_command(
        role, "--data=Table", f"--data.path={FILE_SIZE_FACTOR * count}.h5", "--trainer.default_root_dir=timed"
    )


def prepare_loading(source_class, get_settings, count):
    settings = get_settings(count)
    return settings and (lambda: source_class(**settings, cache=None).cohort)


def prepare_loading_command(source_class, get_settings, count):
    if not (settings := get_settings(count)):
        return None
    options = [f"--data.{name}={value}" for name, value in (settings | {"cache": tempfile.mkdtemp(dir=".")}).items()]
    return prepare_fit_command("blackbox", "--data", source_class.__name__, *options, "--trainer.fast_dev_run=1")


def measure_merge_seconds(count):
    """Return the time that `predict` spends on merging its shards."""
    seconds = []
    options = ["--method=change", "--trainer.logger=false", f"--output=merged{count}.h5"]
    with patch_function(
        shard_directory, merge_shards, lambda *args: seconds.append(measure_seconds(merge_shards, *args))
    ):
        prepare_explain_command("predict", options, FILE_SIZE_FACTOR * count)()
    return seconds[0]


def list_sources(root):
    """Return each source's class, and a function from the count to its settings, or to None if it lacks that size."""
    sources = {
        source.__name__: (source, lambda count: {"n_series": FILE_SIZE_FACTOR * count})
        for source in (data.State, data.Spike, data.Switch)
    }
    sources["arrays"] = data.Table, lambda count: {"path": f"{FILE_SIZE_FACTOR * count}.h5"}
    sources["CSV"] = (
        data.Table,
        lambda count: {"path": f"{FILE_SIZE_FACTOR * count}.csv", "id": "id", "time": "time", "label": "y"},
    )
    if root:
        sources["Challenge 2012"] = (
            data.PhysioNet2012,
            lambda count: {"root": f"{root}/physionet2012", "sets": ["a", "b"] if count > 1 else ["a"]},
        )
        sources["Challenge 2019"] = (
            data.PhysioNet2019,
            lambda count: {"root": f"{root}/physionet2019"} if count > 1 else None,
        )
        sources["MIMIC demos"] = data.MIMIC, lambda count: {"root": f"{root}/mimic-{'iv' if count > 1 else 'iii'}-demo"}
    return sources


def list_cases(root):
    """Return each case's two prepare functions, for Python and for the command. Each takes the count, or is None."""
    cases = {}
    for name in fitlight.METHODS:
        options, role = (
            ["--method", name, *NO_REPORT_OPTIONS, "--why=false"],
            "retain" if name == "retain" else "blackbox",
        )
        cases[name] = partial(prepare_attribute, name), partial(prepare_explain_command, "predict", options, role=role)
    cases["fit with Why"] = (
        partial(prepare_table_call, fitlight.FIT.explain),
        partial(prepare_explain_command, "predict", NO_REPORT_OPTIONS),
    )
    for name, start, options in (("why, 12 hours", 24, ["--from=24"]), ("why, the level", None, [])):
        cases[name] = (
            partial(prepare_why, start),
            partial(prepare_scores_command, "why", ["--series=0", *options, "--to=36"]),
        )
    cases |= {name: (partial(prepare_other_shape, *case), None) for name, case in OTHER_SHAPES.items()}
    cases |= {name: (partial(prepare_other_model, *case), None) for name, case in OTHER_MODELS.items()}
    cases["monitor, 48 steps"] = prepare_monitor, None
    cases["monitor's why, up to ten"] = prepare_monitor_why, None
    cases["evaluating a generator"] = (
        partial(prepare_table_call, lambda fit, table: fitlight.judge_generator(fit.generator, table)),
        None,
    )
    for role in MODEL_CLASSES:
        cases[f"an epoch of the {role}"] = partial(prepare_training, role), partial(prepare_training_command, role)
    for name, source in list_sources(root).items():
        cases[f"loading {name}"] = partial(prepare_loading, *source), partial(prepare_loading_command, *source)
    cases["evaluating fit"] = prepare_evaluation, partial(prepare_explain_command, "evaluate", ["--method=fit"])
    cases["merging"] = measure_merge_seconds, None
    cases["the audit"] = None, partial(prepare_scores_command, "show", [])
    reports = {
        "a series' figure": (
            lambda result: result.plot("0").savefig("figure.png"),
            ["--series=0", "--figure=figure.png"],
        ),
        "the page": (render_page, ["--html=report.html"]),
        "a waterfall": (lambda result: result.plot_waterfall("0").savefig("figure.png"), None),
        "a data frame": (lambda result: result.to_frame(), None),
        "the tidy table": (lambda result: result.export("table.parquet"), ["--table=table.parquet"]),
    }
    for name, (function, options) in reports.items():
        cases[name] = (
            partial(prepare_scores_call, function),
            options and partial(prepare_scores_command, "show", [*options, "--overwrite"]),
        )
    return cases


def measure_case(prepare, count, queue):
    """Put a table cell on `queue`. `prepare` returns a callable to time, a time that it measured itself, or None."""
    with contextlib.redirect_stdout(io.StringIO()):
        job = prepare(count)
        if callable(job):
            initial_mb = reset_peak_memory()
            queue.put(f"{measure_seconds(job):.2f} s, {read_memory_mb('VmHWM') - initial_mb:.0f} MB")
        else:
            queue.put(f"{job:.2f} s" if job else "–")


def measure_in_fork(prepare, count):
    """Return a case's table cell, measured in a forked process."""
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    process = context.Process(target=measure_case, args=(prepare, count, queue))
    process.start()
    process.join()
    return "failed" if process.exitcode else queue.get()


def write_inputs(large_count):
    """Write the data files, checkpoints and scores files that the cases read."""
    for count in {1, large_count, TRAINING_COUNT, FILE_SIZE_FACTOR, FILE_SIZE_FACTOR * large_count}:
        with h5py.File(write_stays(Path(f"{count}.h5"), count, 37)) as file:
            index = np.indices((count, 48)).reshape(2, -1)
            rows = np.column_stack([*index, file["y"][:][index[0]], file["x"][:].reshape(-1, 37)])
        header = ",".join(["id,time,y", *(f"x{feature}" for feature in range(37))])
        np.savetxt(f"{count}.csv", rows, "%.4g", ",", header=header, comments="")
    for role in MODEL_CLASSES:
        size_options = ["--model.hidden_size=150"] if role == "blackbox" else []
        prepare_fit_command(role, "--data=Table", f"--data.path={TRAINING_COUNT}.h5", *size_options)()
    for count in (1, large_count):
        options = ["--model.n_samples=1", "--trainer.logger=false", f"--output=scores{count}.h5"]
        prepare_explain_command("predict", options, FILE_SIZE_FACTOR * count)()


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--data", type=resolve_path)
    parser.add_argument("--series", type=int, default=100, help="The large input's count, at least 2.")
    args = parser.parse_args()
    silence_lightning()
    warnings.simplefilter("ignore")
    with open_work_directory() as directory, contextlib.chdir(directory):
        is_success = check_target("seconds for fitlight --help", run_command(directory, "--help").seconds, maximum=1)
        print(f"the imports of predict take {run_command(directory, 'predict', '--help').seconds:.1f} s", flush=True)
        if measure_in_fork(write_inputs, args.series) == "failed":
            sys.exit("write_inputs failed")
        print(
            "| feature | Python, small | Python, large | command, small | command, large |\n" + "|---" * 5 + "|",
            flush=True,
        )
        for name, prepare_functions in list_cases(args.data).items():
            if not args.words or any(word in name for word in args.words):
                cells = [
                    measure_in_fork(prepare, count) if prepare else "–"
                    for prepare in prepare_functions
                    for count in (1, args.series)
                ]
                print("|", " | ".join([name, *cells]), "|", flush=True)
                is_success &= "failed" not in cells
    sys.exit(not is_success)
