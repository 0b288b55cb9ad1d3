"""The hidden directory that holds a run's shards until they are merged."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from fitlight.core.errors import FitlightError, format_option
from fitlight.io.files import acquire_lock, restrict_permissions, write_atomically
from fitlight.results.storage.scores_file import merge_shards
from fitlight.results.storage.shards import ShardHeader, is_shard_intact


def compute_run_id(provenance: Mapping[str, Any]) -> str:
    """Return a hash of `provenance`, which is equal for runs that produce the same scores."""
    return hashlib.sha256(json.dumps(provenance, sort_keys=True).encode()).hexdigest()[:16]


class ShardDirectory:
    """The shard directory of one output file. One run at a time locks it, and any exit of the process unlocks it."""

    def __init__(self, output_path: Path) -> None:
        self.output_path = output_path
        self.path = output_path.with_name(f".{output_path.name}.shards")
        self.lock: BaseFileLock | None = None

    def acquire_lock(self) -> None:
        """Create and lock the directory. Raise `FitlightError` if another run holds the lock."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self.lock = self.lock or acquire_lock(
            self.path / "lock", f"another run is writing {self.output_path}: wait for it, or choose another output"
        )

    def begin_run(self, provenance: Mapping[str, Any], resume: bool) -> tuple[str, list[int]]:
        """Record `provenance`, and delete all shards except, with `resume`, the intact ones of the same run.

        Returns:
            The run id, which is the prefix of its shards' names, and the data set rows in the remaining shards.
        """
        run_id = compute_run_id(provenance)
        provenance_path = self.path / "run.json"
        if resume and provenance_path.exists() and self.list_shards():
            previous = json.loads(provenance_path.read_bytes())
            if changed := sorted(key for key in {*provenance, *previous} if provenance.get(key) != previous.get(key)):
                raise FitlightError(
                    f"the interrupted run for {self.output_path} differs in its {', '.join(changed)}: "
                    f"use the same settings, or restart without {format_option('resume', prefix='')}"
                )
        for path in self.path.iterdir():
            is_reserved = path == provenance_path or path.match("lock*") or path.match(".nfs*")
            if not is_reserved and not (resume and path.match(f"{run_id}-*.zip") and is_shard_intact(path)):
                path.unlink()
        with write_atomically(provenance_path) as temporary_path:
            temporary_path.write_text(json.dumps(provenance))
        return run_id, [row for shard in self.list_shards(run_id) for row in ShardHeader.from_shard(shard).rows]

    def create_shard_path(self, run_id: str) -> Path:
        """Return a unique path for a new shard of `run_id`."""
        return self.path / f"{run_id}-{uuid.uuid4().hex}.zip"

    def list_shards(self, run_id: str = "*") -> list[Path]:
        """Return the shards of `run_id`, or of all runs. An orphaned rank of an earlier run may still add one."""
        return sorted(self.path.glob(f"{run_id}-*.zip"))

    def merge_run(self, run_id: str, overwrite: bool, source_files: Iterable[Path]) -> None:
        """Merge the shards of `run_id` into the output file, with permissions no wider than those of `source_files`.

        The directory remains, with a marker file, so that the steps after the merge can be resumed.
        """
        merged_path = self.path / "merged.h5"
        merge_shards(self.list_shards(run_id), merged_path)
        target = self.output_path
        if target.exists() and not overwrite:
            target = target.with_name(f"{target.stem}-{uuid.uuid4().hex[:8]}{target.suffix}")
        restrict_permissions(merged_path, target, source_files)
        merged_path.replace(target)
        if target != self.output_path:
            self.release_lock(keep_resumable=False)
            raise FitlightError(f"{self.output_path} appeared during this run, so the scores are in {target}")
        (self.path / "merged").touch()
        for shard in self.list_shards():
            shard.unlink()

    def is_resumable(self) -> bool:
        """Return whether the directory holds shards, or the marker of a finished merge."""
        return bool(self.list_shards()) or (self.path / "merged").exists()

    def release_lock(self, keep_resumable: bool) -> None:
        """Unlock and delete the directory, if locked. With `keep_resumable`, a resumable directory is not deleted."""
        lock, self.lock = self.lock, None
        if lock is None:
            return
        if keep_resumable and self.is_resumable():
            return lock.release(force=True)
        shutil.rmtree(self.path, ignore_errors=True)
        lock.release(force=True)
        # NFS renames a deleted file that is still open, so the directory is empty only once the lock file is closed.
        with suppress(OSError):
            self.path.rmdir()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """Pickle without the lock, which cannot be transferred to another process."""
        return ShardDirectory, (self.output_path,)
