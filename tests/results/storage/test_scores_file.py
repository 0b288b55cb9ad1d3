"""Saving a result as a scores file."""

import pytest
import pytorch_lightning as pl
import xarray as xr

import fitlight
from fitlight.__main__ import main
from tests.support.frames import (
    BINARY_LOGITS,
    get_fit_explainer,
    get_fit_result,
    get_unscaled_data,
    predict_from_lactate,
)


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("scores") / "saved.h5"
    get_fit_result().save(path)
    return path


def test_save_rejects_existing_file(saved_path):
    with pytest.raises(fitlight.FitlightError, match="exists"):
        get_fit_result().save(saved_path)


def test_saved_file_matches_scores_writer_output(saved_path):
    data = get_unscaled_data()
    explainer = get_fit_explainer()
    background = data.get_background(explainer.generator.trained_on, for_why=True)
    why = fitlight.Why(predict_from_lactate, background, **BINARY_LOGITS)
    trainer = pl.Trainer(
        accelerator="cpu", callbacks=[fitlight.ScoresWriter("streamed.h5")], logger=False, enable_progress_bar=False
    )
    trainer.predict(
        fitlight.ExplainModule(explainer, data.cohort.schema, why), data.copy_with(split="all").predict_dataloader()
    )
    with (
        xr.open_dataset(saved_path, engine="h5netcdf") as saved,
        xr.open_dataset("streamed.h5", engine="h5netcdf") as streamed,
    ):
        xr.testing.assert_allclose(saved, streamed, atol=1e-5)


def test_show_prints_story_of_saved_result(saved_path, capsys):
    main(["show", str(saved_path), "--series", "100"])
    assert capsys.readouterr().out.strip() == get_fit_result().story("100")
