"""The commands, from each clinical source's raw files to a scores file."""

import pytest
import xarray

from fitlight import open_scores
from fitlight.__main__ import main
from tests.support.challenge2019 import write_stays


def get_data_arguments(root):
    return ["--data.root", str(root), "--trainer.enable_progress_bar", "false"]


def train_models(dataset_name, root):
    """Train the black box and the generator for one epoch each."""
    for role in ("blackbox", "generator"):
        main(["fit", "--config", f"{role}_{dataset_name}.yaml", *get_data_arguments(root), "--trainer.max_epochs", "1"])


def test_meds_demo_produces_scores_and_figures(open_data, capsys):
    arguments = [*get_data_arguments(open_data / "meds-demo"), "--figures", "1", "--output", "scores.h5"]
    main(["predict", "--config", "fit_meds.yaml", "--train", *arguments])
    assert "the cohort and 1 series" in capsys.readouterr().out
    with open_scores("scores.h5") as scores:
        assert len(scores) == 6


@pytest.mark.parametrize("task", ["mortality", "intervention"])
@pytest.mark.parametrize(("demo", "stay_count"), [("mimic-iii-demo", 71), ("mimic-iv-demo", 74)])
def test_mimic_demo_produces_scores_and_figures(open_data, demo, stay_count, task, capsys):
    train_models(f"mimic_{task}", open_data / demo)
    arguments = [*get_data_arguments(open_data / demo), "--figures", "1", "--output", "scores.h5"]
    main(["predict", "--config", f"fit_mimic_{task}.yaml", *arguments])
    stdout = capsys.readouterr().out
    assert f" {stay_count}  with a vital sign" in stdout
    assert "the cohort and 1 series" in stdout
    with xarray.open_dataset("scores.h5") as dataset:
        assert dataset.scores.notnull().all()
        assert dataset.scores.sel(feature="HeartRate").any()
        assert not dataset.scores.values[dataset["values"].isnull()].any()
        assert "start_time" in dataset
        assert ("output_scores" in dataset) == (task == "intervention")


def test_physionet2019_scores_do_not_depend_on_padding(tmp_path):
    root = write_stays(tmp_path / "raw")
    train_models("physionet2019", root)
    for batch_size in ("1", "12"):
        arguments = ["--data.split", "all", "--data.batch_size", batch_size, "--output", f"{batch_size}.h5"]
        main(["predict", "--config", "fit_physionet2019.yaml", *get_data_arguments(root), "--figures", "0", *arguments])
    with xarray.open_dataset("1.h5") as unpadded, xarray.open_dataset("12.h5") as padded:
        xarray.testing.assert_allclose(unpadded, padded, rtol=0, atol=1e-5)
        stay = padded.sel(series="p000001")
        assert stay.length == 15
        assert stay.scores[15:].isnull().all()
        assert stay.label[:15, 0].values.tolist() == [0] * 6 + [1] * 9
