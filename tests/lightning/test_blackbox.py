"""Tests of the built-in black box: training, checkpoints and hyperparameters."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch

import fitlight
from fitlight import BlackBox, FitlightError
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.data import Cohort
from fitlight.data.module import InMemoryDataModule
from tests.support.helpers import assert_close, make_random_generator

ARCHITECTURES = [("binary", "gru", 1), ("multiclass", "lstm", 1), ("multilabel", "gru", 2), ("binary", "tcn", 3)]


def make_labelled_data(task, label_per):
    """Return ragged series whose label is a function of the current step's values, or of the first step's."""
    x = torch.randn(200, 6, 3)
    series = Series.from_arrays(x, "all", torch.randint(2, 7, [200]))
    signal = x if label_per == "step" else x[:, :1].expand_as(x)
    labels_by_task = {
        "binary": signal[..., :1] > 0,
        "multilabel": signal > 0,
        "multiclass": signal == signal.amax(-1, True),
    }
    labels = labels_by_task[task]
    schema = replace(Schema.from_columns(3), outputs=tuple("abc"[: labels.shape[2]]), task=task, label_per=label_per)
    cohort = replace(Cohort.from_series(series, schema), labels=labels[series.valid].float().numpy())
    return InMemoryDataModule(cohort, batch_size=32)


@pytest.fixture(
    scope="module",
    params=[(*architecture, label_per) for architecture in ARCHITECTURES for label_per in ("step", "series")],
    ids=lambda parameters: "-".join(map(str, parameters)),
)
def trained(request, tmp_path_factory):
    """Return a trained model, its test AUROC, and the copy that was loaded from its checkpoint."""
    task, cell, layers, label_per = request.param
    torch.manual_seed(0)
    data = make_labelled_data(task, label_per)
    model = BlackBox.for_data(
        data, cell=cell, hidden_size=24, layers=layers, dropout=0.1, reads_mask=layers > 1, learning_rate=0.02
    )
    trainer = pl.Trainer(
        max_epochs=12, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(model, data)
    auroc = trainer.test(model, data, verbose=False)[0]["test/auroc"]
    path = tmp_path_factory.mktemp("blackbox") / "model.ckpt"
    model.save(path)
    return SimpleNamespace(task=task, model=model.eval(), auroc=auroc, loaded=BlackBox.load(path))


def test_training_reaches_high_test_auroc(trained):
    assert trained.auroc > 0.88


def test_explainer_of_loaded_checkpoint_reproduces_predictions(trained):
    x = torch.randn(2, 4, 3)
    explainer = fitlight.FIT(trained.loaded, make_random_generator(feature_count=3), task=trained.task, output="logits")
    logits = trained.model(x, x > 0).detach()
    expected = logits.softmax(-1) if trained.task == "multiclass" else logits.sigmoid()
    assert_close(explainer.explain(x, measured=x > 0).prediction, expected)


def test_checkpoint_preserves_metadata(trained):
    assert trained.loaded.trained_on == trained.model.trained_on
    assert trained.loaded.validation == trained.model.validation


def test_loss_ignores_padding():
    data = make_labelled_data("binary", "series")
    model = BlackBox.for_data(data, dropout=0, hidden_size=8)
    batch = next(data.batches("train"))
    padded_batch = replace(
        batch,
        values=batch.values.repeat(1, 2, 1),
        labels=batch.labels.repeat(1, 2, 1),
        measured=torch.cat([batch.measured, torch.zeros_like(batch.measured)], 1),
    )

    def compute_loss(series):
        outputs, labels, _ = model._predict_labelled_steps(series)
        return model._compute_loss(outputs, labels)

    assert_close(compute_loss(padded_batch), compute_loss(batch), 1e-6)


@pytest.mark.parametrize(
    ("name", "value"), [("hidden_size", 0), ("layers", -1), ("dropout", 1.0), ("optimizer", "sgd")]
)
def test_invalid_hyperparameter_error_names_parameter_and_value(name, value):
    with pytest.raises(FitlightError, match=f"{name}.* must be .*{value}"):
        BlackBox.for_data(make_labelled_data("binary", "step"), **{name: value})
