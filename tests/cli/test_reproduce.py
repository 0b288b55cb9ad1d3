"""`fitlight reproduce` on a very small Switch data set."""

from pathlib import Path

import pytest

from fitlight.reproduce import experiments
from tests.support.commands import enter_project, read_method_records, run_command

OUTPUT_DIRECTORY = Path("lightning_logs/reproduce_quick")


def run_reproduce():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(experiments.QUICK_SERIES_COUNTS, "switch", 15)
        return run_command("reproduce", "--quick", "--only", "switch", "--jobs", "1")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Return the directory and the standard output of a complete run."""
    with enter_project(tmp_path_factory.mktemp("reproduce")) as directory:
        return directory, run_reproduce()


def test_result_is_printed_beside_published_value(first_run):
    directory, stdout = first_run
    records = read_method_records(directory / OUTPUT_DIRECTORY / "switch/seed_0/methods_test.json")
    auprc = records[experiments.PAPER_FIT]["figures"]["authors/auprc"]["value"]
    assert f"{auprc:.3f}" in next(row for row in stdout.splitlines() if "| 0.159" in row)


def test_generator_ablation_is_printed(first_run):
    _, stdout = first_run
    assert "Table 5" in stdout


def test_second_run_reuses_models_and_results(first_run, tmp_path):
    log_path = OUTPUT_DIRECTORY / "switch/seed_0/log.txt"
    with enter_project(tmp_path, first_run[0]):
        expected_report = (OUTPUT_DIRECTORY / "results.md").read_text()
        log_path.unlink()
        run_reproduce()
        assert (OUTPUT_DIRECTORY / "results.md").read_text() == expected_report
        assert "tested " not in log_path.read_text()
        assert "trained now" not in log_path.read_text()


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--jobs", "0"], "--jobs and --seeds must be at least 1, got 0 and 3"),
        (["--causes", "missing"], "--causes missing is not a directory"),
        (["--mimic", "missing"], "--mimic missing is not a directory"),
    ],
)
def test_invalid_option_is_rejected(arguments, pattern):
    with pytest.raises(SystemExit, match=pattern):
        run_command("reproduce", "--only", *arguments)
