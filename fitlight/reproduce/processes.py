"""Running experiments concurrently, with each command in a subprocess."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from fitlight.core.errors import FitlightError
from fitlight.reproduce.experiments import Experiment


def run_experiments(experiments: list[Experiment], split: str, job_count: int) -> None:
    """Run `job_count` experiments at a time, and divide the CPU cores equally among them.

    The commands reuse existing models and results. If one fails, the others are terminated.
    """
    environment = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // job_count))} | os.environ
    processes: list[subprocess.Popen[bytes]] = []
    stop_event = Event()

    def run_experiment(experiment: Experiment) -> None:
        start_time = time.time()
        name = f"{experiment.dataset}, seed {experiment.seed}"
        log_path = experiment.directory / "log.txt"
        log_path.parent.mkdir(parents=True, exist_ok=True)
        for arguments in experiment.generate_commands(split):
            if stop_event.is_set():
                return
            with log_path.open("ab") as log_file:
                process = subprocess.Popen(
                    [sys.executable, "-m", "fitlight", *arguments], stdout=log_file, stderr=log_file, env=environment
                )
                processes.append(process)
            if process.wait():
                message = log_path.read_text(errors="replace").splitlines()[-1].removeprefix("fitlight: error: ")
                raise FitlightError(f"{name}: {message} (see {log_path})")
        print(f"finished   {name}, in {time.time() - start_time:.0f} s", flush=True)

    pool = ThreadPoolExecutor(job_count)
    try:
        list(pool.map(run_experiment, experiments))
    finally:
        stop_event.set()
        for process in processes:
            process.terminate()
        pool.shutdown(cancel_futures=True)
