import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import fitlight
from tests.support.frames import get_fit_result

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def freeze_imported_objects():
    """Exclude imported objects from garbage collection, so that full collections do not traverse all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Seed torch, and run the test in an empty working directory."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def two_threads():
    """Set torch's thread count to 2 for the test."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def open_data():
    """Return the directory that holds the unpacked open ICU data sets."""
    if "FITLIGHT_TEST_DATA" not in os.environ:
        pytest.skip("FITLIGHT_TEST_DATA is not set")
    return Path(os.environ["FITLIGHT_TEST_DATA"])


@pytest.fixture(scope="module", params=["memory", "file"])
def stays_result(request, tmp_path_factory):
    """Yield the FIT result of the small frame of stays, in memory or from its scores file."""
    if request.param == "memory":
        yield get_fit_result()
    else:
        path = tmp_path_factory.mktemp("result") / "scores.h5"
        get_fit_result().save(path)
        with fitlight.open_scores(path) as file_result:
            yield file_result
