"""The DataModule's scaling, fingerprint and preparation for trained models."""

import numpy as np
import pytest
from numpy import nan

from fitlight.core.schema import Schema
from fitlight.data import State
from fitlight.data.module import InMemoryDataModule
from fitlight.data.scaling import Preparation
from fitlight.data.training_data import TrainingData
from tests.support.stays import make_cohort


def test_scaling_is_fitted_on_training_measurements_only():
    values = [[1, 5, nan], [nan, 5, nan], [3, 5, nan], [999, 0, 1]]
    data = InMemoryDataModule(make_cohort(values, [3, 1], splits=np.array(["train", "test"])))
    assert data.scaling.mean == (2, 5, 0)
    assert data.scaling.scale == (1, 1, 1)


@pytest.fixture
def data():
    return InMemoryDataModule(make_cohort([[1, 2, 3]], [1]))


@pytest.fixture
def trained_on():
    scaling = Preparation(["x2", "x0"], [1, 0], [2, 1], "forward").to_scaling()
    return TrainingData(Schema.from_columns(2, ["x2", "x0"]), scaling, "other")


def test_prepare_for_applies_training_feature_order_and_scaling(data, trained_on):
    assert next(iter(data.prepare_for(trained_on).predict_dataloader())).values.tolist() == [[[1, 1]]]


def test_prepare_for_selects_all_series_of_new_data(data, trained_on):
    assert data.prepare_for(trained_on).split == "all"


def test_prepare_for_does_not_modify_original(data, trained_on):
    data.prepare_for(trained_on)
    assert data.split is None
    assert len(data.cohort.schema.names) == 3


def test_fingerprint_ignores_loading_options():
    assert State().fingerprint == State(batch_size=3, split="val", cache=None).fingerprint


def test_fingerprint_depends_on_source_settings_and_splits():
    variants = [State(), State(seed=1), State(n_steps=9), State(gain=1), State(split_seed=1), State(test_share=0.1)]
    assert len({variant.fingerprint for variant in variants}) == len(variants)
