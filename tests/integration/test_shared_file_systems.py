"""Locking and concurrent access, with simulated NFS behavior."""

import errno
import shutil
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import fitlight
from fitlight import FitlightError
from fitlight.data import State, Table
from fitlight.results.storage.shard_directory import ShardDirectory
from tests.support.processes import TIMEOUT_SECONDS, limit_file_size, start_module

SCORES_PATH = Path(__file__).parents[1] / "formats/1/scores.h5"


def test_shard_directory_is_removed_despite_nfs_silly_rename(monkeypatch):
    """NFS keeps a deleted file under a hidden name until it is closed, which the open lock file triggers."""
    shard_directory = ShardDirectory(Path("s.h5"))
    shard_directory.acquire_lock()
    nfs_file = Path(".s.h5.shards/.nfs0001")
    original_rmtree = shutil.rmtree
    original_release = shard_directory.lock.release

    def remove_all_but_open_file(path, **_):
        original_rmtree(path)
        path.mkdir()
        nfs_file.touch()

    def release_and_remove_open_file(force):
        original_release(force)
        nfs_file.unlink(missing_ok=True)

    monkeypatch.setattr(shutil, "rmtree", remove_all_but_open_file)
    monkeypatch.setattr(shard_directory.lock, "release", release_and_remove_open_file)
    shard_directory.release_lock(keep_resumable=False)
    assert not shard_directory.path.exists()


def test_concurrent_ranks_read_source_once():
    Path("source").touch()
    reader_ids = []

    class SlowState(State):
        def files(self):
            return [Path("source")]

        def read(self):
            reader_ids.append(threading.get_ident())
            time.sleep(0.3)
            return super().read()

    threads = [threading.Thread(target=lambda: SlowState(8, 5).cohort) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(reader_ids) == 1


@pytest.fixture
def source_array():
    """Return the array in the source file `x.npz`."""
    x = np.random.default_rng(0).normal(size=(300, 100, 8)).astype(np.float32)
    np.savez("x.npz", x=x)
    return x


def test_concurrent_processes_share_one_cache_entry(source_array):
    Path("load.py").write_text("from fitlight.data import Table\nprint(float(Table('x.npz').cohort.values.sum()))")
    with start_module("load") as first, start_module("load") as second:
        outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in (first, second)]
    assert [float(output.split()[-1]) for output in outputs] == pytest.approx([source_array.sum()] * 2, rel=1e-4)
    assert len(list(Path("data/cache").iterdir())) == 1


def test_full_disk_leaves_no_partial_cache_entry(source_array):
    with (
        limit_file_size(source_array.nbytes + 100),
        pytest.raises(OSError, match=r"could not write other/table.*File too large"),
    ):
        Table("x.npz", cache="other").get_rows("all")
    assert not list(Path("other").iterdir())


def make_hdf5_locking_fail(monkeypatch, error_code):
    """Make `h5py.File` raise `error_code` unless the caller sets `locking`."""
    original_class = h5py.File

    def open_file(name, locking=None):
        if locking is None:
            raise OSError(error_code, "unable to lock file")
        return original_class(name, locking=locking)

    monkeypatch.setattr(h5py, "File", open_file)


def test_scores_file_opens_without_lock_support(monkeypatch):
    make_hdf5_locking_fail(monkeypatch, errno.ENOLCK)
    with fitlight.open_scores(shutil.copy(SCORES_PATH, ".")) as scores:
        assert len(scores) == 3


def test_locked_scores_file_is_reported_as_locked(monkeypatch):
    make_hdf5_locking_fail(monkeypatch, errno.EAGAIN)
    with pytest.raises(FitlightError, match="is locked by"):
        fitlight.open_scores(SCORES_PATH)
