"""Lazy compilation and the disk cache, each of which needs a new process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tests

SMALL_THEN_LARGE_JOB = """
import json, sys, torch
from tests.support.helpers import make_binary_fit, make_random_generator, make_recurrent_model

explainer = make_binary_fit(make_recurrent_model(), make_random_generator())
explainer.attribute(torch.randn(20, 48, 4), measured="all")
report = {"small_job_imported_numba": "numba" in sys.modules}
explainer.attribute(torch.randn(20, 48, 4), measured="all", n_samples=2000)
loops = sys.modules["fitlight.attribution.backends.numba.loops"]
report["cache_hits"] = len(loops.compile_step_loop("GRU").stats.cache_hits)
print(json.dumps(report))
"""
COMPARISON_WITH_TORCH = """
import json, torch
from fitlight.attribution.backends.numba import lanes, loops
from tests.support.helpers import make_recurrent_model
from tests.support.numba_checks import assert_loops_match_torch

assert_loops_match_torch(make_recurrent_model(torch.nn.LSTM), torch.randn(29, 3, 4), [0, 2], 11)
print(json.dumps({"lanes": lanes.LANES, "is_cached": bool(loops.compile_step_loop("LSTM").stats.cache_path)}))
"""


def run_script(script, working_directory, **environment):
    """Run `script` in a new process, and return the JSON report on its last line of output."""
    process = subprocess.run(
        [sys.executable, "-c", script],
        cwd=working_directory,
        env=os.environ | {"PYTHONPATH": str(Path(tests.__file__).parents[1])} | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def job_reports(tmp_path_factory):
    """Return the reports of two consecutive processes that share a cache directory, and have no compiler on PATH."""
    cache_directory = tmp_path_factory.mktemp("numba_cache")
    return [
        run_script(SMALL_THEN_LARGE_JOB, cache_directory, NUMBA_CACHE_DIR=str(cache_directory), PATH="")
        for _ in range(2)
    ]


def test_small_job_does_not_import_numba(job_reports):
    assert not any(report["small_job_imported_numba"] for report in job_reports)


def test_second_process_loads_loop_from_disk_cache(job_reports):
    assert [report["cache_hits"] for report in job_reports] == [0, 1]


def test_loops_match_torch_without_avx512_or_cache_directory(tmp_path):
    report = run_script(
        COMPARISON_WITH_TORCH,
        tmp_path,
        NUMBA_CPU_NAME="generic",
        NUMBA_CACHE_DIR="",
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
    )
    assert report == {"lanes": 8, "is_cached": False}
