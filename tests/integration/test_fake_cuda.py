"""Devices are never mixed, and FIT's tiles never synchronise with one. test_cuda.py needs a real GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fitlight
from fitlight.attribution.engine import scheduler
from fitlight.attribution.executors.traced import as_recurrent, executor
from fitlight.attribution.executors.traced.rules import recurrence
from fitlight.core.series import Series
from fitlight.nn.stateful_network import StatefulNetwork
from fitlight.nn.tcn import TCN
from tests.support import model_zoo
from tests.support.evaluation import run_suite
from tests.support.fake_cuda import CUDA, FakeCudaMode, is_on_device, mark_tensors
from tests.support.helpers import assert_close, make_explainer, make_recurrent_model, make_sparse_series

MEMORY_MB = 64
FAST_SETTINGS = {"epochs": 2, "permutations": 1}
TRACED_MODELS = model_zoo.RECURRENT_MODELS | model_zoo.CAUSAL_MODELS


def make_inputs():
    """Return x, with a binary feature, and the keyword arguments that describe it."""
    x, measured = make_sparse_series(4, 6, measured_fraction=0.8)
    x[..., 1] = (x[..., 1] > 0).float()
    return x, {"measured": measured, "lengths": torch.tensor([6, 3, 6, 5])}


@pytest.fixture
def trace_on_device(monkeypatch):
    """Trace models with the fake device suspended, as it cannot intercept ATen operations, and mark the trace after."""
    record_on_host = executor.trace_model

    def record_and_mark(model, x, symbolic):
        with torch.overrides._pop_mode_temporarily() if torch._C._len_torch_function_stack() else nullcontext():
            trace = record_on_host(model, x, symbolic)
        mark_tensors([item.value for node in trace.nodes for item in (node, *node.operands)], is_on_device(x))
        return trace

    def create_parameter(value, requires_grad=True):
        return mark_tensors(nn.Parameter(value, requires_grad), is_on_device(value))

    monkeypatch.setattr(executor, "trace_model", record_and_mark)
    for module in (as_recurrent, recurrence):
        monkeypatch.setattr(module, "nn", SimpleNamespace(**vars(nn) | {"Parameter": create_parameter}))


@pytest.mark.usefixtures("trace_on_device")
@pytest.mark.parametrize("name", [name for name in TRACED_MODELS if "packed" not in name])
def test_traced_model_scores_match_cpu(name):
    model = TRACED_MODELS[name]()
    x = torch.randn(3, 8, 4)
    explainer = make_explainer("fit_delayed", model, x, horizon=2, n_samples=2, memory_mb=MEMORY_MB)
    with FakeCudaMode():
        model.to(CUDA)
        scores = explainer.attribute(x.to(CUDA), measured="all")
    assert is_on_device(scores)
    assert explainer.path.startswith("linear")
    assert_close(scores, explainer.attribute(x, measured="all"))


@pytest.mark.usefixtures("trace_on_device")
@pytest.mark.parametrize("model_type", ["recurrent", "stateful", "opaque", "traced"])
@pytest.mark.parametrize("name", [name for name in fitlight.METHODS if name != "retain"])
def test_method_scores_match_cpu(name, model_type):
    x, arguments = make_inputs()
    lstm = make_recurrent_model(nn.LSTM, num_layers=2)
    models = {
        "recurrent": lstm,
        "stateful": StatefulNetwork(TCN(4, 6, 1), nn.Linear(6, 1)),
        "opaque": nn.Sequential(lstm),
    }
    model = models.get(model_type) or model_zoo.ConvLSTM()
    settings = {key: value for key, value in FAST_SETTINGS.items() if key in fitlight.METHODS[name].get_setting_names()}
    if name == "fit":
        settings |= {"subsets": [[0, 1]], "share": 0.9, "reference": "previous"}
    explainer = make_explainer(
        name, model, x, context=[3], by_prefix=model_type == "opaque", memory_mb=MEMORY_MB, **settings
    )
    with FakeCudaMode():
        model.to(CUDA)
        scores = explainer.explain(x.to(CUDA), **arguments).scores
    assert is_on_device(scores)
    assert_close(scores, explainer.explain(x, **arguments).scores)


def test_evaluation_metrics_match_cpu():
    x, arguments = make_inputs()
    model = make_recurrent_model()
    explainer = make_explainer("fit", model, x, subsets=[[0, 1]], memory_mb=MEMORY_MB)
    batch = Series.from_arrays(x, **arguments)
    batch.labels = (x[..., :1] > 0).float()
    truth = x > 1
    settings = {"drops": ["cell", "percentile", "top_k"], "start": 1, "label_per": "step"}
    expected = run_suite(explainer, batch, {"changes": truth}, **settings)
    with FakeCudaMode():
        model.to(CUDA)
        actual = run_suite(explainer, batch.to(CUDA), {"changes": truth.to(CUDA)}, **settings)
    assert actual == pytest.approx(expected, abs=1e-5, nan_ok=True)


def test_monitor_scores_match_cpu():
    x, arguments = make_inputs()
    model = make_recurrent_model()
    explainer = make_explainer("fit", model, x, subsets=[[0, 1]], memory_mb=MEMORY_MB)
    expected = explainer.explain(x, **arguments).scores[:, 1]
    with FakeCudaMode():
        model.to(CUDA)
        monitor = fitlight.Monitor(explainer)
        scores = [monitor.update(x[:, step], measured=arguments["measured"][:, step]).scores for step in range(2)]
    assert_close(scores[1], expected)


def test_fit_tiles_do_not_synchronise(monkeypatch):
    x, arguments = make_inputs()
    model = make_recurrent_model()
    explainer = make_explainer("fit", model, x, context=[3], memory_mb=0.5, n_samples=100)
    tile_results = []

    def map_and_check(function, items, worker_count):
        if isinstance(items[0], torch.Tensor):  # These are chunks, not tiles.
            return [function(item) for item in items]
        tile_results.append(function(items[0]))  # The first tile may fill caches.
        previous_count = len(gpu.synchronisations)
        tile_results.extend(map(function, items[1:]))
        assert gpu.synchronisations[previous_count:] == []
        return tile_results[-len(items) :]

    monkeypatch.setattr(scheduler, "map_in_threads", map_and_check)
    with FakeCudaMode() as gpu:
        model.to(CUDA)
        explainer.attribute(x.to(CUDA), **arguments)
    assert len(tile_results) > 5
    assert gpu.synchronisations


@pytest.mark.parametrize(
    "operation",
    [lambda x: x * torch.ones(3), lambda x: torch.ones(3)[x.long()], lambda x: x.numpy()],
    ids=["arithmetic", "index", "numpy"],
)
def test_fake_device_rejects_mixed_devices(operation):
    with FakeCudaMode() as gpu:
        x = torch.ones(3, device=CUDA)
        with pytest.raises(AssertionError):
            operation(x)
        assert x.device == CUDA
    assert not gpu.synchronisations


def test_fake_device_records_synchronisations():
    with FakeCudaMode() as gpu:
        x = torch.ones(3, device=CUDA)
        x[[0]], x[x > 0], x.sum().item(), torch.ones(3).to(x)
    assert len(gpu.synchronisations) == 4
