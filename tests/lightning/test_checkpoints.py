"""Tests of the checkpoint format's validation."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fitlight
from fitlight import BlackBox, FitlightError
from tests.support.helpers import make_random_generator


@pytest.fixture
def checkpoint():
    """Return the contents of a generator's checkpoint, which is also saved as `valid.ckpt`."""
    make_random_generator().save("valid.ckpt")
    return torch.load("valid.ckpt", weights_only=True)


def assert_load_fails(path, message):
    with pytest.raises(FitlightError, match=message):
        fitlight.load_generator(path)


def test_checkpoint_stores_format_version(checkpoint):
    assert checkpoint["format_version"] == 2


def test_newer_format_version_is_rejected(checkpoint):
    torch.save({**checkpoint, "format_version": 3}, "newer.ckpt")
    assert_load_fails("newer.ckpt", "format version 3")


def test_third_party_checkpoint_is_rejected():
    torch.save({"weight": torch.ones(1)}, "third_party.ckpt")
    assert_load_fails("third_party.ckpt", "not a fitlight")


def test_pickled_object_is_rejected(checkpoint):
    torch.save({**checkpoint, "object": np.random.default_rng()}, "pickled.ckpt")
    assert_load_fails("pickled.ckpt", "plain values")


def test_truncated_checkpoint_is_rejected(checkpoint):
    Path("truncated.ckpt").write_bytes(Path("valid.ckpt").read_bytes()[:999])
    assert_load_fails("truncated.ckpt", "damaged")


def test_missing_checkpoint_is_reported():
    assert_load_fails("missing.ckpt", "not exist")


def test_checkpoint_of_another_role_is_rejected(checkpoint):
    with pytest.raises(FitlightError, match="holds a generator, not a blackbox"):
        BlackBox.load("valid.ckpt")
