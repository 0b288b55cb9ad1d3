"""The MIMIC DataModule."""

import csv
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fitlight.core.errors import FitlightError
from fitlight.core.schema import Feature, Schema
from fitlight.data.cohort import Cohort, bin_readings
from fitlight.data.module import SeriesDataModule, log
from fitlight.data.scaling import Scaling
from fitlight.data.sources.mimic.database import FEATURES_PATH, TREATMENTS_PATH, Database, find_tables, open_database
from fitlight.data.sources.mimic.stays import (
    ETHNICITY_PREFIXES,
    MORTALITY_LABELS,
    SERIES_HOURS,
    load_events,
    select_stays,
)
from fitlight.data.sources.mimic.treatments import compute_treatment_mask

STATIC_EXPRESSIONS = {
    Feature("gender", context=True): "male",
    Feature("age", "years", context=True): "least(age, 90)",
    **{Feature(f"ethnicity={name}", context=True): f"ethnicity = '{name}'" for name in (*ETHNICITY_PREFIXES, "other")},
    Feature("first_icu_stay", context=True): "first_stay",
}
"""The static features, and the SQL expression of each over the table `stays`."""
INTERVENTIONS = ("non-invasive ventilation", "invasive ventilation", "vasopressor", "other")


class MIMIC(SeriesDataModule):
    """The first 48 hours of adult ICU stays in MIMIC-III or MIMIC-IV: 8 vitals, 20 labs and 4 statics."""

    def __init__(
        self,
        root: str = "data/mimic",
        task: Literal["mortality", "intervention"] = "mortality",
        death: Literal["icu", "48_to_96", "hospital"] = "icu",
        non_invasive: Literal["mask", "oxygen"] = "mask",
        fill_vitals: Literal["forward", "mean"] = "forward",
        compress_tails: bool = False,
        **kwargs: Any,
    ) -> None:
        """Configure the source files, the labels and the imputation.

        Args:
            root: The directory downloaded from PhysioNet.
            task: Mortality, with a label per stay, or interventions, with four labels per hour.
            death: The mortality label: death in this ICU stay, in its hours 48 to 96, or in hospital.
            non_invasive: The definition of non-invasive ventilation: BiPAP or CPAP by mask, or the paper's oxygen
                therapy.
            fill_vitals: The imputation of vitals: forward fill, or the training split's mean as in the paper.
            compress_tails: Whether long-tailed features get a logarithm-like transform. The paper applied none.
        """
        super().__init__(compress_tails=compress_tails, **kwargs)
        self.root = Path(root).expanduser()
        self.name = f"mimic_{task}"
        self.needs_treatments = task == "intervention"
        self.death = death
        self.non_invasive = non_invasive
        self.fill_vitals = fill_vitals
        self.variables = {row["name"]: row for row in csv.DictReader(FEATURES_PATH.read_text("utf-8").splitlines())}

    def files(self) -> list[Path]:
        return [FEATURES_PATH, TREATMENTS_PATH, *find_tables(self.root, self.needs_treatments).values()]

    def settings(self) -> dict[str, Any]:
        return {"label": self.non_invasive if self.needs_treatments else self.death, "fill_vitals": self.fill_vitals}

    def fit_scaling(self) -> Scaling:
        """Fit the scaling, and disable forward fill for the vitals if `fill_vitals` is "mean"."""
        vitals = [name for name, variable in self.variables.items() if variable["source"] == "chart"]
        forward = tuple(self.fill_vitals == "forward" or name not in vitals for name in self.cohort.schema.names)
        return replace(super().fit_scaling(), forward=forward)

    def read(self) -> Cohort:
        log.info(f"Reading {self.root}. The full database takes a few minutes, once.")
        with open_database(find_tables(self.root, self.needs_treatments)) as db:
            stay_counts = select_stays(db, self.death)
            load_events(db, self.needs_treatments)
            db.execute_query("DELETE FROM stays WHERE stay NOT IN (SELECT stay FROM readings WHERE source = 'chart')")
            static_columns = ", ".join(
                f"({expression})::FLOAT AS static{index}"
                for index, expression in enumerate(STATIC_EXPRESSIONS.values())
            )
            stays = db.execute_query(
                f"SELECT stay, patient, intime, died, {static_columns} FROM stays ORDER BY stay"
            ).fetchnumpy()
            ids = np.asarray(stays["stay"])
            notes = [
                f"{count:>9,}  {criterion}"
                for criterion, count in [*stay_counts, ("with a vital sign in those hours", len(ids))]
            ]
            if not len(ids):
                raise FitlightError(f"no stay in {self.root} meets the inclusion criteria: {'; '.join(notes)}")
            features = (*(Feature(name, row["unit"]) for name, row in self.variables.items()), *STATIC_EXPRESSIONS)
            values = np.empty((len(ids), SERIES_HOURS, len(features)), np.float32)
            for index, name in enumerate(self.variables):
                values[..., index] = _bin_feature(db, ids, name)
            for index in range(len(STATIC_EXPRESSIONS)):
                values[..., len(self.variables) + index] = np.asarray(stays[f"static{index}"])[:, None]
            if self.needs_treatments:
                schema = Schema(features, INTERVENTIONS, "multilabel", time_unit="hour")
                treated = compute_treatment_mask(db, ids, [self.non_invasive, "invasive", "vasopressor"])
                labels = np.concatenate([treated, ~treated.any(-1, keepdims=True)], -1).reshape(-1, len(INTERVENTIONS))
            else:
                schema = Schema(features, (MORTALITY_LABELS[self.death][0],), label_per="series", time_unit="hour")
                labels = np.repeat(np.asarray(stays["died"]), SERIES_HOURS)[:, None]
        return Cohort(
            schema,
            ids=ids.astype(str),
            lengths=np.full(len(ids), SERIES_HOURS),
            values=values.reshape(-1, len(features)),
            labels=labels.astype(np.float32),
            groups=np.asarray(stays["patient"]).astype(str),
            start_times=np.datetime_as_string(np.asarray(stays["intime"]), "s"),
            notes=np.array(["The MIMIC cohort:", *notes]),
        )


def _bin_feature(db: Database, ids: np.ndarray, name: str) -> np.ndarray:
    """Return the hourly means of the feature `name` for the sorted stay `ids`, shaped [stay, hour].

    Each feature is queried separately, so that the full database's readings are never all in memory.
    """
    query = "SELECT stay, hour, value FROM readings WHERE name = ? AND stay IN (SELECT stay FROM stays)"
    stay, hour, value = map(np.asarray, db.connection.execute(query, [name]).fetchnumpy().values())
    binned = bin_readings(
        np.full(len(ids), SERIES_HOURS), 1, np.searchsorted(ids, stay), hour, np.zeros_like(hour), value
    )
    return binned.reshape(-1, SERIES_HOURS)
