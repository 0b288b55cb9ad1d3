"""The built-in trees."""

import pytest
import pytorch_lightning as pl

import fitlight
from fitlight.data import State


def test_distributed_training_is_rejected():
    model = fitlight.Trees.for_data(State(n_series=20, n_steps=6))
    model.trainer = pl.Trainer(accelerator="cpu", devices=2, logger=False)
    with pytest.raises(fitlight.FitlightError, match=r"one process.*devices=1"):
        model.setup("fit")
