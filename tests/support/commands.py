"""Running the `fitlight` commands in the test process, and the small projects that they run on."""

import io
import json
import shutil
import sys
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import fitlight
from fitlight.__main__ import main

QUIET = ["--trainer.enable_progress_bar", "false"]
STATE_DATA = ["--data.n_series", "30", "--data.n_steps", "10", *QUIET]
SWITCH_DATA = ["--data.n_series", "25", "--data.n_steps", "14", *QUIET]
PREDICT_STATE = ["predict", "--config", "fit_state.yaml", *STATE_DATA, "--figures", "0"]
PREDICT_SWITCH = ["predict", "--config", "fit_switch.yaml", *SWITCH_DATA, "--figures", "0", "--trainer.logger", "false"]
PREDICT_TABLE = ["predict", "--config", "fit_table.yaml", *QUIET, "--figures", "0"]
TABLE_COLUMNS = ["--data.id", "stay", "--data.time", "hour"]
STAYS_DATA = ["--data.path", "stays.csv", *TABLE_COLUMNS, "--data.label", "died"]
FIT_ARGUMENTS_BY_DATASET = {
    "state": (["blackbox.yaml", "generator_state.yaml"], [*STATE_DATA, "--trainer.max_epochs", "4"]),
    "switch": (
        ["blackbox_switch.yaml", "generator_switch.yaml", "retain.yaml"],
        ["--data", "Switch", *SWITCH_DATA, "--trainer.max_epochs", "3"],
    ),
}
RISK_MODULE_SOURCE = """
def risk(x):
    return 3 * x[:, -1, 0] + 2 * x[:, -1, 1] * x[:, -1, 2] - 1
"""
RISK_PREPARATION = {"features": ["hr", "lab", "sex=M"], "mean": [80, 2, 0], "scale": [10, 1, 1], "fill": "forward"}
PREDICT_RISK = [
    *(*PREDICT_TABLE, *STAYS_DATA, "--data.group", "patient", "--data.preparation", json.dumps(RISK_PREPARATION)),
    *("--own.class_path", "user_models.risk", "--own.task", "binary", "--own.output", "logits", "--generator", "mean"),
]


def run_command(*arguments):
    """Run `fitlight` with `arguments`, and return its standard output."""
    with redirect_stdout(io.StringIO()) as stdout:
        main(list(map(str, arguments)))
    return stdout.getvalue()


def assert_one_line_error(arguments, pattern):
    """Assert that the command exits with one line that matches `pattern`, and leaves no scores file or shard."""
    with pytest.raises(SystemExit, match=f"^fitlight: error: .*{pattern}") as exit_info:
        run_command(*arguments)
    assert "\n" not in exit_info.value.code
    assert not list(Path().rglob("*.h5*"))


def parse_table_rows(text):
    """Return the cells of each row of the Markdown tables in `text`, headers included."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def read_method_records(path):
    """Return the records of an evaluation's JSON file, by method spec."""
    return json.loads(Path(path).read_text())["methods"]


def get_checkpoint_path(role, version=0, dataset="state"):
    return f"lightning_logs/{role}_{dataset}/version_{version}/checkpoints/best.ckpt"


@contextmanager
def enter_project(directory, template=None):
    """Work in `directory`, filled from any `template`, with seed 0. Imports of `user_models` are undone on exit."""
    if template:
        shutil.copytree(template, directory, dirs_exist_ok=True)
    torch.manual_seed(0)
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        try:
            yield directory
        finally:
            sys.modules.pop("user_models", None)


def build_trained_project(tmp_path_factory, dataset):
    """Return a template directory with trained models of `state` or `switch`. It is built once in each session."""
    template = tmp_path_factory.getbasetemp() / f"{dataset}_template"
    if not template.exists():
        configs, arguments = FIT_ARGUMENTS_BY_DATASET[dataset]
        with enter_project(tmp_path_factory.mktemp(dataset)) as directory:
            for config in configs:
                run_command("fit", "--config", config, *arguments)
        directory.rename(template)
    return template


def write_stays_table(cause="hr", stay_count=40, format_time=lambda step: step - 2):
    """Write `stays.csv`, whose label depends on `cause`: the last `hr`, the `sex`, or an early order of `lab`."""
    rng = np.random.default_rng(0)
    lines = ["stay,patient,hour,hr,lab,sex,died"]
    for stay in range(stay_count):
        heart_rates = rng.normal(rng.normal(80, 8), 4, 8).round()
        is_ordered = rng.random(8) < 0.25
        is_male = rng.random() < 0.5
        died = int({"hr": heart_rates[-1] > 82, "sex": is_male, "lab": is_ordered[:3].any()}[cause])
        for step in range(8):
            lab = f"{rng.normal(2, 1):.1f}" if is_ordered[step] else ""
            sex = "M" if is_male else "F"
            lines.append(f"s{stay},p{stay // 2},{format_time(step)},{heart_rates[step]},{lab},{sex},{died}")
    Path("stays.csv").write_text("\n".join(lines))


def build_risk_project(tmp_path_factory):
    """Return a template directory with `stays.csv`, a risk function and its `scores.h5`. It is built once."""
    template = tmp_path_factory.getbasetemp() / "risk_template"
    if not template.exists():
        with enter_project(tmp_path_factory.mktemp("risk")) as directory:
            Path("user_models.py").write_text(RISK_MODULE_SOURCE)
            write_stays_table()
            run_command(*PREDICT_RISK, "--output", "scores.h5")
        directory.rename(template)
    return template


def write_scores_file(explainer, x, measured, batch_size, **module_arguments):
    """Write `scores.h5` with an `ExplainModule` under a plain Trainer."""
    trainer = pl.Trainer(
        accelerator="cpu", callbacks=[fitlight.ScoresWriter("scores.h5")], logger=False, enable_progress_bar=False
    )
    loader = DataLoader(list(zip(x, measured, strict=True)), batch_size)
    trainer.predict(fitlight.ExplainModule(explainer, **module_arguments), loader, return_predictions=False)


def write_vitals_table():
    """Write `stays.csv` with 20 stays of 6 hours, and return its values, shaped [stay, step, (hr, map)]."""
    raw = np.random.default_rng(0).normal([80, 70], [10, 5], (20, 6, 2)).round(1)
    raw[:, [0, 3], 1] = np.nan
    rows = [
        f"{stay:03},{step + 2},{heart_rate},{pressure},{stay % 2}"
        for stay, series in enumerate(raw)
        for step, (heart_rate, pressure) in enumerate(series)
    ]
    Path("stays.csv").write_text("\n".join(["stay,hour,hr,map,died", *rows]))
    return raw
