"""A model whose graph depends on the series length or on the values equals whole prefixes, or falls back to them."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import fitlight
from fitlight.attribution.executors.traced import executor
from fitlight.core.series import Series
from tests.support import model_zoo, random_programs
from tests.support.random_programs import CAUSAL_LAYERS, IRREGULAR_LAYERS, POOLS
from tests.support.tracing import TRACEABLE_MODELS


def create_executor(model, step_count=20):
    """Return the executor of `model`, validated on series that have no rare values."""
    x = torch.randn(3, step_count, 4).clamp(-3, 3)
    explainer = fitlight.Occlusion(model, fitlight.Background(x, measured="all"), task="regression", output="values")
    return explainer.get_executor(Series.from_arrays(x, "all"))


@pytest.mark.parametrize("seed", range(12))
def test_random_program_equals_whole_prefixes_or_falls_back(seed):
    description, verdict = random_programs.run_random_program(seed)
    assert verdict != "wrong", description  # A program that is really non-causal is refused.


@pytest.mark.parametrize("layer_name", sorted(IRREGULAR_LAYERS.keys() - {"initial mean"}))
def test_irregular_layer_is_detected_without_inputs_that_activate_it(layer_name):
    model = random_programs.make_model(IRREGULAR_LAYERS[layer_name], size=13, pool=POOLS["sum"])
    assert create_executor(
        model, step_count=27 if layer_name in ("long series", "periodic length") else 16
    ).path.startswith("quadratic")


@pytest.mark.parametrize("layer_name", CAUSAL_LAYERS)
def test_causal_layer_is_replayed(layer_name):
    model = random_programs.make_model(CAUSAL_LAYERS[layer_name], size=13, pool=POOLS["sum"])
    assert create_executor(model).path.startswith("linear")


@pytest.mark.parametrize(("layer_name", "size"), [("one length", 10), ("long series", 5), ("index branch", 0)])
def test_recurrent_model_is_verified_beyond_its_probe(layer_name, size):
    def forward(net, x):
        return net.out(net.rnn(x + IRREGULAR_LAYERS[layer_name](random_programs.select_rare(x), size))[0][:, -1])

    model = model_zoo.FunctionalModule(forward, rnn=nn.GRU(4, 6, batch_first=True), out=nn.Linear(6, 2))
    batch = random_programs.make_batch(random.Random(0))
    assert random_programs.compare_with_prefixes(model, *batch) != "wrong"


def test_special_short_prefixes_are_rerun_whole():
    model = random_programs.make_model(IRREGULAR_LAYERS["short series"], size=3, pool=POOLS["sum"])
    assert random_programs.compare_with_prefixes(model, *random_programs.make_batch(random.Random(0))) == "equal"


@pytest.mark.parametrize("model_name", ["packed, last output", "attention, bmm", "attention, matmul", "TCN"])
def test_causal_model_is_traced_at_few_lengths(model_name, monkeypatch):
    lengths = set()
    trace_model = executor.trace_model
    monkeypatch.setattr(
        executor, "trace_model", lambda model, x, symbolic: lengths.add(x.shape[1]) or trace_model(model, x, symbolic)
    )
    create_executor(TRACEABLE_MODELS[model_name]())
    assert lengths == {1, 19, 20}


def test_stored_sizes_are_integers_after_tracing():
    def forward(net, x):
        net.step_count, net.shapes = x.shape[1], [x.shape]
        return x.sum(1)

    model = model_zoo.FunctionalModule(forward)
    executor.trace_model(model, torch.randn(2, 7, 4), symbolic=True)
    assert [type(size) for size in (model.step_count, *model.shapes[0])] == [int] * 4


@pytest.mark.parametrize(
    "create_positions",
    [
        lambda length: torch.from_numpy(np.arange(length, dtype=np.float32)),
        lambda length: torch.tensor(list(range(length))),
        lambda length: torch.arange(length) if isinstance(length, int) else None,
    ],
    ids=["numpy", "range", "isinstance"],
)
def test_model_that_needs_an_integer_length_is_replayed(create_positions):
    model = model_zoo.make_linear_model(lambda x: x + create_positions(x.shape[1])[:, None], 4)
    assert create_executor(model, step_count=8).path.startswith("linear")
