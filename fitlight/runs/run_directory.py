"""A training run's directory: its lock, its completion marker, and the search for existing runs."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from fitlight.io.files import acquire_file_lock, write_atomically

FINISHED_MARKER = "finished.json"
LATEST_CHECKPOINT = Path("checkpoints/latest.ckpt")
"""The last complete epoch of an unfinished run, relative to the run directory."""


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Lock `run_directory` against other training processes. The lock is released even if this process is killed."""
    run_directory.mkdir(parents=True, exist_ok=True)
    conflict_message = f"the run in {run_directory} is still training: wait for it, or stop it first"
    with acquire_file_lock(run_directory / ".lock", conflict_message):
        yield


def mark_finished(run_directory: Path, role: str, fingerprint: str, checkpoint: Path) -> None:
    """Write the marker that makes the run visible to `find_newest_checkpoint`, and delete `LATEST_CHECKPOINT`."""
    checkpoint = checkpoint.resolve()
    if checkpoint.is_relative_to(run_directory.resolve()):
        checkpoint = checkpoint.relative_to(run_directory.resolve())
    marker = {"role": role, "data": fingerprint, "checkpoint": str(checkpoint), "time": time.time()}
    with write_atomically(run_directory / FINISHED_MARKER) as temporary_path:
        temporary_path.write_text(json.dumps(marker))
    (run_directory / LATEST_CHECKPOINT).unlink(missing_ok=True)


def _matches_seed(run_directory: Path, seed: int | None) -> bool:
    """Return whether the run's saved config has `seed`. None matches every run."""
    config = run_directory / "config.yaml"
    return seed is None or (config.is_file() and (yaml.safe_load(config.read_bytes())["seed_everything"] or 0) == seed)


def is_unfinished(run_directory: Path) -> bool:
    """Return whether the run has a checkpoint to resume from and no completion marker."""
    return (run_directory / LATEST_CHECKPOINT).exists() and not (run_directory / FINISHED_MARKER).exists()


def find_unfinished_runs(parent_directory: Path, seed: int | None) -> list[Path]:
    """Return the directories of the unfinished runs with `seed` in `parent_directory`, newest first."""
    runs = [run for run in parent_directory.glob("*") if is_unfinished(run) and _matches_seed(run, seed)]
    return sorted(runs, key=lambda run: -(run / LATEST_CHECKPOINT).stat().st_mtime)


def find_newest_checkpoint(log_directory: Path, role: str, fingerprint: str, seed: int | None) -> Path | None:
    """Return the best checkpoint of the newest finished run that matches `role`, the data `fingerprint` and `seed`.

    Runs whose checkpoint has been deleted are skipped. Without a match, return None.
    """
    candidates = []
    for marker_path in log_directory.glob(f"*/*/{FINISHED_MARKER}"):
        marker = json.loads(marker_path.read_text())
        checkpoint = marker_path.parent / marker["checkpoint"]
        if (
            (marker["role"], marker["data"]) == (role, fingerprint)
            and checkpoint.is_file()
            and _matches_seed(marker_path.parent, seed)
        ):
            candidates.append((marker["time"], checkpoint))
    return max(candidates)[1] if candidates else None
