"""DuckDB views of a MIMIC directory, with the same view names for MIMIC-III and MIMIC-IV."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from fitlight.core.errors import FitlightError, format_option
from fitlight.data.sources.duckdb_connection import connect_duckdb
from fitlight.io.files import create_temporary_directory

FEATURES_PATH = Path(__file__).with_name("features.csv")
TREATMENTS_PATH = Path(__file__).with_name("treatments.csv")
MEMORY_LIMIT = "700MB"
"""DuckDB's memory limit. Data beyond it spills to a temporary directory."""


def find_tables(root: Path, include_treatments: bool) -> dict[str, Path]:
    """Return the file of each required table, by view name, with the input and procedure tables on request.

    Files may be in `root`, `root/hosp` or `root/icu`, in either letter case, and gzipped or not.
    """
    directories = [root, *(path for path in root.glob("*") if path.name.lower() in ("hosp", "icu"))]
    files = {path.name.lower(): path for directory in directories for path in directory.glob("*")}
    names = ["patients", "admissions", "icustays", "chartevents", "labevents"]
    if include_treatments:
        is_mimic_iii = any(name.startswith(("inputevents_", "procedureevents_")) for name in files)
        names += (
            ["inputevents_cv", "inputevents_mv", "procedureevents_mv"]
            if is_mimic_iii
            else ["inputevents", "procedureevents"]
        )
    tables = {name: files.get(f"{name}.csv") or files.get(f"{name}.csv.gz") for name in names}
    if missing := [name for name, path in tables.items() if path is None]:
        raise FitlightError(
            f"{root} lacks the MIMIC tables {', '.join(missing)} (.csv or .csv.gz): "
            f"set {format_option('root')} to the directory downloaded from PhysioNet"
        )
    return {name.removesuffix("_mv"): path for name, path in tables.items() if path}


class Database:
    """A connection with a view of each MIMIC table. Columns are read as text, and cast only in the selected rows."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, tables: dict[str, Path]) -> None:
        self.connection = connection
        self.tables = tables
        for name, path in (tables | {"feature_items": FEATURES_PATH, "treatment_items": TREATMENTS_PATH}).items():
            with _translate_errors(path):
                # The dialect is explicit, because DuckDB's sniffer misses quotes that first appear late in a file.
                connection.read_csv(
                    glob.escape(str(path)),
                    header=True,
                    all_varchar=True,
                    delimiter=",",
                    quotechar='"',
                    escapechar='"',
                    hive_partitioning=False,
                    compression="gzip" if path.suffix.lower() == ".gz" else "none",
                ).create_view(name)

    def find_column(self, table: str, *candidates: str, default: str | None = None) -> str:
        """Return the first of `candidates` that is a column of `table`, or else `default`. Raise without either."""
        columns = [column.lower() for column in self.connection.view(table).columns]
        if match := next((name for name in candidates if name in columns), default):
            return match
        raise FitlightError(f"{self.tables[table]} has no column {' or '.join(candidates)}")

    def execute_query(self, query: str, *source_tables: str) -> duckdb.DuckDBPyConnection:
        """Execute `query` and return the cursor. An error names the files of `source_tables`."""
        with _translate_errors(*(self.tables[table] for table in source_tables)):
            return self.connection.execute(query)


@contextmanager
def _translate_errors(*paths: Path) -> Iterator[None]:
    """Convert a DuckDB error inside the block to a one-line `FitlightError` that names `paths`."""
    try:
        yield
    except duckdb.Error as error:
        cause = " ".join(line for line in str(error).split("\n\n")[0].splitlines()[:3] if "Original Line" not in line)
        raise FitlightError(f"could not read {', '.join(map(str, paths)) or 'MIMIC'}: {cause}") from error


@contextmanager
def open_database(tables: dict[str, Path]) -> Iterator[Database]:
    """Yield a `Database` of `tables` whose memory is bounded by `MEMORY_LIMIT`."""
    with (
        create_temporary_directory() as spill_directory,
        connect_duckdb(memory_limit=MEMORY_LIMIT, temp_directory=spill_directory) as connection,
    ):
        # Each thread allocates read buffers, which count towards the memory limit.
        connection.execute("SET threads = least(current_setting('threads'), 4)")
        yield Database(connection, tables)
