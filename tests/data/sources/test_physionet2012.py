"""Reading, caching and downloading PhysioNet Challenge 2012."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fitlight import FitlightError
from fitlight.data import PhysioNet2012
from tests.support.challenge2012 import EDGE_CASE_RECORD, write_set
from tests.support.source_arrays import get_hourly_readings


def make_data_module(root, url=None, **options):
    """Return a `PhysioNet2012` whose downloads are disabled unless `url` is given."""
    return PhysioNet2012(str(root), url=url, **options)


@pytest.fixture
def root(tmp_path):
    return write_set(tmp_path / "raw")


@pytest.fixture(scope="module")
def original_data(tmp_path_factory):
    """Return a data module of the same files as `root`, whose cohort is already cached."""
    directory = tmp_path_factory.mktemp("challenge2012")
    data = make_data_module(write_set(directory / "raw"), cache=str(directory / "cache"))
    assert data.cohort is not None
    return data


@pytest.fixture(scope="module")
def cohort(original_data):
    return original_data.cohort


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve all three sets on loopback, archived as on PhysioNet, and record the requested paths."""
    directory = tmp_path / "served"
    requests = []
    for set_name in "abc":
        write_set(directory, set_name, 3)
        shutil.make_archive(directory / f"set-{set_name}", "gztar", directory, f"set-{set_name}")

    class RecordingHandler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RecordingHandler, directory=directory)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(directory=directory, url=f"http://127.0.0.1:{http_server.server_port}", requests=requests)
        http_server.shutdown()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("HR", {0: 75, 1: 90, 47: 60}),
        ("Weight", {0: 80, 6: 82}),
        ("Urine", {2: 1200}),
        ("MechVent", {3: 1}),
    ],
)
def test_readings_are_averaged_by_hour(cohort, name, expected):
    assert get_hourly_readings(cohort, 0, name) == expected


@pytest.mark.parametrize("name", ["Temp", "pH", "Gender"])
def test_out_of_range_reading_is_dropped(cohort, name):
    assert get_hourly_readings(cohort, 0, name) == {}


@pytest.mark.parametrize(
    ("name", "value"), [("Age", 54), ("Height", 180.3), ("ICUType=medical", 1), ("ICUType=surgical", 0)]
)
def test_static_feature_is_repeated_every_hour(cohort, name, value):
    assert get_hourly_readings(cohort, 0, name) == dict.fromkeys(range(48), value)


def test_static_features_are_context(cohort):
    assert cohort.schema.context == list(range(37, 44))


def test_record_without_measurements_is_kept(cohort):
    assert cohort.ids[:2].tolist() == ["100000", "100001"]
    assert get_hourly_readings(cohort, 1, "HR") == {}


def test_outcome_is_repeated_every_hour(cohort):
    assert cohort.labels[[0, 47, 48], 0].tolist() == [0, 0, 1]


def test_crlf_byte_order_mark_and_blank_lines_are_ignored(root, cohort):
    for path in (root / "set-a" / "100000.txt", root / "Outcomes-a.txt"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    np.testing.assert_equal(make_data_module(root).cohort.values, cohort.values)


def test_cache_is_reused_for_copied_files(original_data, tmp_path, monkeypatch):
    monkeypatch.delattr(PhysioNet2012, "read")
    copied = make_data_module(shutil.copytree(original_data.root, tmp_path / "copy"), cache=original_data.cache)
    np.testing.assert_equal(copied.cohort.values, original_data.cohort.values)
    assert copied.cohort.schema == original_data.cohort.schema
    assert copied.fingerprint == original_data.fingerprint


def test_truncated_cache_is_rebuilt(original_data):
    (cache_path,) = Path(shutil.copytree(original_data.cache, "data/cache")).iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:5000])
    np.testing.assert_equal(make_data_module(original_data.root).cohort.values, original_data.cohort.values)


def test_modified_record_invalidates_cache(root):
    original = make_data_module(root)
    assert get_hourly_readings(original.cohort, 0, "HR")[1] == 90
    (root / "set-a" / "100000.txt").write_text(EDGE_CASE_RECORD.replace("HR,90", "HR,91"))
    modified = make_data_module(root)
    assert get_hourly_readings(modified.cohort, 0, "HR")[1] == 91
    assert modified.fingerprint != original.fingerprint


@pytest.mark.parametrize(
    ("filename", "text", "message"),
    [
        ("set-a/100000.txt", EDGE_CASE_RECORD + "12:00,HR,fast\n", "record 100000 .* '12:00,HR,fast'"),
        ("set-a/100099.txt", EDGE_CASE_RECORD, "lack 1 records, such as 100099"),
        ("Outcomes-a.txt", "<html>\nsign in\n", "needs a RecordID"),
    ],
    ids=["non-numeric value", "record without outcome", "outcomes without header"],
)
def test_malformed_file_raises(root, filename, text, message):
    (root / filename).write_text(text)
    with pytest.raises(FitlightError, match=message):
        make_data_module(root).read()


def test_missing_files_are_downloaded_once(server):
    downloaded = make_data_module("new", server.url).cohort
    np.testing.assert_equal(downloaded.values, make_data_module(server.directory).cohort.values)
    assert len(make_data_module("new", server.url).cohort.ids) == 9
    assert len(server.requests) == 6


def test_partial_set_downloads_only_its_missing_file(server, tmp_path):
    (write_set(tmp_path / "partial", "b", 3) / "Outcomes-b.txt").unlink()
    assert len(make_data_module("partial", server.url).cohort.ids) == 3
    assert server.requests == ["/Outcomes-b.txt"]


@pytest.mark.parametrize("is_download_enabled", [True, False])
def test_unavailable_files_raise_with_their_destination(server, is_download_enabled):
    url = f"{server.url}/missing" if is_download_enabled else None
    with pytest.raises(FitlightError, match=r"put Outcomes-a\.txt, set-a\.tar\.gz .* in new, or correct `root`"):
        make_data_module("new", url, sets=["a"]).files()
    assert not list(Path().glob("new/*"))


def test_truncated_archive_raises(server):
    archive = server.directory / "set-a.tar.gz"
    archive.write_bytes(archive.read_bytes()[:300])
    with pytest.raises(FitlightError, match=r"set-a\.tar\.gz is not a valid tar archive"):
        make_data_module("new", server.url).read()


def test_models_of_earlier_revision_keep_test_split_and_warn(root, caplog):
    training_data = make_data_module(root).copy_with(revision=1).describe_training_data()
    assert make_data_module(root).prepare_for(training_data).split == "test"
    assert "train them again" in caplog.text


@pytest.fixture(scope="module")
def public_cohort(open_data):
    return make_data_module(open_data / "physionet2012", cache=None).cohort


def test_public_data_has_expected_stay_and_death_counts(public_cohort):
    assert (len(public_cohort.ids), public_cohort.labels[::48].sum()) == (8000, 554 + 568)


def test_public_data_has_expected_observation_rate(public_cohort):
    assert (~np.isnan(public_cohort.values[:, :37])).mean() == pytest.approx(0.20, abs=0.01)


@pytest.mark.parametrize("series_index", [0, 4321, 7999])
def test_public_heart_rates_match_record_file(open_data, public_cohort, series_index):
    (path,) = (open_data / "physionet2012").glob(f"set-?/{public_cohort.ids[series_index]}.txt")
    values_by_hour = {}
    for time, name, value in (line.split(",") for line in path.read_text().split()):
        if name == "HR" and float(value) > 0:
            values_by_hour.setdefault(min(int(time[:2]), 47), []).append(float(value))
    expected = {hour: np.mean(values) for hour, values in values_by_hour.items()}
    assert get_hourly_readings(public_cohort, series_index, "HR") == pytest.approx(expected, abs=0.01)
