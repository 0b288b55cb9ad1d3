"""Loading large files, each in a new process and with an empty cache, on Linux.

python benchmarks/loading.py table [--rows N]
python benchmarks/loading.py large [--rows N]
python benchmarks/loading.py meds --root MEDS_DEMO [--events N] [--keep DIRECTORY]
python benchmarks/loading.py mimic --root MIMIC_III_DEMO [--copies N] [--keep DIRECTORY]

The time includes hashing the source and writing the cache, but not importing torch. The memory is the process's peak.
"""

import gzip
import math
import multiprocessing
import shutil
import tempfile
from pathlib import Path

import duckdb
from common import (
    check_target,
    create_parser,
    exit_with_status,
    measure_best_seconds,
    measure_seconds,
    open_work_directory,
    read_memory_mb,
    resolve_path,
)

from fitlight.data import MEDS, MIMIC, Table
from fitlight.data.sources.mimic.database import find_tables

CODES_PATH, SPLITS_PATH = "metadata/codes.parquet", "metadata/subject_splits.parquet"
COPIES_PER_SHARD = 45
FEATURES_SQL = ", ".join(f"CASE WHEN random() < 0.4 THEN round(200 * random(), 1) END AS x{i}" for i in range(12))
STATICS_SQL = "20 + stay % 70 AS age, ['ICU', 'CCU', 'ward'][1 + i % 3] AS unit, stay % 2 AS died"
WIDE_SQL = f"i // 50 AS stay, {{time}} AS time, {FEATURES_SQL}, {STATICS_SQL}"
LONG_SQL = (
    "i // 500 AS stay, {time} AS time, 'x' || hash(i) % 40 AS variable, "
    "round(200 * random(), 2) AS value, stay % 2 AS died"
)
HOURS_SQL = "round(48 * random(), 2)"
TIMESTAMP_SQL = "TIMESTAMP '2024-01-01' + to_seconds((stay * 3600 + 172800 * random())::BIGINT)"
TABLE_COLUMNS = {
    "wide.csv": WIDE_SQL.format(time=HOURS_SQL),
    "wide with timestamps.csv": WIDE_SQL.format(time=TIMESTAMP_SQL),
    "wide with timestamps.parquet": WIDE_SQL.format(time=TIMESTAMP_SQL),
    "wide with decimal commas.csv": WIDE_SQL.format(time=HOURS_SQL),
    "long.csv": LONG_SQL.format(time=HOURS_SQL),
    "long with day-first dates.csv": LONG_SQL.format(time=f"strftime({TIMESTAMP_SQL}, '%d/%m/%Y %H:%M')"),
}


def measure_loading(source_class, settings):
    """Return the seconds, the peak memory in MB, the series count and the schema."""
    with tempfile.TemporaryDirectory() as cache:
        data = source_class(**settings, cache=cache)
        return measure_seconds(lambda: data.cohort), read_memory_mb("VmHWM"), len(data.cohort.ids), data.cohort.schema


def measure_in_subprocess(source_class, **settings):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure_loading, (source_class, settings))


def measure_table(directory, name, row_count):
    """Write the table `name` with shuffled rows unless it exists, and return its loading time and peak memory."""
    path = directory / f"{row_count} {name}"
    if not path.exists():
        duckdb.sql(f"COPY (SELECT {TABLE_COLUMNS[name]} FROM range({row_count}) AS t(i) ORDER BY random()) TO '{path}'")
        if "commas" in name:
            path.write_text(path.read_text().replace(",", ";").replace(".", ","))
    step = "1h" if "timestamps" in name or "dates" in name else 1
    return measure_in_subprocess(Table, path=str(path), id="stay", time="time", label="died", step=step)[:2]


def benchmark_table(directory, args):
    for name in TABLE_COLUMNS:
        yield check_target(
            f"seconds for {args.rows:,} rows of {name}", measure_table(directory, name, args.rows)[0], maximum=5
        )


def benchmark_large(directory, args):
    """Check that four times as many shuffled rows take little more memory."""
    for name in ("wide.csv", "wide with timestamps.parquet", "long.csv"):
        peaks = []
        for row_count in (5 * args.rows, 20 * args.rows):
            seconds, peak_mb = measure_table(directory, name, row_count)
            peaks.append(peak_mb)
            print(f"{row_count:,} rows of {name}: {seconds:.1f} s, {peak_mb:,.0f} MB")
        yield check_target("memory for four times as many rows", peaks[1] / peaks[0], maximum=1.3)


def benchmark_meds(directory, args):
    """Replicate the demo with new subject ids, and compare loading it with one query for the same bins."""
    connection = duckdb.connect()
    events = f"read_parquet('{args.root}/data/*/*.parquet')"
    copy_count = math.ceil(args.events / len(connection.sql(f"FROM {events}")))

    def write_copies(relation, path, start=0, stop=copy_count):
        path.parent.mkdir(parents=True, exist_ok=True)
        columns = "* EXCLUDE (copy) REPLACE (subject_id + 100000 * copy AS subject_id)"
        order = "ORDER BY copy, subject_id" + (", time NULLS FIRST" if relation == events else "")
        connection.sql(
            f"COPY (SELECT {columns} FROM {relation}, range({start}, {stop}) AS c(copy) {order}) TO '{path}'"
        )

    if not (directory / "tasks").exists():
        for start in range(0, copy_count, COPIES_PER_SHARD):
            write_copies(events, directory / f"data/{start}.parquet", start, min(start + COPIES_PER_SHARD, copy_count))
        splits = f"(SELECT subject_id, replace(split, 'tuning', 'train') AS split FROM '{args.root / SPLITS_PATH}')"
        write_copies(splits, directory / SPLITS_PATH)
        shutil.copy(args.root / CODES_PATH, directory / CODES_PATH)
        write_copies(f"'{args.root}/tasks/*.parquet'", directory / "tasks/mortality.parquet")
    seconds, peak_mb, series_count, schema = min(measure_in_subprocess(MEDS, root=str(directory)) for _ in range(2))
    codes = [code["code"] for code in schema.reading["codes"]]
    query = f"""
        SELECT subject_id, prediction_time, code, ceil(epoch(prediction_time - time) / 3600) AS hour, avg(numeric_value)
        FROM '{directory}/data/*.parquet' JOIN '{directory}/tasks/mortality.parquet' USING (subject_id)
        WHERE code IN ({", ".join("?" * len(codes))})
            AND time <= prediction_time AND time > prediction_time - INTERVAL 24 HOUR
        GROUP BY ALL
    """
    query_seconds = measure_best_seconds(lambda: connection.sql(query, params=codes).to_arrow_table(), repeats=2)
    yield check_target(
        f"{seconds:.1f} s for {series_count:,} series, over DuckDB's {query_seconds:.1f} s",
        seconds / query_seconds,
        maximum=3,
    )
    yield check_target("peak MB", peak_mb, maximum=2000)


def replicate_table(source, target, copy_count):
    """Write `copy_count` copies of the CSV file `source` with new ids, gzipped as in the full database."""
    rows = duckdb.read_csv(str(source), header=True, all_varchar=True, quotechar='"', escapechar='"')
    rows.create(source.stem)
    id_columns = [column for column in rows.columns if column in ("subject_id", "hadm_id", "icustay_id")]
    with gzip.open(target, "wb", compresslevel=3) as file, tempfile.NamedTemporaryFile() as buffer:
        for copy in range(copy_count):
            new_ids = ", ".join(f"{column}::INT + {copy * 1_000_000} AS {column}" for column in id_columns)
            duckdb.sql(f"SELECT * REPLACE ({new_ids}) FROM {source.stem}").write_csv(
                buffer.name, header=not copy, use_tmp_file=False
            )
            file.write(Path(buffer.name).read_bytes())


def benchmark_mimic(directory, args):
    for source in find_tables(args.root, include_treatments=True).values():
        if not (target := directory / f"{source.name}.gz").exists():
            replicate_table(source, target, args.copies)
    for task in ("mortality", "intervention"):
        seconds, peak_mb, stay_count, _ = measure_in_subprocess(MIMIC, root=str(directory), task=task)
        yield check_target(f"seconds for {task}, {stay_count:,} stays", seconds, maximum=120)
        yield check_target("peak MB", peak_mb, maximum=2000)


if __name__ == "__main__":
    benchmarks = {"table": benchmark_table, "large": benchmark_large, "meds": benchmark_meds, "mimic": benchmark_mimic}
    parser = create_parser(__doc__)
    parser.add_argument("data", choices=benchmarks)
    parser.add_argument("--root", type=resolve_path, default="data/mimic")
    parser.add_argument("--rows", type=int, default=1_000_000, help="`large` reads 5 and 20 times as many.")
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--copies", type=int, default=100)
    parser.add_argument("--keep", type=resolve_path, help="Write the files to this directory, or reuse those in it.")
    args = parser.parse_args()
    with open_work_directory(args.keep) as directory:
        exit_with_status(benchmarks[args.data](directory, args))
