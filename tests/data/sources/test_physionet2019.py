"""Reading PhysioNet Challenge 2019."""

import numpy as np
import pytest

from fitlight import FitlightError
from fitlight.data import PhysioNet2019
from tests.support.challenge2019 import write_stays


def test_root_without_stay_files_raises():
    with pytest.raises(FitlightError, match="contains no p"):
        PhysioNet2019("missing").files()


@pytest.mark.parametrize(
    ("corrupt_lines", "message"),
    [
        pytest.param(lambda lines: lines[1:], "header", id="no header"),
        pytest.param(lambda lines: lines[:2] + lines[3:], "ICULOS must increase", id="missing hour"),
        pytest.param(lambda lines: [*lines, "1|2"], "p000000.psv", id="short row"),
    ],
)
def test_malformed_stay_file_raises(tmp_path, corrupt_lines, message):
    root = write_stays(tmp_path / "raw")
    path = next(root.rglob("p000000.psv"))
    path.write_text("\n".join(corrupt_lines(path.read_text().splitlines())))
    with pytest.raises(FitlightError, match=message):
        PhysioNet2019(str(root)).read()


def test_public_data_has_expected_stay_and_sepsis_counts(open_data):
    cohort = PhysioNet2019(str(open_data / "physionet2019"), cache=None).cohort
    assert (len(cohort.ids), cohort.lengths.min(), cohort.lengths.max()) == (6000, 8, 336)
    assert np.maximum.reduceat(cohort.labels[:, 0], cohort.starts).sum() == 339
