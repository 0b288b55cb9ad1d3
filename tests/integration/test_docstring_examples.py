"""Each public name is imported lazily, documents its arguments, and has an example that runs."""

import doctest
import inspect
import re
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import fitlight
from fitlight.attribution.methods.fit import compute_fit_score
from tests.support.helpers import run_python

PUBLIC_OBJECTS = [getattr(fitlight, name) for name in fitlight.__all__]
DOCUMENTED_OBJECTS = [
    value
    for value in dict.fromkeys([*filter(callable, PUBLIC_OBJECTS), *fitlight.METHODS.values(), compute_fit_score])
    if not value.__module__.endswith("errors")
]
OBJECTS_WITHOUT_ARGS = (
    fitlight.Explanation,
    fitlight.Result,
    fitlight.Evaluation,
    fitlight.Parts,
    fitlight.Stateful,
    compute_fit_score,
)


def test_every_public_name_resolves():
    assert all(PUBLIC_OBJECTS)


def test_command_line_and_open_scores_do_not_import_torch():
    code = "import sys, fitlight, fitlight.__main__; fitlight.open_scores; print('torch' in sys.modules)"
    assert run_python("-c", code).stdout.strip() == "False"


@pytest.mark.parametrize(
    "documented",
    [value for value in DOCUMENTED_OBJECTS if value not in OBJECTS_WITHOUT_ARGS],
    ids=attrgetter("__name__"),
)
def test_args_section_lists_every_parameter(documented):
    section = inspect.getdoc(documented).partition("Args:")[2]
    assert set(re.findall(r"^    \**(\w+): ", section, re.MULTILINE)) == set(inspect.signature(documented).parameters)


@pytest.mark.parametrize("documented", DOCUMENTED_OBJECTS, ids=attrgetter("__name__"))
@pytest.mark.filterwarnings("ignore")
def test_example_passes(documented):
    shutil.copy(Path(__file__).parents[1] / "formats/1/scores.h5", ".")
    namespace = {"torch": torch, compute_fit_score.__name__: compute_fit_score}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(documented), namespace, "example", None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0
    assert results.failed == 0
