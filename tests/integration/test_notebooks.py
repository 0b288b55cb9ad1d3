"""The example notebooks run in a real kernel."""

import contextlib
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "docs/notebooks"


def run_notebook(file_name):
    """Execute a notebook in the working directory, save it there, and return the outputs of all cells."""
    notebook = NotebookClient(nbformat.read(NOTEBOOK_DIRECTORY / file_name, 4), timeout=300).execute()
    nbformat.write(notebook, file_name)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def select_display_data(outputs, mime_type):
    return [output["data"][mime_type] for output in outputs if mime_type in output.get("data", ())]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("own_model_notebook")


@pytest.fixture(scope="module")
def own_model_outputs(output_directory):
    with contextlib.chdir(output_directory):
        return run_notebook("own-model.ipynb")


def test_own_model_notebook_displays_all_figures(own_model_outputs):
    assert len(select_display_data(own_model_outputs, "image/png")) == 6


@pytest.mark.usefixtures("own_model_outputs")
def test_own_model_notebook_writes_report(output_directory):
    assert (output_directory / "report.html").exists()


def test_own_model_notebook_displays_summary_without_warnings(own_model_outputs):
    (summary,) = (html for html in select_display_data(own_model_outputs, "text/html") if "explained by fit" in html)
    assert "map " in summary
    assert "Warning" not in summary


def test_leak_notebook_ranks_leak_first_only_before_repair():
    stdout = "".join(output.get("text", "") for output in run_notebook("find-a-leak.ipynb"))
    assert "The leaky model relies most on temperature (measuring)." in stdout
    assert "The repaired model relies most on creatinine (value)." in stdout
