"""The OpenMP wait policy of torch's threads. It must be set before torch is imported."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

PROBE_SECONDS = 0.04
MAX_PROBED_CORES = 16


def configure_wait_policy() -> None:
    """Make threads spin briefly, or not at all on a busy machine, unless the environment sets a policy.

    By default they spin for milliseconds, and a descheduled thread then stalls the others at every operation. No
    result depends on the policy.
    """
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        os.environ.update({"GOMP_SPINCOUNT": "1000"} if _are_cores_idle() else {"OMP_WAIT_POLICY": "PASSIVE"})


def _are_cores_idle() -> bool:
    """Return whether one busy thread per core gets over 85% of the CPU time during `PROBE_SECONDS`."""
    core_count = min(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MAX_PROBED_CORES
    )
    block = bytes(1 << 20)
    deadline = time.perf_counter() + PROBE_SECONDS

    def measure_cpu_time(_: int) -> float:
        while time.perf_counter() < deadline:
            hashlib.sha256(block)  # Hashing releases the GIL.
        return time.thread_time()

    with ThreadPoolExecutor(core_count) as pool:
        return sum(pool.map(measure_cpu_time, range(core_count))) > 0.85 * core_count * PROBE_SECONDS
