"""Helpers that run child processes and inject faults."""

import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

TIMEOUT_SECONDS = 120


@contextmanager
def start_module(*arguments, **popen_options):
    """Start `python -m` with `arguments` and stderr merged into stdout. Kill its process group on exit."""
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        text=True,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **popen_options,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, process):
    """Poll until `condition()` is true. Fail with the output of `process` if it exits first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate(timeout=1)[0]
        assert time.monotonic() < deadline, f"the condition is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: writes beyond `max_bytes` of any file fail."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
