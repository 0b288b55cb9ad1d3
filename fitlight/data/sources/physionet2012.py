"""PhysioNet/Computing in Cardiology Challenge 2012: 48 hours of each ICU stay, labelled with in-hospital death."""

import csv
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Feature, Schema
from fitlight.data.cohort import Cohort, bin_readings
from fitlight.data.module import SeriesDataModule
from fitlight.data.scaling import Scaling
from fitlight.data.sources.download import download_file
from fitlight.data.sources.duckdb_connection import connect_duckdb

SERIES_HOURS = 48
VARIABLES_PATH = Path(__file__).with_suffix(".csv")
"""The table of each variable's unit and inclusive valid range. The static variables come last."""
STATIC_VARIABLES = ("Age", "Gender", "Height", "ICUType")
ICU_TYPES = ("coronary", "cardiac surgery", "medical", "surgical")

READINGS_QUERY = r"""
WITH lines AS (
    SELECT series, unnest(string_split(replace(text, chr(13), ''), chr(10))) AS line FROM records
), split_lines AS (
    SELECT series, line, string_split(line, ',') AS fields FROM lines
    WHERE trim(line) != '' AND line NOT ILIKE '%Time,Parameter,Value'
)
SELECT series, line, fields[2] AS name, try_cast(fields[3] AS DOUBLE) AS value, len(fields) AS field_count,
    try_cast(split_part(fields[1], ':', 1) AS INT) * 60 + try_cast(split_part(fields[1], ':', 2) AS INT) AS minute
FROM split_lines
"""


class PhysioNet2012(SeriesDataModule):
    """37 hourly features, and age, gender, height and ICU type as static features."""

    name = "physionet2012"
    revision = 2

    def __init__(
        self,
        root: str = "data/physionet2012",
        sets: list[Literal["a", "b", "c"]] | None = None,
        url: str | None = "https://physionet.org/files/challenge-2012/1.0.0",
        **kwargs: Any,
    ) -> None:
        """Configure the source files.

        Args:
            root: The directory with `Outcomes-a.txt` and `set-a/` or `set-a.tar.gz`, and likewise for sets b and c.
            sets: The sets to read. By default those in `root`, or all three if it has none.
            url: The base URL from which missing files are downloaded, or null to disable downloads.
        """
        super().__init__(**kwargs)
        self.root = Path(root).expanduser()
        self.sets = sets
        self.url = url

    def _find_record_files(self, set_name: str) -> list[Path]:
        """Return a set's extracted record files, or else its archive, or else an empty list."""
        extracted = sorted((self.root / f"set-{set_name}").glob("[0-9]*.txt"))
        return extracted or list(self.root.glob(f"set-{set_name}.tar.gz"))

    def files(self) -> list[Path]:
        local_sets = [name for name in "abc" if self._find_record_files(name)]
        set_names = sorted(set(self.sets or local_sets or "abc"))
        outcome_paths = [self.root / f"Outcomes-{name}.txt" for name in set_names]
        missing = [path.name for path in outcome_paths if not path.is_file()]
        missing += [f"set-{name}.tar.gz" for name in set_names if not self._find_record_files(name)]
        hint = (
            f"put {', '.join(missing)} from PhysioNet's Challenge 2012 in {self.root}, "
            f"or correct {format_option('root')}"
        )
        for filename in missing:
            if self.url is None:
                raise FitlightError(f"{self.root / filename} is missing: {hint}")
            download_file(self.url, filename, self.root, hint)
        return [VARIABLES_PATH, *outcome_paths, *(path for name in set_names for path in self._find_record_files(name))]

    def fit_scaling(self) -> Scaling:
        """Fit the scaling, and impute `MechVent` as 0 before its first reading.

        `MechVent` is only ever charted as 1, and is forward-filled between readings.
        """
        scaling = super().fit_scaling()
        columns = zip(self.cohort.schema.names, scaling.mean, scaling.scale, scaling.gap, strict=True)
        return replace(
            scaling, gap=tuple(-mean / scale if name == "MechVent" else gap for name, mean, scale, gap in columns)
        )

    def read(self) -> Cohort:
        variables = list(csv.DictReader(VARIABLES_PATH.read_text(encoding="utf-8").splitlines()))
        records = dict(sorted(_read_records([path for path in self.source_files if path.name[0] in "s0123456789"])))
        ids = np.array(list(records), dtype=str)
        lengths = np.full(len(ids), SERIES_HOURS)
        series, minute, feature, value = _parse_readings(records, [variable["name"] for variable in variables])
        bounds = np.array([(float(variable["low"]), float(variable["high"])) for variable in variables])
        value[(value < bounds[feature, 0]) | (value > bounds[feature, 1])] = np.nan
        hour = np.where(minute == SERIES_HOURS * 60, SERIES_HOURS - 1, minute // 60)
        values = bin_readings(lengths, len(variables), series, hour, feature, value).reshape(len(ids), SERIES_HOURS, -1)
        features = [Feature(row["name"], row["unit"], context=row["name"] in STATIC_VARIABLES) for row in variables]

        # Static variables are broadcast from hour 0, and the last of them, ICUType, is one-hot encoded.
        values[..., -len(STATIC_VARIABLES) :] = values[:, :1, -len(STATIC_VARIABLES) :]
        icu_type = values[..., -1:]
        one_hot = np.where(np.isnan(icu_type), icu_type, icu_type == np.arange(1, len(ICU_TYPES) + 1))
        features[-1:] = [Feature(f"ICUType={name}", context=True) for name in ICU_TYPES]

        outcomes = _read_outcomes([path for path in self.source_files if path.name.startswith("Outcomes")])
        if unlabelled := [record_id for record_id in records if record_id not in outcomes]:
            raise FitlightError(
                f"the Outcomes files in {self.root} lack {len(unlabelled)} records, such as {unlabelled[0]}"
            )
        return Cohort(
            Schema(tuple(features), outputs=("death in hospital",), label_per="series", time_unit="hour"),
            ids=ids,
            lengths=lengths,
            values=np.concatenate([values[..., :-1], one_hot], -1).reshape(-1, len(features)),
            labels=np.repeat(np.array([[outcomes[record_id]] for record_id in records], np.float32), SERIES_HOURS, 0),
        )


def _read_records(paths: list[Path]) -> Iterator[tuple[str, bytes]]:
    """Yield each record's id and contents. Archives are read without extracting them."""
    for path in paths:
        if path.suffix == ".txt":
            yield path.stem, path.read_bytes()
            continue
        try:
            with tarfile.open(path) as archive:
                for member in archive:
                    record_id = Path(member.name).stem
                    if record_id.isdigit() and member.isfile() and (file := archive.extractfile(member)):
                        yield record_id, file.read()
        except (tarfile.TarError, EOFError, OSError) as error:
            raise FitlightError(f"{path} is not a valid tar archive: delete it to download it again") from error


def _parse_readings(records: dict[str, bytes], names: list[str]) -> list[np.ndarray]:
    """Return the series index, minute, index in `names`, and value of every reading of the named variables."""
    texts = [contents.decode("utf-8-sig", errors="replace") for contents in records.values()]
    with connect_duckdb() as db:
        db.execute("CREATE TABLE records AS SELECT unnest(range(?)) AS series, unnest(?) AS text", [len(texts), texts])
        db.execute(f"CREATE TABLE readings AS {READINGS_QUERY}")
        if malformed := db.execute(
            "SELECT series, line FROM readings WHERE value IS NULL OR minute IS NULL OR field_count != 3 LIMIT 1"
        ).fetchone():
            raise FitlightError(
                f"record {list(records)[malformed[0]]} has a line that is not HH:MM,name,number: {malformed[1]!r}"
            )
        columns = db.execute(
            "SELECT series, minute, list_position(?, lower(name)) - 1 AS feature, value FROM readings "
            "WHERE feature >= 0",
            [[name.lower() for name in names]],
        ).fetchnumpy()
    return [np.array(column) for column in columns.values()]


def _read_outcomes(paths: list[Path]) -> dict[str, float]:
    """Return the in-hospital death label, 0 or 1, by record id."""
    outcomes = {}
    for path in paths:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for row in csv.DictReader(file):
                if "RecordID" not in row or row.get("In-hospital_death") not in ("0", "1"):
                    raise FitlightError(f"{path} needs a RecordID and an In-hospital_death of 0 or 1 in every row")
                outcomes[row["RecordID"]] = float(row["In-hospital_death"])
    return outcomes
