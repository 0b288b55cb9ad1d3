"""The examples in README.md and docs/ run."""

import contextlib
import re
import shlex
import shutil
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fitlight
from fitlight.__main__ import main
from tests.support import model_zoo
from tests.support.challenge2012 import write_set
from tests.support.helpers import assert_close

ROOT = Path(__file__).parents[2]
OWN_MODEL_PAGE = "docs/own-model.md"


def read_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    return blocks


def read_command_lines(page):
    return "".join(read_code_blocks(page, "console")).replace("\\\n", "").splitlines()


def run_python_blocks(page, **namespace):
    """Execute the Python blocks of `page` as one script, and return its globals."""
    exec("".join(read_code_blocks(page, "python")), namespace)
    return namespace


def run_commands(page):
    """Run the commands of `page`, without the figures of `predict`."""
    for line in read_command_lines(page):
        command, *arguments = shlex.split(line, comments=True)[1:]
        main([command, *arguments, *(["--figures", "0"] if command == "predict" else [])])


def assert_commands_write_scores(page):
    """Run the `predict` commands of `page`, and check that each writes a file with a positive score."""
    lines = read_command_lines(page)
    for line in lines:
        main([*shlex.split(line)[1:], "--figures", "1", "--trainer.enable_progress_bar", "false"])
    paths = list(Path("lightning_logs").rglob("scores.h5"))
    assert len(paths) == len(lines)
    for path in paths:
        with fitlight.open_scores(path) as result:
            assert np.nanmax(result["scores"]) > 0


def write_example_files():
    """Write the data files that the documented commands read to the working directory."""
    start_time = datetime(2024, 5, 1)
    x = np.random.default_rng(0).normal([85, 2], [15, 0.5], (16, 6, 2)).round(1)
    readings = [(stay, hour, *x[stay, hour]) for stay in range(16) for hour in range(6)]
    wide_rows = [
        f"{stay:03},{hour},{hr},{lactate if hour % 2 else ''},{'ICU' if hour < 4 else 'CCU'},{50 + stay},{stay % 2}"
        for stay, hour, hr, lactate in readings
    ]
    long_rows = [
        f"{stay},{start_time + timedelta(minutes=50 * step)},{variable},{value}"
        for stay, step, *values in readings
        for variable, value in zip("ab", values, strict=True)
    ]
    stay_rows = [
        f"{stay},{stay % 2},{50 + stay},{start_time + timedelta(hours=4 if stay < 8 else 9) if stay % 2 else ''}"
        for stay in range(16)
    ]
    Path("old.csv").write_text("\n".join(["stay,hour,hr,lactate,ward,age,died", *wide_rows]))
    Path("new.csv").write_text("\n".join(["stay,hour,hr,lactate,ward,age", *(row[:-2] for row in wide_rows[:9])]))
    Path("long.csv").write_text("\n".join(["stay,charted,variable,value", *long_rows]))
    Path("stays.csv").write_text("\n".join(["stay,died,age,outcome_time", *stay_rows]))
    np.savez("arrays.npz", x=x, y=np.arange(16) % 2)


def test_readme_python_blocks_compute_scores():
    x = torch.randn(60, 10, 3)
    rows = np.arange(600)
    frame = pd.DataFrame(x.flatten(0, 1).numpy(), columns=[*"abc"])
    namespace = run_python_blocks(
        "README.md",
        model=model_zoo.PlainGRU(3),
        x=x,
        m=x > -1,
        x_train=x,
        m_train=torch.rand(x.shape) < 0.9,
        frame=frame.assign(stay=rows // 10, hour=rows % 10, died=rows // 10 % 2),
        preparation={"features": [*"abc"], "mean": 0, "scale": 1, "fill": "forward"},
    )
    assert namespace["scores"].shape == x.shape


def test_readme_commands_print_ranking_and_write_report(capsys):
    write_example_files()
    write_set(Path("DIRECTORY"), "a", 12)
    shutil.copy("old.csv", "stays.csv")
    run_commands("README.md")
    assert "What the model relies on" in capsys.readouterr().out
    assert Path("report.html").exists()


@pytest.mark.parametrize(
    ("page", "file_name"),
    [("docs/python.md", "scores.h5"), ("docs/methods.md", "monitor.pt"), ("docs/why.md", "waterfall.png")],
)
def test_python_blocks_write_expected_file(page, file_name):
    run_python_blocks(page)
    assert Path(file_name).exists()


@pytest.mark.usefixtures("two_threads")
def test_tutorial_recovers_simulated_causes(capsys):
    run_python_blocks("docs/tutorial.md")
    run_commands("docs/tutorial.md")
    stdout = capsys.readouterr().out
    assert set(re.findall(r"\| (\w+) +\| (?:value|static) ", stdout)[:3]) == {"map", "age", "lactate"}
    assert re.search(r"Series 807, hours 10 to 20: risk \S+ → \S+ map 88 → 52 added", stdout)


def test_own_data_commands_write_scores():
    write_example_files()
    assert_commands_write_scores("docs/own-data.md")


class ModelWithStatics(nn.Module):
    def __init__(self):
        super().__init__()
        # The recipes in the docs access these attributes by name.
        self.rnn = nn.GRU(1, 4, batch_first=True)
        self.start = nn.Linear(1, 4)
        self.out = nn.Linear(4, 1)

    def forward(self, x, statics):
        return self.out(self.rnn(x)[0][:, -1] + self.start(statics))


@pytest.fixture(scope="module")
def own_model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("own_model")


@pytest.fixture(scope="module")
def own_model_namespace(own_model_directory):
    torch.manual_seed(0)
    with contextlib.chdir(own_model_directory):
        write_example_files()
        return run_python_blocks(OWN_MODEL_PAGE)


def test_own_model_recipes_are_traced_and_match_prefix_evaluation(own_model_namespace):
    x = own_model_namespace["x"][:5]
    measured = own_model_namespace["measured"][:5]
    arguments = {"generator": own_model_namespace["generator"], "task": "binary", "output": "logits"}
    network_by_recipe = {
        "with_derived_columns": own_model_namespace["net"],
        "statics_as_second_argument": ModelWithStatics(),
        "nan_for_unmeasured": model_zoo.make_linear_model(lambda x: x.nan_to_num(-3), 2),
        "one_is_missing": model_zoo.TCN(),
        "channels_first": nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(2, 1, 3)),
        "initial_state_from_statics": ModelWithStatics(),
    }
    for recipe_name, network in network_by_recipe.items():
        recipe = own_model_namespace[recipe_name]
        traced = fitlight.FIT(fitlight.Adapter(network, recipe), **arguments)
        by_prefix = fitlight.FIT(fitlight.Adapter(network, recipe), **arguments, by_prefix=True)
        traced.check_predictions(x, recipe(network.eval(), x, measured), measured=measured)
        assert_close(traced.attribute(x, measured=measured), by_prefix.attribute(x, measured=measured))
        assert traced.path.startswith("linear"), recipe_name


def test_own_model_commands_write_scores(own_model_namespace, own_model_directory, monkeypatch):
    monkeypatch.chdir(own_model_directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_models.py").write_text(read_code_blocks(OWN_MODEL_PAGE, "python")[0].split("\nx, net")[0])
    Path("mine.yaml").write_text(read_code_blocks(OWN_MODEL_PAGE, "yaml")[0])
    torch.save(own_model_namespace["net"].state_dict(), "net.pt")
    assert_commands_write_scores(OWN_MODEL_PAGE)


def test_mimic_commands_write_scores(open_data):
    Path("mimic").symlink_to(open_data / "mimic-iv-demo")
    for config in (ROOT / "configs").glob("*_mimic_*.yaml"):  # A local config overrides the bundled one.
        Path(config.name).write_text(re.sub(r"max_epochs: \d+", "max_epochs: 1", config.read_text()))
    assert_commands_write_scores("docs/mimic.md")


def test_api_reference_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in fitlight.__all__ if not re.search(rf"fitlight\.{name}\b", text)] == []


def test_relative_links_resolve():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
