"""The layers of docs/architecture.md, and the naming rule as far as ruff cannot check it."""

import ast
import graphlib
import tomllib
from pathlib import Path

import pytest

from tests.support.helpers import run_python

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "fitlight"
ATTRIBUTION_LAYERS = [
    *("settings", "docstrings", "likelihoods", "draws", "shapley_weights", "groups", "input_checks"),
    *("prediction_check", "inference", "backends", "engine", "wrappers", "executors", "sampling"),
    *("base", "scoring", "why", "methods", "streaming"),
]
LAYERS = [
    *("core", "io", "nn"),
    *(f"attribution.{name}" for name in ATTRIBUTION_LAYERS),
    *("attribution", "data", "results", "reporting", "evaluation", "workflows", "explainers"),
    *("lightning", "runs", "reproduce", "cli", "__main__"),
]
MAX_ONE_WORD_SHARE = 0.2


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")


SYNTAX_TREES = {get_module_name(path): ast.parse(path.read_bytes()) for path in PACKAGE_DIRECTORY.rglob("*.py")}


def iterate_imports(module):
    for node in ast.walk(SYNTAX_TREES[module]):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SYNTAX_TREES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


IMPORTS = {module: set(iterate_imports(module)) for module in SYNTAX_TREES if module != "fitlight"}


def get_layer_index(module):
    return next(index for index, layer in enumerate(LAYERS) if f"{module}.".startswith(f"fitlight.{layer}."))


def find_imports(importer, imported):
    """Return the pairs of a module in the package `importer` and a module in `imported` that it imports."""
    return [
        (module, name)
        for module, names in IMPORTS.items()
        for name in names
        if f"{module}.".startswith(f"{importer}.") and f"{name}.".startswith(f"{imported}.")
    ]


def test_modules_import_only_lower_layers():
    violations = [
        (module, name)
        for module, name in find_imports("fitlight", "fitlight")
        if name == "fitlight" or get_layer_index(name) > get_layer_index(module)
    ]
    assert violations == []


def test_imports_have_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) >= len(IMPORTS)


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        ("fitlight.attribution", "fitlight.io"),
        ("fitlight.attribution", "fitlight.core.progress"),
        ("fitlight.attribution.sampling", "fitlight.attribution.backends.eager"),
        ("fitlight.attribution.sampling", "fitlight.attribution.backends.numba"),
        ("fitlight.attribution.sampling", "fitlight.attribution.executors"),
        ("fitlight.data", "fitlight.attribution"),
        ("fitlight.results", "fitlight.attribution"),
        ("fitlight.results", "fitlight.data"),
    ],
)
def test_package_is_independent_of_a_lower_one(importer, imported):
    assert find_imports(importer, imported) == []


@pytest.mark.parametrize("library", ["numba", "llvmlite"])
def test_only_the_numba_backend_imports_the_compiler(library):
    packages = {module.rpartition(".")[0] for module, _ in find_imports("fitlight", library)}
    assert packages == {"fitlight.attribution.backends.numba"}


def test_few_function_names_are_one_word():
    names = [
        node.name.strip("_")
        for tree in SYNTAX_TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__")
        if not any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    ]
    assert sum("_" not in name for name in names) / len(names) <= MAX_ONE_WORD_SHARE


def test_every_package_is_shipped():
    project = tomllib.loads((PACKAGE_DIRECTORY.parent / "pyproject.toml").read_text())
    packages = {get_module_name(path) for path in PACKAGE_DIRECTORY.rglob("__init__.py")}
    assert packages | {"fitlight.configs"} == set(project["tool"]["setuptools"]["packages"])


def test_explainers_import_no_lightning_duckdb_h5py_or_numba():
    slow_imports = {"pytorch_lightning", "lightning_fabric", "duckdb", "h5py", "numba"}
    code = "import sys; from fitlight import FIT, METHODS, Background, Forecaster, Monitor, Why"
    assert run_python("-c", f"{code}; print(sys.modules.keys() & {slow_imports})").stdout.strip() == "set()"


def test_show_imports_no_torch():
    scores_path = Path(__file__).parent / "formats/1/scores.h5"
    code = f"import sys; from fitlight.__main__ import main; main(['show', {str(scores_path)!r}])"
    assert run_python("-c", f"{code}; assert 'torch' not in sys.modules").returncode == 0
