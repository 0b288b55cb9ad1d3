"""The hours in which a patient was ventilated or received a vasopressor.

`treatments.csv` maps each item to a treatment. Items with a start and an end time are used as intervals. A point event
gives a signal, from the last line of that file whose pattern matches the charted text. A treatment lasts from each
`on` to the next `on` or `stop`, and `off` ends it at the previous `on`. Simultaneous signals take precedence in the
order `instead` (which acts as `off`), `stop`, `on`, `off`.
"""

import numpy as np

from fitlight.data.sources.mimic.database import Database
from fitlight.data.sources.mimic.stays import SERIES_HOURS

MAX_CHART_GAP_SECONDS = 8 * 3600
"""The longest gap between two chart events across which a treatment continues."""


def compute_treatment_mask(db: Database, stay_ids: np.ndarray, treatments: list[str]) -> np.ndarray:
    """Return whether each treatment was active in any part of each hour, shaped [stay, hour, treatment].

    `stay_ids` must be sorted.
    """
    db.execute_query(
        """
        CREATE TABLE points AS
        SELECT stay, treatment, '' AS channel, second::DOUBLE AS second, arg_max(signal, line) AS signal
        FROM chart JOIN rules ON chart.item = rules.item::INT AND source = 'chart' AND regexp_full_match(text, pattern)
        GROUP BY stay, treatment, second, chart.item, text
        """
    )
    if "inputevents_cv" in db.tables:
        _add_carevue_infusions(db)
    db.execute_query(
        f"""
        CREATE TABLE intervals AS
        SELECT stay, treatment, second AS start_second, lead(second) OVER by_channel AS end_second
        FROM (
            SELECT stay, treatment, channel, second,
                arg_max(signal, list_position(['off', 'on', 'stop', 'instead'], signal)) AS signal
            FROM points WHERE signal != 'ignore' GROUP BY ALL
        )
        WINDOW by_channel AS (PARTITION BY stay, treatment, channel ORDER BY second)
        QUALIFY signal = 'on' AND lead(signal) OVER by_channel IN ('on', 'stop')
            AND (channel != '' OR end_second - start_second <= {MAX_CHART_GAP_SECONDS})
        """
    )
    for table, source in (("procedureevents", "procedure"), ("inputevents", "infusion")):
        db.execute_query(
            f"""
            INSERT INTO intervals
            SELECT stay, treatment, epoch(starttime::TIMESTAMP - intime), epoch(endtime::TIMESTAMP - intime)
            FROM {table} AS events JOIN rules ON itemid = item AND source = '{source}'
            JOIN stays ON events.{db.find_column(table, "icustay_id", "stay_id")}::BIGINT = stay
            WHERE {db.find_column(table, "statusdescription", default="NULL")} IS DISTINCT FROM 'Rewritten'
            """,
            table,
        )
    treated = np.zeros((len(stay_ids), SERIES_HOURS, len(treatments)), bool)
    for index, treatment in enumerate(treatments):
        hours = db.execute_query(
            f"""
            SELECT DISTINCT stay,
                unnest(range(greatest(floor(start_second / 3600), 0)::INT,
                    least(ceil(end_second / 3600), {SERIES_HOURS})::INT)) AS hour
            FROM intervals WHERE treatment = '{treatment}' AND end_second > start_second
                AND stay IN (SELECT stay FROM stays)
            """
        ).fetchnumpy()
        treated[np.searchsorted(stay_ids, hours["stay"]), hours["hour"], index] = True
    return treated


def _add_carevue_infusions(db: Database) -> None:
    """Add CareVue's infusions to `points`: a positive dose is `on`, and a zero dose or a stopped status is `stop`."""
    db.execute_query(
        """
        INSERT INTO points
        SELECT stay, treatment, channel, second, dose_signal FROM (
            SELECT stay, treatment, channel, epoch(charttime::TIMESTAMP - intime) AS second,
                (CASE source WHEN 'rate' THEN rate ELSE amount END)::DOUBLE AS dose,
                CASE WHEN regexp_matches(stopped, '(?i)^(stopped|d/c)') OR dose = 0 THEN 'stop'
                    WHEN dose > 0 THEN 'on' ELSE 'ignore' END AS dose_signal
            FROM inputevents_cv AS events JOIN rules ON itemid = item AND source IN ('rate', 'amount')
            JOIN stays ON events.icustay_id::BIGINT = stay
        )
        """,
        "inputevents_cv",
    )
