"""`fitlight show`."""

import base64
import json
import os
import re
import subprocess
import sys
import zlib
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import xarray
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fitlight
from fitlight.__main__ import main
from fitlight.core.schema import Feature, Schema
from fitlight.reporting.plots import tensorboard_export
from fitlight.reporting.result import Result
from tests.support.scores_files import MARKUP_ID, SERIES_IDS, write_lactate_scores


@pytest.fixture(scope="module")
def scores_path(tmp_path_factory):
    return write_lactate_scores(tmp_path_factory.mktemp("show") / "s.h5")


def read_image_tags(log_directory):
    return EventAccumulator(log_directory).Reload().Tags()["images"]


@pytest.mark.parametrize(
    ("method", "lag", "expected"),
    [
        (
            fitlight.FIT,
            0,
            "hour 3: risk 0.34 → 0.82; lactate 2.1 → 5.4 mmol/L raised it most above what was expected (0.34)",
        ),
        (fitlight.FITDelayed, 2, "hour 5: risk 0.34 → 0.82; lactate 2.1 → 5.4 mmol/L, at hour 3, explains it most"),
        (fitlight.DeltaSHAP, 0, "hour 3: risk 0.34 → 0.82; lactate 2.1 → 5.4 mmol/L scores highest by deltashap"),
    ],
    ids=["fit", "fit_delayed", "deltashap"],
)
def test_step_story_uses_source_units(method, lag, expected, capsys):
    main(["show", write_lactate_scores("s.h5", method, lag, why=False), "--series", "007"])
    assert capsys.readouterr().out.splitlines()[1:] == [f"  {expected}"]


@pytest.mark.parametrize(("lag", "hours"), [(0, "2 to 3"), (2, "2 to 5")])
def test_episode_interval_includes_its_cause(scores_path, lag, hours, capsys):
    main(["show", write_lactate_scores("s.h5", lag=lag) if lag else scores_path, "--series", "007"])
    assert capsys.readouterr().out.splitlines()[1] == (
        f"  hours {hours}: risk 0.34 → 0.82. lactate 2.1 → 5.4 mmol/L added 0.48. "
        "Had it stayed, the risk would be 0.34."
    )


def test_story_of_decrease_uses_negative_verb(scores_path, capsys):
    main(["show", scores_path, "--series", MARKUP_ID])
    assert "2.1 → 1 mmol/L took off 0.14" in capsys.readouterr().out


def test_overview_lists_top_series_by_prediction_range(scores_path, capsys):
    main(["show", scores_path, "--top", "3"])
    assert re.findall(r"^  (.*?)  hours", capsys.readouterr().out, re.MULTILINE) == ["007", MARKUP_ID, "=1+1"]


def test_overview_tables_rank_causal_feature_first(scores_path, capsys):
    main(["show", scores_path, "--top", "3"])
    first_cells = re.findall(r"^\| (\S+)", capsys.readouterr().out, re.MULTILINE)
    assert first_cells == ["feature", "lactate", "feature", "lactate", "<b>hr/$"]


@pytest.mark.parametrize(("arguments", "path"), [([], "cohort.PNG"), (["--series", MARKUP_ID], "series.png")])
def test_saved_figure_is_not_blank(scores_path, arguments, path):
    main(["show", scores_path, *arguments, "--figure", path])
    assert imread(path).std() > 0.05


def test_tensorboard_tag_excludes_markup_of_series_id(scores_path):
    main(["show", scores_path, "--series", MARKUP_ID, "--tensorboard", "logs"])
    (tag,) = read_image_tags("logs")
    assert tag.count("/") == 1
    assert "<" not in tag


def test_tensorboard_tags_differ_between_methods():
    for method in (fitlight.FIT, fitlight.DeltaSHAP):
        write_lactate_scores("s.h5", method, series_ids=["Müller 7", *SERIES_IDS[1:]])
        main(["show", "s.h5", "--series", "Müller 7", "--tensorboard", "logs"])
        Path("s.h5").unlink()
    assert sorted(read_image_tags("logs")) == [f"series/01 id Müller 7 by {name} in s" for name in ("deltashap", "fit")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--series", "7"], "has no series 7"),
        (["--figure", "existing.png"], "exists"),
        (["--table", "t.xlsx"], "is neither"),
        (["--threshold", "0.3"], "--threshold 0.3 has no effect without --by alarm"),
        (["--threshold", "0.3", "--html", "page.html"], "needs labels"),
    ],
)
def test_invalid_argument_exits_with_message(scores_path, arguments, message):
    Path("existing.png").write_bytes(b"image")
    with pytest.raises(SystemExit, match=message):
        main(["show", scores_path, *arguments])


def test_overwrite_refuses_scores_file_as_output(scores_path):
    with pytest.raises(SystemExit, match="the scores file itself"):
        main(["show", scores_path, "--html", scores_path, "--overwrite"])


def test_legacy_stdout_encoding_gets_ascii_arrows(monkeypatch):
    write_lactate_scores("s.h5", series_ids=["山田", *SERIES_IDS[1:]])
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    command = [sys.executable, "-m", "fitlight", "show", "s.h5", "--series", "007", "山田"]
    process = subprocess.run(command, capture_output=True)
    assert process.returncode == 0
    assert "lactate 2.1 -> 5.4 mmol/L" in process.stdout.decode("cp1252")


@pytest.mark.parametrize("buffer_size", [1, 1 << 16], ids=["line_buffered", "buffered"])
def test_files_are_written_after_reader_closes_pipe(scores_path, buffer_size):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w", buffer_size) as pipe, redirect_stdout(pipe):
        main(["show", scores_path, "--html", "page.html", "--table", "table.csv"])
    assert sorted(path.name for path in Path().iterdir()) == ["page.html", "table.csv"]


def test_time_has_cf_units_in_file_and_in_xarray(scores_path):
    with fitlight.open_scores(scores_path) as result:
        for dataset in (xarray.load_dataset(scores_path), result.to_xarray()):
            assert dataset.time.attrs["units"] == "hour"
            assert dataset.time.values.tolist() == [0, 1, 2, 3, 4, 5]


def write_two_output_scores(static_name="ward", static_values=(0, 0, 1, 1)):
    """Write `two.h5`, with four series. `died` rises most in series a, and `sepsis` rises less, most in series d."""
    schema = Schema((Feature("hr"), Feature(static_name, context=True)), ("died", "sepsis"), "multilabel")
    rises = np.array([[0.9, 0.1], [0.8, 0.35], [0.7, 0.4], [0.6, 0.45]])
    values = np.ones((4, 2, 2))
    values[..., 1] = np.array(static_values)[:, None]
    level_value = np.stack([rises, np.zeros((4, 2))], 1)
    arrays = {
        "series": list("abcd"),
        "length": np.full(4, 2),
        "values": values,
        "scores": np.ones((4, 2, 2)),
        "prediction": np.stack([np.zeros((4, 2)), rises], 1),
        "label": np.tile(np.array([0.0, 1, 0, 1])[:, None, None], (1, 2, 2)),
        "level_value": level_value,
        "level_step": np.ones((4, 2)),
        "episode_named": np.zeros((4, 1, 2, 2)),
        **dict.fromkeys(("level_typical", "level_held"), np.zeros((4, 2))),
        **dict.fromkeys(("level_measuring", "level_named"), np.zeros((4, 2, 2))),
        **dict.fromkeys(("why_value", "why_measuring"), np.zeros((4, 2, 2, 2))),
        **{f"episode_{name}": np.full((4, 1, 2), np.nan) for name in ("start", "end", "rest", "held")},
    }
    Result(arrays, {"schema": json.dumps(schema.to_dict()), "method": "fit", "usual_rate": np.ones(2)}).save("two.h5")


def read_page_report(*arguments):
    """Return the data of the page that `show two.h5` writes with `arguments`."""
    main(["show", "two.h5", "--html", "page.html", *arguments])
    encoded = re.search(r'id="report"[^>]*>([^\n<]+)', Path("page.html").read_text(encoding="utf-8"))[1]
    return json.loads(zlib.decompress(base64.b64decode(encoded)))


def test_page_holds_selected_output():
    write_two_output_scores()
    report = read_page_report("--of", "sepsis")
    assert [output["name"] for output in report["outputs"]] == ["sepsis"]
    assert [entry["id"] for entry in report["index"]] == list("dcba")


def test_page_groups_alarms_at_threshold():
    write_two_output_scores()
    groups = read_page_report("--threshold", "0.75")["audits"][0]["by"]["alarm"]
    assert [group["name"] for group in groups] == ["true alarms (1)", "false alarms (1)"]


def test_page_opens_with_selected_grouping():
    write_two_output_scores()
    report = read_page_report("--by", "WARD")
    assert len(report["audits"][0]["by"][report["initialGrouping"]]) == 2


def test_overview_lists_series_by_range_of_selected_output(capsys):
    write_two_output_scores()
    main(["show", "two.h5", "--of", "sepsis"])
    assert re.findall(r"^  (\w)  ", capsys.readouterr().out, re.MULTILINE) == list("dcba")


def test_table_holds_selected_output():
    write_two_output_scores()
    main(["show", "two.h5", "--of", "sepsis", "--table", "table.csv"])
    assert re.findall(r"prediction (\w+)", Path("table.csv").read_text()) == ["sepsis"]


def test_tensorboard_figure_compares_groups(monkeypatch):
    write_two_output_scores()
    figures = {}
    monkeypatch.setattr(tensorboard_export, "write_figures", lambda _, pairs, __: figures.update(pairs))
    main(["show", "two.h5", "--by", "ward", "--tensorboard", "logs"])
    legend = figures["cohort/by fit in two, grouped by ward"].axes[0].get_legend()
    assert [text.get_text().strip() for text in legend.get_texts()] == ["ward 0 (2)", "ward 1 (2)"]


def test_constant_static_named_alarm_is_rejected():
    write_two_output_scores("alarm", (1, 1, 1, 1))
    with pytest.raises(SystemExit, match=r"--by alarm gives fewer than two groups of series$"):
        main(["show", "two.h5", "--by", "alarm"])
