"""The held-out splits of data that differs from the models' training data."""

from dataclasses import replace

import pandas as pd
import pytest
import pytorch_lightning as pl

import fitlight
from fitlight import FitlightError, fit_generator
from tests.support.stays import make_stays, read_stays


def make_rows(count=100, first_id=1, seed=0):
    rows = make_stays(count, first_id, seed)
    return rows.assign(patient=rows.stay + 5000)


def read_rows(rows, **options):
    return read_stays(rows, group="patient", **options)


def get_ids(data, split):
    return set(map(int, data.cohort.ids[data.get_rows(split)]))


ROWS = make_rows()


@pytest.fixture(scope="module")
def training_data():
    return read_rows(ROWS)


@pytest.fixture(scope="module")
def trained_on(training_data):
    return training_data.describe_training_data()


def test_extended_data_keeps_recorded_splits_and_excludes_readmissions(training_data, trained_on):
    readmission = make_rows(1, 901, seed=1).assign(patient=min(get_ids(training_data, "train")) + 5000)
    data = read_rows(pd.concat([make_rows(1, 900, seed=2), readmission, ROWS[::-1]])).prepare_for(trained_on)
    assert get_ids(data, "test") == {900, *get_ids(training_data, "test")}
    assert get_ids(data, "val") == get_ids(training_data, "val")
    assert data.get_split_warnings("test")[0].startswith("81 of the 102 series are left out of the test split")


@pytest.mark.parametrize("options", [{}, {"split_column": "split"}, {"test_share": 0.5}])
def test_other_site_with_same_ids_keeps_its_split(trained_on, options):
    rows = make_rows(seed=1)
    data = read_rows(rows.assign(split="test") if "split_column" in options else rows, **options)
    prepared = data.prepare_for(trained_on)
    assert get_ids(prepared, "test") == get_ids(data, "test")
    assert not prepared.get_split_warnings("test")


@pytest.mark.parametrize(
    ("rows", "id_offset"),
    [
        pytest.param(ROWS, 0, id="unchanged"),
        pytest.param(ROWS.round(1), 0, id="rounded"),
        pytest.param(ROWS[ROWS.hour < 3], 0, id="truncated"),
        pytest.param(ROWS.assign(stay=ROWS.stay + 7, patient=ROWS.patient + 7), 7, id="renumbered"),
    ],
)
def test_declared_test_split_loses_training_series_and_counts_them(training_data, trained_on, rows, id_offset):
    data = read_rows(rows.assign(split="test"), split_column="split").prepare_for(trained_on)
    assert get_ids(data, "test") == {series_id + id_offset for series_id in get_ids(training_data, "test")}
    assert data.get_split_warnings("test")[0].startswith("80 of the 100 series of the test split are left out, because")


def test_other_split_settings_gain_no_series(training_data, trained_on):
    data = read_rows(ROWS, test_share=0.5)
    expected = get_ids(data, "test") & get_ids(training_data, "test")
    prepared = data.prepare_for(trained_on)
    assert get_ids(prepared, "test") == expected
    assert prepared.get_split_warnings("test")[0].startswith(f"{50 - len(expected)} of the 50 series")


def test_result_and_scores_file_store_split_warning(training_data):
    background = fitlight.Background(training_data)
    explainer = fitlight.Occlusion(lambda x: x[:, -1, 0], background, task="binary", output="logits")
    data = read_rows(ROWS.assign(split="test"), split_column="split", split="test")
    assert explainer.explain(data, why=False).warnings[0].startswith("80 of the 100 series")
    writer = fitlight.ScoresWriter("scores.h5")
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=writer)
    trainer.predict(fitlight.ExplainModule(explainer), data.prepare_for(background.trained_on))
    with fitlight.open_scores("scores.h5") as scores:
        assert scores.warnings[0].startswith("80 of the 100 series")


def test_unconfirmed_ids_stay_in_declared_split_with_warning(trained_on):
    data = read_rows(make_rows(12, seed=1).assign(split="test"), split_column="split").prepare_for(trained_on)
    assert len(get_ids(data, "test")) == 12
    assert "are kept, although" in data.get_split_warnings("test")[0]


def test_untrained_generator_keeps_whole_user_split_with_warning(training_data):
    data = read_rows(ROWS, test_share=0.5)
    prepared = data.prepare_for(fit_generator(training_data, kind="mean").trained_on)
    assert get_ids(prepared, "test") == get_ids(data, "test")
    assert "are kept, although your model may have been trained" in prepared.get_split_warnings("test")[0]


def test_readmission_is_excluded_when_stay_ids_restart(training_data, trained_on):
    rows = make_rows(seed=1)
    patients = (rows.patient + 1000).mask(rows.stay == 1, min(get_ids(training_data, "train")) + 5000)
    assert 1 not in get_ids(read_rows(rows.assign(patient=patients)).prepare_for(trained_on), "test")


def test_split_of_only_training_series_is_refused(training_data, trained_on):
    rows = ROWS[ROWS.stay.isin(get_ids(training_data, "train"))].assign(split="test")
    with pytest.raises(FitlightError, match=r"65 of the 65 series .* so it is empty: set split='all'"):
        read_rows(rows, split_column="split", split="test").prepare_for(trained_on)


@pytest.mark.parametrize("split", ["val", "test"])
def test_held_out_split_of_changed_data_is_refused_without_record(trained_on, split):
    data = read_rows(ROWS[6:]).prepare_for(replace(trained_on, members=None))
    with pytest.raises(FitlightError, match=f"its {split} split may contain training series: set split='all'"):
        data.get_rows(split)


def test_unchanged_data_needs_no_record(training_data, trained_on):
    data = training_data.prepare_for(replace(trained_on, members=None))
    assert get_ids(data, "test") == get_ids(training_data, "test")
