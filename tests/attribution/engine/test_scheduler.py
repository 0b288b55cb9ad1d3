"""The thread safety of chunks that run concurrently."""

import sys

import torch

from fitlight.attribution.engine import scheduler
from tests.support.helpers import assert_close, make_binary_fit, make_random_generator, make_recurrent_model


def test_scores_are_unchanged_by_many_concurrent_chunks(monkeypatch):
    monkeypatch.setattr(scheduler, "MIN_CHUNK_STEPS", 1)
    explainer = make_binary_fit(make_recurrent_model(), make_random_generator(), compile=True, n_samples=10)
    x = torch.randn(150, 2, 4)
    expected = explainer.attribute(x, measured="all")
    switch_interval = sys.getswitchinterval()
    thread_count = torch.get_num_threads()
    sys.setswitchinterval(1e-6)
    torch.set_num_threads(8)
    try:
        assert_close(explainer.attribute(x, measured="all", memory_mb=0.01), expected)
    finally:
        sys.setswitchinterval(switch_interval)
        torch.set_num_threads(thread_count)
