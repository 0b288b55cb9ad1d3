"""Backward compatibility with files that released versions wrote from the State simulator. Never regenerate them."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xarray

import fitlight
from fitlight.__main__ import main

FORMAT_DIRECTORIES = sorted((Path(__file__).parents[1] / "formats").iterdir())
DATA_OPTIONS = ["--data.n_series", "15", "--data.n_steps", "12"]
INPUTS = torch.arange(24.0).view(2, 4, 3).sin()


@pytest.fixture(params=FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def format_directory(request):
    return request.param


def test_checkpoints_reproduce_released_scores(format_directory):
    checkpoints = [f"--{role}={format_directory / role}.ckpt" for role in ("blackbox", "generator")]
    model_options = ["--model.subsets", "{pair: [x1, x2]}", "--model.n_samples", "10"]
    output_options = ["--figures", "0", "--output", "actual.h5"]
    main(["predict", "--config", "fit_state.yaml", *DATA_OPTIONS, *checkpoints, *model_options, *output_options])
    with xarray.open_dataset(format_directory / "scores.h5") as expected, xarray.open_dataset("actual.h5") as actual:
        xarray.testing.assert_allclose(actual[list(expected.data_vars)], expected, rtol=0, atol=1e-5)
        assert expected.attrs.keys() <= actual.attrs.keys()


def test_scores_file_converts_to_table(format_directory):
    with fitlight.open_scores(format_directory / "scores.h5") as result:
        np.testing.assert_array_equal(result.table()["score"], result["scores"][:].ravel())


def test_show_reports_series(format_directory, capsys):
    path = format_directory / "scores.h5"
    with fitlight.open_scores(path) as result:
        series_id = result.ids[0]
    main(["show", str(path), "--series", series_id, "--figure", "series.png", "--html", "report.html"])
    has_why = format_directory.name != "1"
    assert ("for a typical patient" if has_why else "was expected") in capsys.readouterr().out


def test_show_reports_cohort(format_directory, capsys):
    main(["show", str(format_directory / "scores.h5"), "--figure", "cohort.png"])
    has_why = format_directory.name != "1"
    assert ("What the model relies on" if has_why else "made without Why") in capsys.readouterr().out


def test_restored_monitor_matches_batch_attribution(format_directory):
    model = fitlight.BlackBox.load(format_directory / "blackbox.ckpt")
    generator = fitlight.load_generator(format_directory / "generator.ckpt")
    explainer = fitlight.FIT(model, generator, task="binary", output="logits", n_samples=10)
    monitor = fitlight.Monitor(explainer)
    monitor.restore(format_directory / "monitor.pt")  # The state after the first three steps of INPUTS.
    update = monitor.update(INPUTS[:, 3], measured="all", patient=["bed 1", 2])
    torch.testing.assert_close(update.scores, explainer.attribute(INPUTS, measured="all")[:, 3])


def test_retain_checkpoint_reproduces_released_logits(format_directory):
    logits = fitlight.Retain.load(format_directory / "retain.ckpt")(INPUTS)
    assert logits.flatten().tolist() == pytest.approx([-0.2860, -0.2823], abs=1e-4)


def test_resumed_training_keeps_best_checkpoint():
    checkpoint = torch.load(FORMAT_DIRECTORIES[0] / "blackbox.ckpt", weights_only=True)
    checkpoint_directory = Path("lightning_logs/blackbox_state/version_0/checkpoints")
    best_path = str(checkpoint_directory / "best.ckpt")
    best_loss = torch.tensor(-1.0)  # No later epoch can have a lower loss.
    (callback_state,) = (state for key, state in checkpoint["callbacks"].items() if key.startswith("ModelCheckpoint"))
    callback_state.update(
        dirpath=str(checkpoint_directory),
        best_model_path=best_path,
        kth_best_model_path=best_path,
        best_k_models={best_path: best_loss},
        best_model_score=best_loss,
        kth_value=best_loss,
    )
    checkpoint_directory.mkdir(parents=True)
    for name in ("best", "latest"):
        torch.save(checkpoint, checkpoint_directory / f"{name}.ckpt")
    model_options = [f"--model.{key}={value}" for key, value in checkpoint["hyper_parameters"].items()]
    trainer_options = ["--trainer.enable_progress_bar", "false", f"--trainer.max_epochs={checkpoint['epoch'] + 3}"]
    main(["fit", "--config", "blackbox.yaml", *DATA_OPTIONS, *model_options, *trainer_options, "--resume"])
    assert (checkpoint_directory.parent / "finished.json").exists()
    assert [path.name for path in checkpoint_directory.iterdir()] == ["best.ckpt"]
    assert fitlight.BlackBox.load(best_path).epochs == checkpoint["fitlight"]["epochs"]


def test_newer_format_version_error_names_file():
    checkpoint = torch.load(FORMAT_DIRECTORIES[0] / "generator.ckpt", weights_only=True)
    torch.save(checkpoint | {"format_version": 99}, "new.ckpt")
    with pytest.raises(fitlight.FitlightError, match=r"new\.ckpt has format version 99"):
        fitlight.load_generator("new.ckpt")
