"""The scores file and the figures that the callbacks write under the user's Trainer and DataLoader."""

import io
from pathlib import Path

import h5py
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import xarray
from matplotlib.figure import Figure
from matplotlib.image import imread
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

import fitlight
from fitlight import FitlightError
from fitlight.reporting.plots.heatmap import IMPORTANCE_COLORMAP, draw_heatmap
from fitlight.reporting.plots.series import plot_series
from fitlight.results.series_view import SeriesView
from fitlight.results.statistics.ranking import compute_cohort_totals
from tests.support.commands import enter_project
from tests.support.helpers import make_binary_fit, make_random_generator, make_recurrent_model, make_sparse_series

pytestmark = pytest.mark.filterwarnings("ignore:.*shuffling enabled")

SERIES_IDS = ["007", "a/$\\frac{$", "<é>", "constant"]
MAX_PLOTTED_FEATURES = 60


def run_predict(explainer, loader, *callbacks, logger=False):
    trainer = pl.Trainer(accelerator="cpu", callbacks=list(callbacks), logger=logger, enable_progress_bar=False)
    trainer.predict(fitlight.ExplainModule(explainer), loader, return_predictions=False)


@pytest.fixture(scope="module", params=[False, True], ids=["sequential", "shuffled"])
def ragged_run(request, tmp_path_factory):
    """Return the scores file of seven series of different lengths, and the arrays that `explain` returns for them."""
    with enter_project(tmp_path_factory.mktemp("ragged")) as directory:
        x, measured = make_sparse_series(7, 150)
        lengths = torch.tensor([3, 64, 150, 65, 1, 128, 20])
        explainer = fitlight.FIT(
            make_recurrent_model(output_count=2),
            make_random_generator(),
            task="multilabel",
            output="logits",
            subsets={"pair": [0, 1]},
        )
        loader = DataLoader(TensorDataset(x, measured, lengths), batch_size=3, shuffle=request.param)
        run_predict(explainer, loader, fitlight.ScoresWriter("output/scores.h5"))
        return directory / "output/scores.h5", explainer.explain(x, measured=measured, lengths=lengths).arrays


def test_file_holds_explanation_in_dataset_order(ragged_run):
    path, expected = ragged_run
    with xarray.open_dataset(path) as dataset:
        assert dataset.series.values.tolist() == list("0123456")
        names = [name for name in dataset.data_vars if not name.startswith(("why_", "episode_", "level_"))]
        assert set(names) == {name for name, array in expected.items() if isinstance(array, torch.Tensor)}
        for name in names:
            np.testing.assert_allclose(dataset[name], expected[name], atol=1e-5)


def test_level_attribution_sums_to_peak_prediction(ragged_run):
    with xarray.open_dataset(ragged_run[0]) as dataset:
        total = dataset.level_typical + (dataset.level_value + dataset.level_measuring).sum("feature")
        np.testing.assert_allclose(total, dataset.prediction.max("time"), atol=1e-5)


def test_file_has_named_dimensions_and_format_version(ragged_run):
    with xarray.open_dataset(ragged_run[0]) as dataset:
        assert dataset.direction.dims == ("series", "time", "feature", "output")
        assert dataset.subset.values.tolist() == ["pair"]
        assert dataset.attrs["format_version"] == 2


def test_scores_are_compressed_in_chunks_of_one_series(ragged_run):
    with fitlight.open_scores(ragged_run[0]) as scores:
        assert scores["scores"].chunks[0] == 1
        assert scores["scores"].compression == "gzip"


def test_series_is_read_without_padding(ragged_run):
    with fitlight.open_scores(ragged_run[0]) as scores:
        assert scores.series(3)["scores"].shape == (65, 4)


def test_cohort_totals_sum_over_series(ragged_run):
    path, expected = ragged_run
    with fitlight.open_scores(path) as scores:
        totals, measurement_counts, _ = compute_cohort_totals(scores)
        output_totals, _, _ = compute_cohort_totals(scores, 1)
    np.testing.assert_allclose(totals, expected["scores"].nansum(0), atol=1e-5)
    np.testing.assert_allclose(output_totals, expected["output_scores"][..., 1].nansum(0), atol=1e-5)
    np.testing.assert_equal(measurement_counts, (~expected["values"].isnan()).sum(0).numpy())


def test_shard_directory_is_removed_after_merge(ragged_run):
    path, _ = ragged_run
    assert list(path.parent.iterdir()) == [path]


@pytest.fixture(scope="module", params=[2, 70], ids=lambda feature_count: f"{feature_count}_features")
def logged_run(request, tmp_path_factory):
    """Return the log directory, the feature names and the mask of a run whose ids and names hold markup characters."""
    feature_count = request.param
    with enter_project(tmp_path_factory.mktemp("logged")) as directory:
        x, measured = make_sparse_series(4, 6, feature_count)
        x[..., 0] = torch.tensor([1, 3, 2, 0])[:, None] * torch.linspace(-1, 1, 6)
        feature_names = [f"$\\{index}^$" for index in range(feature_count)]
        generator = make_random_generator(feature_count=feature_count)
        explainer = make_binary_fit(lambda x: x[:, -1, 0], generator, feature_names=feature_names)
        items = [
            {"values": values, "measured": mask, "ids": series_id, "start_times": "2020-01-01"}
            for values, mask, series_id in zip(x, measured, SERIES_IDS, strict=True)
        ]
        writer = fitlight.ScoresWriter()
        logger = TensorBoardLogger("logs")
        run_predict(explainer, DataLoader(items, 3), writer, fitlight.HeatmapLogger(writer, 2), logger=logger)
        return directory / logger.log_dir, feature_names, measured


def test_series_with_largest_change_are_logged_under_escaped_tags(logged_run):
    tags = EventAccumulator(str(logged_run[0])).Reload().Tags()
    assert tags["images"] == ["cohort/by fit", "series/01 id a%2F$\\frac{$ by fit", "series/02 id %3Cé%3E by fit"]


def test_cohort_figure_is_not_blank(logged_run):
    image = EventAccumulator(str(logged_run[0])).Reload().Images("cohort/by fit")[0]
    assert imread(io.BytesIO(image.encoded_image_string)).std() > 0.05


def test_ids_and_start_times_are_stored_verbatim(logged_run):
    with fitlight.open_scores(logged_run[0] / "scores.h5") as scores:
        assert scores.ids == SERIES_IDS
        assert scores["start_time"].asstr()[0] == "2020-01-01"


def test_series_figure_plots_measured_cells_of_top_features(logged_run):
    log_directory, feature_names, measured = logged_run
    with fitlight.open_scores(log_directory / "scores.h5") as scores:
        panels = {axes.get_label(): axes for axes in plot_series(SeriesView(scores, "007")).axes}
        expected_by_panel = {"importance": scores["scores"][0], "direction": scores["direction"][0, ..., 0]}
    columns = [feature_names.index(label.get_text()) for label in panels["importance"].get_yticklabels()]
    assert len(columns) == min(len(feature_names), MAX_PLOTTED_FEATURES)
    assert 0 in columns
    for name, expected in expected_by_panel.items():
        image = panels[name].images[0].get_array().T
        np.testing.assert_equal(image.filled(np.nan), np.where(measured[0], expected, np.nan)[:, columns])


@pytest.fixture
def explainer():
    return make_binary_fit(make_recurrent_model(), make_random_generator())


def test_existing_file_is_kept_without_overwrite(explainer):
    Path("scores.h5").write_text("existing")
    with pytest.raises(FitlightError, match="exists"):
        run_predict(explainer, DataLoader(TensorDataset(*make_sparse_series())), fitlight.ScoresWriter("scores.h5"))
    assert Path("scores.h5").read_text() == "existing"


def test_failure_in_last_batch_leaves_only_existing_file(explainer):
    Path("scores.h5").write_text("existing")
    x, measured = make_sparse_series(6)
    x[5, 1, 1] = torch.nan
    writer = fitlight.ScoresWriter("scores.h5", overwrite=True)
    with pytest.raises(FitlightError, match="input is nan"):
        run_predict(explainer, DataLoader(TensorDataset(x, measured), 2), writer)
    assert list(Path().iterdir()) == [Path("scores.h5")]
    assert Path("scores.h5").read_text() == "existing"


def test_file_created_during_run_is_not_replaced(explainer):
    class ConcurrentWriter(pl.Callback):
        def on_predict_batch_end(self, *args):
            Path("scores.h5").write_text("concurrent")

    loader = DataLoader(TensorDataset(*make_sparse_series()))
    with pytest.raises(FitlightError, match="appeared during this run"):
        run_predict(explainer, loader, fitlight.ScoresWriter("scores.h5"), ConcurrentWriter())
    assert Path("scores.h5").read_text() == "concurrent"
    with fitlight.open_scores(next(Path().glob("scores-*.h5"))) as scores:
        assert len(scores) == 4


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("text.h5", "damaged"),
        ("empty.h5", "not a fitlight"),
        ("newer.h5", "format version 3"),
        ("missing.h5", "not exist"),
    ],
)
def test_invalid_scores_file_is_rejected(path, pattern):
    Path("text.h5").write_text("text")
    h5py.File("empty.h5", "w").close()
    with h5py.File("newer.h5", "w") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(FitlightError, match=pattern):
        fitlight.open_scores(path)


def test_downsampled_heatmap_preserves_isolated_spike():
    scores = np.full((2001, 2), np.nan)
    scores[:, 0] = 0.1
    scores[1500, 0] = -5
    scores[3, 1] = 2
    image = draw_heatmap(Figure().subplots(), scores, 1, IMPORTANCE_COLORMAP).get_array()
    assert image[0].min() == -5
    assert image[0].argmin() / image.shape[1] == pytest.approx(0.75, abs=0.011)
    assert image[1].count() == 1
    assert image[1, 0] == 2
