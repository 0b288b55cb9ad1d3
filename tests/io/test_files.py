"""The permissions of atomically written files, and locks."""

import errno
import fcntl
import os
import socket
import stat
from pathlib import Path

import pytest

from fitlight.core.errors import FitlightError
from fitlight.io import files
from fitlight.io.files import acquire_file_lock, acquire_lock, write_atomically
from fitlight.results.storage.shard_directory import ShardDirectory


@pytest.mark.parametrize(
    ("file_mode", "directory_mode", "expected_mode"),
    [(0o644, 0o755, 0o644), (0o640, 0o755, 0o640), (0o644, 0o700, 0o600)],
)
def test_output_permissions_are_limited_by_source_file_and_directory(file_mode, directory_mode, expected_mode):
    source = Path("in/data")
    source.parent.mkdir()
    source.touch()
    source.chmod(file_mode)
    source.parent.chmod(directory_mode)
    previous_umask = os.umask(0o022)
    with write_atomically(Path("out"), [source]) as temporary_path:
        os.umask(previous_umask)
        assert stat.S_IMODE(temporary_path.stat().st_mode) == expected_mode
    assert stat.S_IMODE(Path("out").stat().st_mode) == expected_mode


def make_flock_fail(monkeypatch, error_code):
    """Make `flock` raise `error_code`, and shorten the leases."""

    def raise_error(*_):
        raise OSError(error_code, "flock failed")

    monkeypatch.setattr(fcntl, "flock", raise_error)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.0)


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_lock_is_reacquired_and_removed_without_flock(error_code, monkeypatch):
    make_flock_fail(monkeypatch, error_code)
    for conflict_message in (None, "in use"):
        with acquire_file_lock(Path("lock"), conflict_message):
            assert Path("lock.lease").exists()
    assert not list(Path().iterdir())


def test_other_flock_error_is_raised(monkeypatch):
    make_flock_fail(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="flock failed"):
        acquire_lock(Path("lock"))


def test_shard_directory_excludes_second_run_without_flock(monkeypatch):
    make_flock_fail(monkeypatch, errno.ENOLCK)
    shard_directory = ShardDirectory(Path("s.h5"))
    shard_directory.acquire_lock()
    shard_directory.begin_run({}, resume=False)
    with pytest.raises(FitlightError, match="another run is writing"):
        ShardDirectory(Path("s.h5")).acquire_lock()
    shard_directory.release_lock(keep_resumable=False)
    assert not list(Path().iterdir())


def test_lease_of_job_killed_on_other_node_expires(monkeypatch):
    make_flock_fail(monkeypatch, errno.ENOLCK)
    marker_path = Path("lock.lease")
    with acquire_file_lock(Path("lock")):
        stale_marker = marker_path.read_text().replace(socket.gethostname(), "other-node")
    assert "other-node" in stale_marker
    marker_path.write_text(stale_marker)
    with acquire_file_lock(Path("lock"), "in use"):
        assert marker_path.read_text() != stale_marker
