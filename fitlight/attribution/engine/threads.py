"""A thread pool for CPU work, with nested cancellation and a shared memory budget."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

import torch

MAX_WORKERS = 8
"""More workers would contend for the interpreter lock. Further cores go to torch's intra-op threads."""
_worker_state = threading.local()


def get_max_workers() -> int:
    """Return the number of workers to use. It is 1 without OpenMP, as torch's thread count is then not per thread."""
    return min(torch.get_num_threads(), MAX_WORKERS) if torch.backends.openmp.is_available() else 1


def get_concurrent_thread_count() -> int:
    """Return the number of threads that share the memory budget, including the current one."""
    return getattr(_worker_state, "concurrent_thread_count", 1)


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], worker_count: int
) -> list[Result]:
    """Return the result of `function` for each task, in order. Worker threads run without gradients.

    Calls may be nested. When an outer call fails, the inner ones are cancelled before their next task.

    A core that runs all operations of a task keeps the task's data in its cache. Torch's intra-op parallelism would
    move the data between caches at every operation.
    """
    worker_count = min(worker_count, len(tasks))
    torch_thread_count = torch.get_num_threads()
    outer_thread_count = get_concurrent_thread_count()
    cancel_events: list[threading.Event] = [*getattr(_worker_state, "cancel_events", []), threading.Event()]

    def run_task(task: Task) -> Result:
        if any(event.is_set() for event in cancel_events):
            raise CancelledError
        return function(task)

    if worker_count < 2:
        return [run_task(task) for task in tasks]

    def initialize_worker() -> None:
        _worker_state.cancel_events = cancel_events
        _worker_state.concurrent_thread_count = outer_thread_count * worker_count
        torch.get_num_threads()  # The first call in a thread resets its thread count, so it must precede the setter.
        torch.set_num_threads(torch_thread_count // worker_count)

    pool = ThreadPoolExecutor(worker_count, "fitlight", initialize_worker)
    try:
        return list(pool.map(torch.no_grad()(run_task), tasks))
    finally:
        cancel_events[-1].set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_thread_count)
