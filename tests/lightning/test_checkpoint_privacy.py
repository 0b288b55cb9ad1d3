"""A checkpoint identifies no series, and its permissions are no wider than those of its source."""

import hashlib
import os
import stat
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import fitlight
from fitlight import BlackBox
from tests.support.stays import make_stays, read_stays

ROWS = make_stays(40, 7_000_000)


@pytest.fixture(autouse=True)
def use_default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.fixture(scope="module")
def data():
    return read_stays(ROWS)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def read_source(mode):
    ROWS.to_csv("stays.csv", index=False)
    Path("stays.csv").chmod(mode)
    return read_stays("stays.csv", cache=None)


def get_test_ids(rows, checkpoint_path):
    return sorted(read_stays(rows).prepare_for(BlackBox.load(checkpoint_path).trained_on).tensors("test").ids)


def test_checkpoint_depends_on_ids_only_through_fingerprint_of_whole_source():
    stored = []
    for offset in (0, 1_000_000):
        rows = ROWS.assign(stay=ROWS.stay + offset, patient=ROWS.stay // 2 + offset)
        BlackBox.for_data(read_stays(rows, group="patient")).save("model.ckpt")
        checkpoint = torch.load("model.ckpt", weights_only=True)
        del checkpoint["state_dict"], checkpoint["fitlight"]["fingerprint"]
        stored.append(repr(checkpoint))
    assert stored[0] == stored[1]


def test_record_beside_checkpoint_is_private_and_restores_splits(data):
    BlackBox.for_data(data).save("model.ckpt")
    assert [get_mode(path) for path in Path().glob(".private-splits-*")] == [0o600]
    assert get_test_ids(ROWS[::-1], "model.ckpt") == data.tensors("test").ids


@pytest.mark.parametrize("damage_record", [Path.unlink, lambda path: path.write_text("damaged")])
def test_checkpoint_loads_without_readable_record(data, damage_record):
    BlackBox.for_data(data).save("model.ckpt")
    damage_record(next(Path().glob(".private-splits-*")))
    assert BlackBox.load("model.ckpt").trained_on.members is None


def test_saving_older_checkpoint_moves_id_hashes_to_record(data):
    BlackBox.for_data(data).save("model.ckpt")
    checkpoint = torch.load("model.ckpt", weights_only=True)
    checkpoint["fitlight"]["members"] = {
        split: "".join(
            hashlib.blake2b(f"series {series_id}".encode(), digest_size=8, key=data.fingerprint.encode()).hexdigest()
            for series_id in data.tensors(split).ids
        )
        for split in ("train", "val", "test")
    }
    Path("old").mkdir()
    torch.save(checkpoint, "old/model.ckpt")
    BlackBox.load("old/model.ckpt").save("old/model.ckpt")
    assert checkpoint["fitlight"]["members"]["train"][:16].encode() not in Path("old/model.ckpt").read_bytes()
    assert get_test_ids(ROWS[::-1], "old/model.ckpt") == data.tensors("test").ids


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_saved_checkpoint_and_its_copy_have_mode_of_source(mode):
    fitlight.fit_generator(read_source(mode), max_epochs=1, hidden_size=4).save("generator.ckpt")
    fitlight.load_generator("generator.ckpt").save("copy.ckpt")
    assert (get_mode("generator.ckpt"), get_mode("copy.ckpt")) == (mode, mode)


def test_checkpoint_of_deleted_source_is_private():
    model = BlackBox.for_data(read_source(0o600))
    Path("stays.csv").unlink()
    model.save("model.ckpt")
    assert get_mode("model.ckpt") == 0o600


def test_checkpoints_of_plain_trainer_have_mode_of_source():
    data = read_source(0o600)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False)
    trainer.fit(BlackBox.for_data(data, hidden_size=4), data)
    trainer.save_checkpoint("manual.ckpt")
    assert [get_mode(path) for path in Path().rglob("*.ckpt")] == [0o600, 0o600]
