"""User-defined models, through the `--own.*` options."""

import json
import runpy
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import xarray

import fitlight
from fitlight.runs.user_model import UserModel
from tests.support.commands import (
    PREDICT_TABLE,
    QUIET,
    STAYS_DATA,
    TABLE_COLUMNS,
    enter_project,
    get_checkpoint_path,
    run_command,
    write_vitals_table,
)

USER_MODELS_SOURCE = """
import pytorch_lightning as pl
import torch
from torch import nn

class Net(pl.LightningModule):
    def __init__(self, hidden_size):
        super().__init__()
        self.rnn = nn.GRU(2, hidden_size, batch_first=True)
        self.out = nn.Linear(hidden_size, 1)

    def forward(self, x):
        return self.out(self.rnn(x)[0])

class MaskedNet(Net):
    def __init__(self):
        super().__init__(5)
        self.rnn = nn.GRU(4, 5, batch_first=True)

    def forward(self, x, mask):
        return super().forward(torch.cat([x, mask], -1))

def call_with_mask(net, x, measured):
    return net(x, measured.float())

class CategoricalNet(nn.Module):
    def forward(self, x):
        nan_between_codes = (x[..., 1] % 1).neg().sqrt()
        return torch.eye(24)[x[..., 1].long()][..., 7] * x[..., 0] + nan_between_codes

def compute_difference(windows):
    return windows[:, -1] - windows[:, 1]
"""
PREPARATION = {"features": ["map", "hr"], "mean": [70, 80], "scale": [5, 10], "fill": "forward_zero"}
PREDICT = [*PREDICT_TABLE, *STAYS_DATA]
BINARY_LOGITS = ["--own.task", "binary", "--own.output", "logits"]
NET_CLASS = ["--own.class_path", "user_models.Net"]
NET = [*NET_CLASS, *BINARY_LOGITS, "--blackbox", "net.ckpt"]
MASKED_NET = ["--own.class_path", "user_models.MaskedNet", *BINARY_LOGITS, "--blackbox", "masked_net.pt"]


def format_preparation(**overrides):
    """Return the arguments of `PREPARATION` with `overrides`."""
    return ["--data.preparation", json.dumps(PREPARATION | overrides)]


def predict_scores(*arguments):
    """Write `scores.h5` with the `mean` generator, and return its scores and the standard output."""
    stdout = run_command(*arguments, "--generator", "mean", "--output", "scores.h5", "--overwrite")
    with fitlight.open_scores("scores.h5") as scores:
        return scores["scores"][:], stdout


@pytest.fixture(scope="module")
def project_template(tmp_path_factory):
    """Return a directory with `stays.csv`, the models, their weights, and their expected inputs and predictions."""
    with enter_project(tmp_path_factory.mktemp("user_model")) as directory:
        raw = write_vitals_table()
        # The `forward_zero` imputation of `map`, which is missing at steps 0 and 3.
        raw[:, 0, 1] = 0
        raw[:, 3, 1] = raw[:, 2, 1]
        x = torch.tensor((raw[..., ::-1] - [70, 80]) / [5, 10]).float()
        np.savez("prepared.npz", x=x, measured=np.ones(x.shape, bool))

        Path("user_models.py").write_text(USER_MODELS_SOURCE)
        definitions = runpy.run_path("user_models.py")
        net = definitions["Net"](5)
        net.out.bias.data.fill_(-1)
        torch.save({"state_dict": net.state_dict(), "hyper_parameters": {"hidden_size": 5}}, "net.ckpt")
        torch.save(net.state_dict(), "net.pt")
        torch.save(definitions["MaskedNet"]().state_dict(), "masked_net.pt")
        torch.save(torch.nn.Linear(1, 1), "pickled.pt")

        risk = net(x).sigmoid().detach().numpy()
        np.save("risk.npy", risk)
        rows = [f"{stay:03},{step + 2},{risk[stay, step, 0]:.5f}" for stay in range(20) for step in range(6)]
        Path("risk.csv").write_text("\n".join(["stay,hour,risk", *reversed(rows)]))
    return directory


@pytest.fixture
def project(project_template, tmp_path):
    with enter_project(tmp_path, project_template):
        yield


@pytest.fixture(scope="module")
def checkpoint_run(project_template, tmp_path_factory):
    """Return the directory and the standard output of a run on a Lightning checkpoint that trains a generator."""
    options = ["--own.predictions", "risk.csv", "--train", "--output", "checkpoint.h5"]
    with enter_project(tmp_path_factory.mktemp("checkpoint_run"), project_template) as directory:
        return directory, run_command(*PREDICT, *NET, *format_preparation(), *options)


@pytest.fixture
def explained_project(checkpoint_run, tmp_path):
    with enter_project(tmp_path, checkpoint_run[0]):
        yield


def test_saved_prediction_table_is_verified(checkpoint_run):
    _, stdout = checkpoint_run
    assert "reproduces the 120 predictions" in stdout


def test_table_is_prepared_like_training_inputs(explained_project):
    with xarray.open_dataset("checkpoint.h5") as dataset:
        assert dataset.feature.values.tolist() == ["map", "hr"]
        np.testing.assert_allclose(dataset.prediction, np.load("risk.npy"), atol=1e-5)


def test_state_dict_with_explicit_rnn_matches_checkpoint(explained_project):
    options = ["--own.rnn", "rnn", "--own.head", "[out]", "--blackbox", "net.pt", "--own.arguments", "{hidden_size: 5}"]
    run_command(*PREDICT, *NET, *format_preparation(), *options, "--output", "explicit.h5")
    with xarray.open_dataset("checkpoint.h5") as expected, xarray.open_dataset("explicit.h5") as actual:
        assert expected.scores.any()
        xarray.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_prepared_arrays_reproduce_saved_predictions(project):
    data = ["--data.path", "prepared.npz", "--data.prepared", "true", "--generator", "carry_forward"]
    run_command(*PREDICT_TABLE, *NET, *data, "--own.predictions", "risk.npy", "--output", "scores.h5")
    with xarray.open_dataset("scores.h5") as dataset:
        np.testing.assert_allclose(dataset.prediction, np.load("risk.npy"), atol=1e-5)


def test_generator_trained_with_other_preparation_is_rejected(explained_project):
    generator_path = get_checkpoint_path("generator", dataset="table")
    with pytest.raises(SystemExit, match="another feature order, scaling or fill rule"):
        run_command(*PREDICT, *NET, *format_preparation(fill="mean"), "--generator", generator_path)


def test_mask_argument_gives_same_scores_with_explicit_rnn(project):
    predict = [*PREDICT, *MASKED_NET, *format_preparation(), "--own.reads_mask", "argument"]
    run_command(*predict, "--generator", "carry_forward", "--output", "detected.h5")
    explicit_rnn = ["--own.rnn", "rnn", "--own.head", "out"]
    run_command(*predict, *explicit_rnn, "--generator", "carry_forward", "--output", "explicit.h5")
    with xarray.open_dataset("detected.h5") as expected, xarray.open_dataset("explicit.h5") as actual:
        assert expected.scores.any()
        xarray.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_function_receives_flattened_numpy_windows(project):
    options = {
        "class_path": "user_models.compute_difference",
        "task": "regression",
        "output": "values",
        "window": 2,
        "flatten": True,
        "numpy": True,
    }
    Path("custom.yaml").write_text(json.dumps({"own": options}))
    predict_scores(*PREDICT, "--config", "custom.yaml", *format_preparation(), "--figures", "1")
    with xarray.open_dataset("scores.h5") as dataset, np.load("prepared.npz") as inputs:
        np.testing.assert_allclose(dataset.prediction[:, 1:, 0], np.diff(inputs["x"][..., 1]), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (NET, "do not record how their inputs were prepared"),
        ([*NET, "--data.preparation", "{features: [map, hr], mean: 0, scale: 1}"], "fill"),
        ([*NET, *format_preparation(mean=[1])], "2 features .* 1 means"),
        (
            [*NET, *format_preparation(fill="forward"), "--own.predictions", "risk.csv"],
            r"does not reproduce .* for series 0\d\d at step",
        ),
        ([*NET_CLASS, *format_preparation()], "requires --own.task and --own.output"),
        (
            [*NET_CLASS, *BINARY_LOGITS, *format_preparation(), "--own.arguments", "{hidden_size: 5}"],
            "would have random weights",
        ),
        ([*NET, *format_preparation(), "--own.arguments", "{hidden_size: 6}"], "net.ckpt does not match"),
        ([*NET, *format_preparation(), "--blackbox", "pickled.pt"], "more than tensors and plain values"),
        ([*NET, *format_preparation(), "--own.class_path", "missing.Net"], "could not import"),
        ([*NET, *format_preparation(), "--own.output", "probabilities"], "not probabilities"),
        ([*NET, *format_preparation(), "--own.rnn", "rnn", "--own.head", "head"], "must name layers"),
    ],
)
def test_invalid_model_is_rejected_before_training(project, arguments, pattern):
    with pytest.raises(SystemExit, match=pattern):
        run_command(*PREDICT, "--train", *arguments)
    assert not Path("lightning_logs").exists()


@pytest.fixture(scope="module")
def adapter_run(project_template, tmp_path_factory):
    """Return the directory, the scores and the standard output of a run with an adapter function."""
    adapter = ["--own.adapter", "user_models.call_with_mask"]
    with enter_project(tmp_path_factory.mktemp("adapter_run"), project_template) as directory:
        return directory, *predict_scores(*PREDICT, *MASKED_NET, *format_preparation(), *adapter)


def test_adapter_matches_prefix_execution(adapter_run, project):
    _, actual, _ = adapter_run
    options = ["--own.reads_mask", "argument", "--own.by_prefix", "true"]
    expected, stdout = predict_scores(*PREDICT, *MASKED_NET, *format_preparation(), *options)
    assert "path       quadratic time" in stdout
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_rnn_is_detected_through_adapter(adapter_run):
    _, _, stdout = adapter_run
    assert "path       linear time: its RNN" in stdout


def test_why_restores_local_adapter(adapter_run, tmp_path):
    with enter_project(tmp_path, adapter_run[0]):
        assert "Series 003" in run_command("why", "scores.h5", "--series", "003", "--from", "3", "--to", "6")


def test_why_rejects_adapter_outside_working_directory(explained_project):
    with h5py.File("checkpoint.h5", "r+") as file:
        file.attrs["config"] = file.attrs["config"].replace("adapter: null", "adapter: builtins.print")
    with pytest.raises(SystemExit, match=r"adapter builtins\.print, which is not defined in the working directory"):
        run_command("why", "checkpoint.h5", "--series", "003")


def load_linear_model(weights_path):
    options = UserModel("torch.nn.Linear", {"in_features": 3, "out_features": 1}, "binary", "logits")
    return options.build_model_arguments(weights_path)["model"]


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("key", [None, "model"])
def test_weights_load_with_wrapper_prefix_or_under_key(prefix, key):
    net = torch.nn.Linear(3, 1)
    state_dict = {prefix + name: tensor for name, tensor in net.state_dict().items()}
    torch.save({key: state_dict, "epoch": 3, "optimizer": {"state": {0: {}}}} if key else state_dict, "net.pt")
    assert load_linear_model("net.pt").weight.equal(net.weight)


def test_several_state_dicts_are_rejected():
    state_dict = torch.nn.Linear(3, 1).state_dict()
    torch.save({"model": state_dict, "ema": state_dict}, "net.pt")
    with pytest.raises(fitlight.FitlightError, match=r"several state dicts \(model, ema\)"):
        load_linear_model("net.pt")


@pytest.fixture(params=["codes.csv", "codes.npz"])
def categorical_arguments(request, project):
    """Return the data and model arguments for a model that reads the integer codes of the column `ward`."""
    rng = np.random.default_rng(0)
    values = np.stack([rng.normal(size=(30, 6)), rng.integers(24, size=(30, 6))], -1)
    np.savez("codes.npz", x=values, feature_names=["hr", "ward"])
    rows = [
        f"{stay},{step / 2},{heart_rate},{ward:.0f}"
        for stay, series in enumerate(values)
        for step, (heart_rate, ward) in enumerate(series)
    ]
    Path("codes.csv").write_text("\n".join(["stay,hour,hr,ward", *rows]))
    return [
        *("--data.path", request.param, *(TABLE_COLUMNS if request.param == "codes.csv" else [])),
        *("--data.categorical", "[ward]"),
        *("--data.preparation", "{features: [hr, ward], mean: 0, scale: 1, fill: forward}"),
        *("--own.class_path", "user_models.CategoricalNet", *BINARY_LOGITS),
    ]


def test_categorical_column_is_scored_with_valid_codes(categorical_arguments):
    scores, _ = predict_scores(*PREDICT_TABLE, *categorical_arguments)
    assert scores[..., 1].any()


def test_evaluate_skips_methods_that_interpolate_codes(categorical_arguments):
    stdout = run_command(
        "evaluate", "--config", "fit_table.yaml", *QUIET, *categorical_arguments, "--generator", "mean"
    )
    assert "left out   ig would give the model values between the codes of ward" in stdout
