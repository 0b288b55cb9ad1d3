"""The discovery of a MEDS data set's shards and tasks."""

import pandas as pd
import pytest

from fitlight import FitlightError
from fitlight.data.sources.meds.layout import DatasetLayout


def write_files(root, names, are_disjoint=False):
    """Write an event shard, and a label file with one subject for each of `names`."""
    for index, name in enumerate(["data/site_a/0", *names]):
        path = root / f"{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        frame = pd.DataFrame({"subject_id": [index * are_disjoint], "prediction_time": pd.Timestamp("2030")})
        frame.to_parquet(path)


@pytest.mark.parametrize("suffix", ["", "/0", "/train/0"])
@pytest.mark.parametrize("other", ["in_hospital/first_48h", "in_icu/first_48h"])
def test_nested_tasks_are_selected_by_path(tmp_path, other, suffix):
    write_files(tmp_path, [f"labels/mortality/{task}{suffix}" for task in ("in_icu/first_24h", other)])
    layout = DatasetLayout(tmp_path, "mortality/in_icu/first_24h")
    assert layout.label_files == [tmp_path / f"labels/mortality/in_icu/first_24h{suffix}.parquet"]
    for labels in (None, "mortality", str(tmp_path / "labels/mortality")):
        with pytest.raises(FitlightError, match=f"`labels` must name one task.* mortality/{other}[,;]"):
            DatasetLayout(tmp_path, labels)


@pytest.mark.parametrize(
    ("shards", "are_disjoint"),
    [(["0", "1"], False), (["train/0", "held_out/0", "site_a/0"], False), (["north", "south"], True)],
)
def test_shards_form_one_task(tmp_path, shards, are_disjoint):
    write_files(tmp_path, [f"tasks/died/{shard}" for shard in shards], are_disjoint)
    layout = DatasetLayout(tmp_path, None)
    assert (layout.task_name, len(layout.label_files)) == ("died", len(shards))


def test_symbolic_links_are_followed_once(tmp_path):
    write_files(tmp_path, ["tasks/died", "storage/0"])
    for name, target in {"train": "storage", "train_alias": "storage", "cycle": "data"}.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert [path.parent.name for path in DatasetLayout(tmp_path, None).event_files] == ["site_a", "train"]


def test_broken_symbolic_link_raises(tmp_path):
    write_files(tmp_path, ["tasks/died"])
    (tmp_path / "data/train").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FitlightError, match="unmounted, which does not exist"):
        DatasetLayout(tmp_path, None)
