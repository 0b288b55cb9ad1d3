"""Two-process DDP runs on the CPU."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import xarray

from fitlight import BlackBox, Generator
from fitlight.__main__ import main
from fitlight.data import State
from tests.support.helpers import run_python

TWO_RANKS = ["--trainer.accelerator", "cpu", "--trainer.devices", "2"]
CUSTOM_LOADER_SCRIPT = """
import sys, torch, fitlight, pytorch_lightning as pl
from torch.utils.data import DataLoader, TensorDataset
x = torch.randn(5, 6, 3, generator=torch.Generator().manual_seed(0))
models = fitlight.BlackBox.load(sys.argv[1]), fitlight.load_generator(sys.argv[2])
explainer = fitlight.FIT(*models, task="binary", output="logits")
torch.save(explainer.attribute(x, measured="all"), "expected.pt")
for path in ("valid.h5", "invalid.h5"):
    trainer = pl.Trainer(accelerator="cpu", devices=2, logger=False, callbacks=[fitlight.ScoresWriter(path)])
    trainer.predict(fitlight.ExplainModule(explainer), DataLoader(TensorDataset(x, x == x)), return_predictions=False)
    x[3, 2, 1] = torch.inf  # Rank 1 gets this series.
"""


def build_data_options(series_count, batch_size):
    return ["--data.n_series", str(series_count), "--data.n_steps", "70", "--data.batch_size", str(batch_size)]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Checkpoints trained on two ranks, by name. They validate on 5 series, except "small_blackbox" on 1."""
    root_directory = tmp_path_factory.mktemp("ddp")
    paths = {}
    for name, role, data_options in [
        ("blackbox", "blackbox", build_data_options(33, 2)),
        ("generator", "generator", build_data_options(33, 2)),
        ("small_blackbox", "blackbox", build_data_options(4, 1)),
    ]:
        options = [*data_options, *TWO_RANKS, "--trainer.max_epochs", "2"]
        options += ["--trainer.default_root_dir", root_directory / name]
        process = run_python("-m", "fitlight", "fit", "--config", f"{role}.yaml", *options)
        assert process.returncode == 0, process.stderr
        assert process.stdout.count("best at epoch") == 1
        (paths[name],) = (root_directory / name).rglob("*.ckpt")
    return paths


@pytest.mark.parametrize(
    ("name", "model_class", "series_count", "val_count"),
    [("blackbox", BlackBox, 33, 5), ("generator", Generator, 33, 5), ("small_blackbox", BlackBox, 4, 1)],
)
def test_two_rank_validation_matches_single_rank(checkpoints, name, model_class, series_count, val_count):
    model = model_class.load(checkpoints[name])
    data = State(series_count, 70)
    assert len(data.get_rows("val")) == val_count
    two_rank_metrics = dict(model.validation)
    pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).validate(model, data, verbose=False)
    assert model.validation == pytest.approx(two_rank_metrics, abs=1e-5)


@pytest.mark.parametrize("series_count", [7, 1])
def test_scores_are_independent_of_rank_count_and_batch_size(checkpoints, series_count):
    command = ["predict", "--config", "fit_state.yaml", "--figures", "0", "--model.subsets", "[[0, 1]]"]
    command += ["--blackbox", str(checkpoints["blackbox"]), "--generator", str(checkpoints["generator"])]
    process = run_python("-m", "fitlight", *command, *build_data_options(series_count, 3), *TWO_RANKS)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("scores.h5") == 1
    assert "leaked" not in process.stderr
    assert [path.name for path in Path("lightning_logs").rglob("*.h5*")] == ["scores.h5"]
    main([*command, *build_data_options(series_count, 100), "--trainer.accelerator", "cpu", "--output", "expected.h5"])
    actual = xarray.load_dataset("lightning_logs/fit_state/version_0/scores.h5")
    assert actual.series.values.tolist() == [str(index) for index in range(series_count)]
    xarray.testing.assert_allclose(actual, xarray.load_dataset("expected.h5"), rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def custom_loader_run(checkpoints, tmp_path_factory):
    """Return the working directory and the completed process of `CUSTOM_LOADER_SCRIPT`."""
    directory = tmp_path_factory.mktemp("custom_loader")
    with chdir(directory):
        Path("script.py").write_text(CUSTOM_LOADER_SCRIPT)
        return directory, run_python("script.py", checkpoints["blackbox"], checkpoints["generator"])


def test_custom_loader_scores_match_direct_attribution(custom_loader_run):
    directory, _ = custom_loader_run
    expected = torch.load(directory / "expected.pt", weights_only=True)
    np.testing.assert_allclose(xarray.load_dataset(directory / "valid.h5").scores, expected, atol=1e-5)


def test_failure_on_rank_one_is_reported_and_leaves_no_output(custom_loader_run):
    directory, process = custom_loader_run
    assert process.returncode != 0
    assert "the model's input is inf" in process.stderr
    assert [path.name for path in directory.glob("*.h5*")] == ["valid.h5"]
