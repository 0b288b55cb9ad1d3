"""Atomic writes, file permissions, locks, output-path checks and content hashes."""

import errno
import hashlib
import os
import stat
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fitlight.core.errors import FitlightError, format_option

if TYPE_CHECKING:
    from filelock import BaseFileLock

NO_LOCK_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
"""The errors of `flock` on a file system that does not support it. 524 is NFS's ENOTSUPP."""
LEASE_SECONDS = 30.0
"""The time after which a lease that its holder no longer renews can be taken over."""


@contextmanager
def write_atomically(path: Path, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a hidden temporary file next to `path`, which replaces `path` if the block succeeds.

    Its permissions are restricted to those of `sources` and of the file that it replaces.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.parent / f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        temporary_path.touch()
        restrict_permissions(temporary_path, path, sources)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename is None and error.errno:
            raise OSError(error.errno, f"could not write {path}: {os.strerror(error.errno)}") from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def restrict_permissions(path: Path, target: Path, sources: Iterable[Path]) -> None:
    """Remove the group and other permissions of `path` that any of `sources`, or an existing `target`, denies.

    `path` is the file that will become `target`. The sources' parent directories count too, except those that also
    contain `target`.
    """
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    files = {file.resolve() for file in (*sources, target) if file.exists()}
    directories = {directory for file in files for directory in file.parents}
    for source in (files | directories) - set(target.resolve().parents):
        source_status = source.stat()
        # A directory's execute bit stands for read and write permission on its contents.
        permissions = source_status.st_mode if source in files else (source_status.st_mode & 0o011) * 0o6
        group, others = permissions >> 3 & 0o7, permissions & 0o7
        mode &= 0o700 | (group if source_status.st_gid == status.st_gid else group & others) << 3 | others
    if mode != stat.S_IMODE(status.st_mode):
        path.chmod(mode)


@contextmanager
def create_temporary_directory() -> Iterator[str]:
    """Yield a private temporary directory. A child process removes it, even if this process is killed."""
    script = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        subprocess.Popen(
            [sys.executable, "-I", "-c", script, directory], stdin=subprocess.PIPE, start_new_session=True
        ),
    ):
        yield directory


def acquire_lock(lock_path: Path, conflict_message: str | None = None) -> "BaseFileLock":
    """Acquire an inter-process lock, and return it for the caller to `release`. It is freed if this process is killed.

    On a file system without `flock`, the lock is a lease on the marker file `<lock_path>.lease`. Unlike a plain marker,
    a lease expires, so a job that was killed on another node does not block its successor.

    Args:
        lock_path: The lock file.
        conflict_message: The `FitlightError` to raise if another process holds the lock. By default this call waits.
    """
    from filelock import FileLock, SoftFileLease, Timeout

    lock: BaseFileLock = FileLock(lock_path, thread_local=False, fallback_to_soft=False)
    try:
        try:
            lock.acquire(blocking=conflict_message is None)
        except OSError as error:
            if error.errno not in NO_LOCK_ERRNOS:
                raise
            lock = SoftFileLease(f"{lock_path}.lease", lease_duration=LEASE_SECONDS, thread_local=False)
            lock.acquire(timeout=-1 if conflict_message is None else 1.5 * LEASE_SECONDS)
    except Timeout as error:
        raise FitlightError(conflict_message) from error
    return lock


@contextmanager
def acquire_file_lock(lock_path: Path, conflict_message: str | None = None) -> Iterator[None]:
    """Hold the lock of `acquire_lock` inside the block, and then delete the lock file."""
    lock = acquire_lock(lock_path, conflict_message)
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def check_writable(directory: Path) -> None:
    """Raise unless `directory`, or its nearest existing parent, is writable. The directory is not created."""
    try:
        tempfile.TemporaryFile(dir=next(path for path in (directory, *directory.parents) if path.exists())).close()
    except OSError as error:
        raise FitlightError(f"cannot write to the directory {directory}: {error.strerror}") from error


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raise unless a file can be written at `path`. An existing file needs `overwrite`."""
    if path.is_dir():
        raise FitlightError(f"{path} is a directory: name a file in it")
    if path.exists() and not overwrite:
        raise FitlightError(
            f"{path} exists: choose another output, or replace it with {format_option('overwrite', prefix='')}"
        )
    check_writable(path.parent)


def hash_files(paths: Iterable[Path]) -> list[str]:
    """Return the hexadecimal SHA-256 of each file."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def check_format_version(path: str | Path, version: int, max_version: int) -> None:
    """Raise if the format `version` of the file at `path` is above `max_version`."""
    if version > max_version:
        raise FitlightError(f"{path} has format version {version}, and this fitlight reads up to {max_version}")
