"""Timing, models, commands and target checks that the benchmarks share."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import h5py
import numpy as np
from torch import nn

import fitlight
from fitlight.data import PhysioNet2012

BINARY = {"task": "binary", "output": "logits"}
MULTICLASS = {"task": "multiclass", "output": "logits"}
ROLES = ("blackbox", "generator")
PAPER_SHAPES = [(48, 27, 150), (100, 3, 200)]
"""Step count, feature count and GRU width."""
ICU_MEASURED_SHARE = 0.23

# A child's ru_maxrss starts at its parent's, so the child prints its own peak.
LAUNCHER_SOURCE = """
import atexit, pathlib
from fitlight.__main__ import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
main()
"""


def create_parser(description, parts=None):
    """Return a script's argument parser, with a positional selection of `parts` if it has any."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if parts:
        parser.add_argument("parts", nargs="*", choices=list(parts), default=list(parts))
    return parser


def resolve_path(text):
    return Path(text).resolve()


@contextmanager
def open_work_directory(path=None):
    """Yield `path`, created if necessary, or a temporary directory if it is None."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = path or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        yield directory


def check_target(name, value, minimum=None, maximum=None):
    """Print `value` beside its target, and return whether it meets the target."""
    is_met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
    limits = {"at least": minimum, "at most": maximum}
    target = " and ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)
    print(f"==> {name}: {value:.4g} (target: {target}){'' if is_met else ' MISSED'}", flush=True)
    return is_met


def exit_with_status(checks):
    """Exhaust the iterable `checks`, and exit with status 1 if any target was missed."""
    sys.exit(False in [bool(is_met) for is_met in checks])


def measure_seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def measure_best_seconds(function, *args, repeats=3, **kwargs):
    return min(measure_seconds(function, *args, **kwargs) for _ in range(repeats))


def read_memory_mb(field):
    """Return this process's current (`VmRSS`) or peak (`VmHWM`) memory, on Linux."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak_memory():
    """Reset this process's peak memory, and return its current memory in MB."""
    Path("/proc/self/clear_refs").write_text("5")
    return read_memory_mb("VmRSS")


@contextmanager
def patch_function(module, function, replacement):
    """Replace `function` in `module`. Raise an error if the module lacks it, or if nothing calls `replacement`."""
    was_called = False

    def call_replacement(*args, **kwargs):
        nonlocal was_called
        was_called = True
        return replacement(*args, **kwargs)

    with patch.object(module, function.__name__, call_replacement):
        yield
    if not was_called:
        raise RuntimeError(f"{module.__name__}.{function.__name__} was patched but never called")


def create_paper_model(feature_count, hidden_size, rnn_class=nn.GRU):
    """Return the paper's black box, with two classes. It is untrained, as weights do not affect the time."""
    head = nn.Sequential(nn.BatchNorm1d(hidden_size), nn.ReLU(), nn.Dropout(), nn.Linear(hidden_size, 2))
    return fitlight.Recurrent(rnn_class(feature_count, hidden_size, batch_first=True), head).eval()


def create_generator(x):
    """Return the default generator after one epoch on a slice of `x`."""
    with warnings.catch_warnings(action="ignore"):
        return fitlight.fit_generator(x[:50, :50], measured="all", max_epochs=1)


class Transformer(nn.Module):
    """A Transformer that returns its last step. The shortcut applies only if it is `causal`."""

    def __init__(self, feature_count, causal=False):
        super().__init__()
        self.embed, self.head, self.causal = nn.Linear(feature_count, 32), nn.Linear(32, 2), causal
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if self.causal else None
        return self.head(self.layers(self.embed(x), mask)[:, -1])


def write_stays(path, series_count, feature_count, measured_share=ICU_MEASURED_SHARE):
    """Write labelled random walks of 48 steps to the HDF5 file `path`, and return `path`."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["y"] = np.arange(series_count) % 2
        x = file.create_dataset("x", (series_count, 48, feature_count), np.float32)
        for start in range(0, series_count, 5000):
            walks = rng.standard_normal(x[start : start + 5000].shape, np.float32).cumsum(1)
            x[start : start + 5000] = np.where(rng.random(walks.shape) < measured_share, walks, np.nan)
    return path


class CommandResult(NamedTuple):
    seconds: float
    peak_mb: float
    stdout: str

    def find_matches(self, pattern):
        """Return all matches of `pattern` in `stdout`. Raise an error if there are none."""
        if matches := re.findall(pattern, self.stdout, re.MULTILINE):
            return matches
        raise RuntimeError(f"pattern {pattern!r} is not in the command's output:\n{self.stdout}")


def run_command(directory, *args, **environment):
    """Run `fitlight` with `args` in `directory`, with additional `environment` variables."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "run_fitlight.py").write_text(LAUNCHER_SOURCE)
    command = [sys.executable, "run_fitlight.py", *map(str, args)]
    if "--help" not in args:
        command.append("--trainer.enable_progress_bar=false")
    start = time.perf_counter()
    stdout = subprocess.check_output(command, cwd=directory, env=os.environ | environment, text=True)
    return CommandResult(time.perf_counter() - start, int(re.search(r"VmHWM:\s+(\d+)", stdout)[1]) / 1024, stdout)


def get_checkpoint_path(directory, role, data_name):
    return Path(directory) / f"lightning_logs/{role}_{data_name}/version_0/checkpoints/best.ckpt"


def load_models(directory, data_name):
    """Return the black box and the generator that were trained in `directory`."""
    blackbox_path, generator_path = (get_checkpoint_path(directory, role, data_name) for role in ROLES)
    return fitlight.BlackBox.load(blackbox_path), fitlight.load_generator(generator_path)


def predict_physionet2012(directory, root, *options):
    """Run `predict` on Challenge 2012, which trains the models that `directory` lacks."""
    arguments = ["--config=fit_physionet2012.yaml", f"--data.root={root}", "--output=scores.h5", "--overwrite"]
    return run_command(directory, "predict", *arguments, *options)


def load_physionet2012(directory, root):
    """Return Challenge 2012's black box, generator and data set. The models are trained only if they are missing."""
    if not all(get_checkpoint_path(directory, role, "physionet2012").exists() for role in ROLES):
        predict_physionet2012(directory, root, "--why=false")
    return *load_models(directory, "physionet2012"), PhysioNet2012(str(root), cache=str(directory / "data/cache"))
