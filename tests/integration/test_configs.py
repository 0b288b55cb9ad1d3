"""End-to-end runs of every bundled config."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

import fitlight
from fitlight.__main__ import main
from tests.support.challenge2012 import write_set

CONFIG_NAMES = {path.name for path in files("fitlight.configs").iterdir() if path.name.endswith(".yaml")}
DATASETS = sorted(name.removeprefix("fit_").removesuffix(".yaml") for name in CONFIG_NAMES if name.startswith("fit_"))


def list_training_configs(dataset):
    suffix = "" if dataset == "state" else f"_{dataset}"
    extra_configs = {"state": ["retain.yaml"], "causes": ["trees_causes.yaml", "transformer_causes.yaml"]}
    return [*extra_configs.get(dataset, []), f"blackbox{suffix}.yaml", f"generator{suffix}.yaml"]


def prepare_small_dataset(dataset, request):
    """Create a small instance of `dataset`, and return the command-line options that select it."""
    if dataset == "table":
        np.savez("x.npz", x=np.random.default_rng(0).normal(size=(20, 5, 2)), y=np.arange(20) % 2)
        return ["--data.path", "x.npz"]
    if dataset in ("physionet2012", "causes"):
        return ["--data.root", str(write_set(Path("raw")))]
    if dataset == "physionet2019":
        Path("raw").mkdir()
        for path in sorted((request.getfixturevalue("open_data") / dataset).rglob("p*.psv"))[:30]:
            Path("raw", path.name).symlink_to(path)
        return ["--data.root", "raw"]
    if dataset in ("meds", "yaib"):
        directory = {"meds": "meds-demo", "yaib": "yaib/cohorts/mortality24"}[dataset]
        return ["--data.root", str(request.getfixturevalue("open_data") / directory), "--data.test_share", "0.02"]
    if dataset.startswith("mimic"):
        return ["--data.root", str(request.getfixturevalue("open_data") / "mimic-iv-demo")]
    return ["--data.n_series", "20", "--data.n_steps", "20"]


def test_every_bundled_config_is_covered():
    covered = {config for dataset in DATASETS for config in (*list_training_configs(dataset), f"fit_{dataset}.yaml")}
    assert covered == CONFIG_NAMES


@pytest.mark.parametrize("dataset", DATASETS)
def test_predict_config_uses_models_of_training_configs(dataset, request, capsys):
    shared_options = [*prepare_small_dataset(dataset, request), "--trainer.enable_progress_bar", "false"]
    for config in list_training_configs(dataset):
        main(["fit", "--config", config, *shared_options, "--trainer.max_epochs", "1"])
    predict_options = ["--trainer.logger", "false", "--model.n_samples", "2", "--output", "s.h5"]
    main(["predict", "--config", f"fit_{dataset}.yaml", *shared_options, *predict_options])
    assert "trained now" not in capsys.readouterr().out
    with fitlight.open_scores("s.h5") as scores:
        assert np.nanmax(scores["scores"]) > 0
