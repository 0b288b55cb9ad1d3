"""Outputs keep the permissions and the time format of their source, and a killed process leaves no patient data."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from fitlight import open_scores
from fitlight.__main__ import main
from tests.support.stays import make_stays

PREDICT_ARGUMENTS = [
    *("predict", "--config", "fit_table.yaml", "--data.id", "stay", "--data.time", "hour"),
    *("--data.preparation", "{features: [hr], mean: 80, scale: 10, fill: forward}"),
    *("--own.class_path", "torch.nn.Linear", "--own.arguments", "{in_features: 1, out_features: 1}"),
    *("--own.task", "binary", "--own.output", "logits", "--blackbox", "weights.pt", "--generator", "mean"),
    *("--figures", "1", "--output", "scores.h5", "--trainer.enable_progress_bar", "false"),
]
KILLED_LOAD_SCRIPT = """
import os, pathlib, signal
from unittest.mock import patch

import fitlight
from fitlight.io.files import create_temporary_directory

patch("fitlight.data.disk.MAX_SPOOL_MEMORY_BYTES", 0).start()
patch("fitlight.data.sources.table.assembly.summarise_cohort", lambda *_: os.kill(os.getpid(), signal.SIGKILL)).start()
with create_temporary_directory() as directory:
    pathlib.Path(directory, "spilled").write_text("rows")
    fitlight.read_table("data.csv", id="stay", time="hour")
"""
DST_TRANSITION = pd.date_range("2024-03-31 00:00", periods=6, freq="h", tz="Europe/Berlin")
TIME_FORMATS = {
    "negative integers": (range(-6, 0), [], "hour -3:"),
    "fractions": ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], ["--data.step", "0.1"], "hour 0.4:"),
    "durations": (pd.to_timedelta(range(-2, 4), "h"), ["--data.step", "1h"], "hour 1:"),
    "dates": (pd.date_range("2024-03-01", periods=6), ["--data.step", "1d"], "2024-03-04:"),
    "time zone": (DST_TRANSITION, ["--data.step", "1h"], "2024-03-31 04:00:"),
    "time zone option": (
        DST_TRANSITION.tz_localize(None),
        ["--data.step", "1h", "--data.timezone", "Europe/Berlin"],
        "2024-03-31 04:00:",
    ),
    "UTC offset": (
        pd.date_range("2024-03-01 04:00+05:30", periods=6, freq="4h"),
        ["--data.step", "4h"],
        "03-01 16:00+05:30",
    ),
}


def run_predict(data_path, *options):
    torch.save({"weight": torch.ones(1, 1), "bias": torch.zeros(1)}, "weights.pt")
    main([*PREDICT_ARGUMENTS, "--data.path", data_path, *options])


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.fixture(scope="module")
def private_run_directory(tmp_path_factory):
    """Run `predict` on a table that only its owner can read, and return the working directory."""
    torch.manual_seed(0)
    with chdir(tmp_path_factory.mktemp("private")):
        make_stays(5).to_csv("data.csv", index=False)
        Path("data.csv").chmod(0o600)
        run_predict("data.csv")
        return Path.cwd()


def test_outputs_of_private_table_are_private(private_run_directory, monkeypatch):
    monkeypatch.chdir(private_run_directory)
    main(
        ["show", "scores.h5", "--figure", "a.png", "--html", "a.html", "--table", "a.parquet", "--tensorboard", "board"]
    )
    outputs = [*Path().glob("data/cache/*"), *Path().glob("**/*figures*"), *Path().glob("a.*"), "scores.h5"]
    assert len(outputs) == 7
    assert set(map(get_mode, outputs)) == {0o600}


def test_overwritten_output_stays_private(private_run_directory):
    shutil.copytree(private_run_directory, ".", dirs_exist_ok=True)
    Path("data.csv").chmod(0o644)
    run_predict("data.csv", "--overwrite")
    assert get_mode("scores.h5") == 0o600


def test_killed_load_leaves_no_temporary_files():
    make_stays(50).to_csv("data.csv", index=False)
    temporary_directory = Path("temporary")
    temporary_directory.mkdir()
    process = subprocess.run([sys.executable, "-c", KILLED_LOAD_SCRIPT], env=os.environ | {"TMPDIR": "temporary"})
    assert process.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 5
    while any(temporary_directory.glob("tmp*")) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [path for path in temporary_directory.rglob("*") if path.is_file()] == []


@pytest.fixture(scope="module", params=TIME_FORMATS)
def time_format_run(request, tmp_path_factory):
    """Run `predict` and `show` on one stay with times in each format, and return the input and outputs."""
    times, options, expected_time = TIME_FORMATS[request.param]
    rows = make_stays(1).assign(hour=times)[["stay", "hour", "hr"]].astype({"stay": str})
    rows.loc[3, "hr"] = 100  # The story names the step of the highest risk.
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("times")
    with chdir(directory), redirect_stdout(StringIO()) as stdout:
        rows.to_parquet("data.parquet")
        run_predict("data.parquet", *options, "--figures", "0")
        main(["show", "scores.h5", "--series", "0", "--table", "table.parquet"])
    return SimpleNamespace(rows=rows, directory=directory, stdout=stdout.getvalue(), expected_time=expected_time)


def test_story_prints_time_in_source_format(time_format_run):
    assert time_format_run.expected_time in time_format_run.stdout.splitlines()[-2]


def test_exported_table_joins_source_on_id_and_time(time_format_run):
    exported = pd.read_parquet(time_format_run.directory / "table.parquet")
    joined = time_format_run.rows.merge(exported, left_on=["stay", "hour"], right_on=["series", "time"])
    assert joined.value.tolist() == pytest.approx(time_format_run.rows.hr.tolist())
    assert joined.step.tolist() == list(range(6))


def test_formatted_time_parses_to_same_step(time_format_run):
    with open_scores(time_format_run.directory / "scores.h5") as scores:
        time_axis = scores.get_time_axis("0")
        assert time_axis.find_step(time_axis.format_step(4).removeprefix("hour "), 6) == 4
