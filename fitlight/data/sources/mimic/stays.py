"""The selection of the cohort's ICU stays, and the loading of their static features and readings."""

from fitlight.core.errors import FitlightError
from fitlight.data.sources.mimic.database import Database

SERIES_HOURS = 48
ETHNICITY_PREFIXES = {"white": "white", "black": "black", "hispanic": "hisp|latin", "asian": "asia"}
"""The regular expression for the start of each ethnicity's text. All remaining values map to "other"."""
MORTALITY_LABELS = {
    "icu": ("death in the ICU", "deathtime BETWEEN intime AND outtime"),
    "48_to_96": (
        "death in hours 48 to 96",
        "epoch(deathtime - intime) >= 48 * 3600 AND epoch(deathtime - intime) < 96 * 3600",
    ),
    "hospital": ("death in hospital", "hospital_expire_flag = '1'"),
}
"""The output name and the SQL condition for each value of the `death` option."""
AGE_EXPRESSIONS = {
    "dob": "date_sub('year', dob::TIMESTAMP, admittime::TIMESTAMP)",
    "anchor_age": "anchor_age::INT + year(admittime::TIMESTAMP) - anchor_year::INT",
}
"""The SQL expression of the age at admission, by the column that `patients` has in MIMIC-III or MIMIC-IV."""


def select_stays(db: Database, death: str) -> list[tuple[str, int]]:
    """Create the table `stays`, of adults who stayed at least 48 hours.

    Returns:
        Each inclusion criterion, with the number of stays that remain after it.
    """
    age_expression = AGE_EXPRESSIONS[db.find_column("patients", *AGE_EXPRESSIONS)]
    ethnicity_column = db.find_column("admissions", "ethnicity", "race")
    ethnicity_cases = " ".join(
        f"WHEN regexp_matches({ethnicity_column}, '(?i)^({prefix})') THEN '{name}'"
        for name, prefix in ETHNICITY_PREFIXES.items()
    )
    db.execute_query(
        f"""
        CREATE TABLE candidates AS
        SELECT *, coalesce({MORTALITY_LABELS[death][1]}, false) AS died,
            epoch(outtime - intime) >= {SERIES_HOURS} * 3600 AS has_min_duration,
            rank() OVER (PARTITION BY hadm_id ORDER BY intime) = 1 AS first_stay
        FROM (
            SELECT {db.find_column("icustays", "icustay_id", "stay_id")}::BIGINT AS stay,
                subject_id::BIGINT AS patient,
                hadm_id, intime::TIMESTAMP AS intime, outtime::TIMESTAMP AS outtime, deathtime::TIMESTAMP AS deathtime,
                hospital_expire_flag, {age_expression} AS age, coalesce(gender = 'M', false) AS male,
                CASE {ethnicity_cases} ELSE 'other' END AS ethnicity
            FROM icustays LEFT JOIN admissions USING (subject_id, hadm_id) LEFT JOIN patients USING (subject_id)
        );
        CREATE TABLE stays AS SELECT * FROM candidates WHERE age >= 18 AND has_min_duration
        """,
        "icustays",
        "admissions",
        "patients",
    )
    if duplicate := db.execute_query("SELECT stay FROM candidates GROUP BY stay HAVING count(*) > 1").fetchone():
        raise FitlightError(f"ICU stay {duplicate[0]} has duplicate rows in icustays, admissions or patients")
    counts = db.execute_query(
        "SELECT count(*), count(*) FILTER (age >= 18), (SELECT count(*) FROM stays) FROM candidates"
    )
    return list(
        zip(["ICU stays", "aged 18 or more", f"of {SERIES_HOURS} hours or more"], counts.fetchall()[0], strict=True)
    )


def load_events(db: Database, include_treatments: bool) -> None:
    """Create the tables `chart` and `lab` and the view `readings`, with one pass over each large file.

    Their column `second` is the time since ICU admission. With `include_treatments`, `chart` also has the items that
    indicate a treatment.
    """
    db.execute_query(
        """
        CREATE TABLE items AS
        SELECT name, source, unnest(string_split(items, ' ')) AS item, above::DOUBLE AS above,
            coalesce(below::DOUBLE, 'inf') AS below, coalesce(at_most::DOUBLE, 'inf') AS at_most,
            subtract::DOUBLE AS subtract, divide::DOUBLE AS divide
        FROM feature_items;
        CREATE TABLE rules AS
        SELECT * EXCLUDE (items), unnest(string_split(items, ' ')) AS item
        FROM (SELECT *, row_number() OVER () AS line FROM treatment_items)
        """
    )
    chart_items = "SELECT item FROM items WHERE source = 'chart'" + (
        " UNION SELECT item FROM rules WHERE source = 'chart'" if include_treatments else ""
    )
    elapsed_seconds = "epoch(charttime::TIMESTAMP - intime)"
    # The planner cannot estimate the size of a gzipped file, and might build the join's hash table on it, not `stays`.
    db.execute_query("SET disabled_optimizers = 'join_order,build_side_probe_side'")
    db.execute_query(
        f"""
        CREATE TABLE chart AS
        SELECT stay::INT AS stay, itemid::INT AS item, {elapsed_seconds}::INT AS second, valuenum::DOUBLE AS number,
            CASE WHEN itemid IN (SELECT item FROM rules) THEN lower(trim(value)) END AS text
        FROM (SELECT * FROM chartevents WHERE itemid IN ({chart_items})) AS events
        JOIN stays ON events.{db.find_column("chartevents", "icustay_id", "stay_id")}::BIGINT = stay
        WHERE {db.find_column("chartevents", "error", default="NULL")} IS DISTINCT FROM '1'
            AND {elapsed_seconds} BETWEEN -24 * 3600 AND {SERIES_HOURS + 24} * 3600
        """,
        "chartevents",
    )
    db.execute_query(
        f"""
        CREATE TABLE lab AS
        SELECT stay::INT AS stay, itemid::INT AS item, {elapsed_seconds}::INT AS second, valuenum::DOUBLE AS number
        FROM (SELECT * FROM labevents WHERE itemid IN (SELECT item FROM items WHERE source = 'lab')) AS events
        JOIN stays ON events.subject_id::BIGINT = patient
        WHERE {elapsed_seconds} BETWEEN 0 AND {SERIES_HOURS} * 3600
        """,
        "labevents",
    )
    db.execute_query(
        f"""
        CREATE VIEW readings AS
        SELECT stay, second // 3600 AS hour, name, source, (number - subtract) / divide AS value
        FROM (SELECT * EXCLUDE (text), 'chart' AS event_source FROM chart UNION ALL SELECT *, 'lab' FROM lab) AS events
        JOIN items ON events.item = items.item::INT AND event_source = source
        WHERE second >= 0 AND second < {SERIES_HOURS} * 3600
            AND number > above AND number < below AND number <= at_most
        """
    )
