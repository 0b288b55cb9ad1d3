"""Data sets: a source reads a `Cohort`, and `SeriesDataModule` caches, splits, scales and batches it."""

from fitlight.data.cohort import Cohort, bin_readings
from fitlight.data.module import SeriesDataModule
from fitlight.data.sources.known_causes import KnownCauses
from fitlight.data.sources.meds import MEDS
from fitlight.data.sources.mimic import MIMIC
from fitlight.data.sources.physionet2012 import PhysioNet2012
from fitlight.data.sources.physionet2019 import PhysioNet2019
from fitlight.data.sources.simulated import Spike, State, Switch
from fitlight.data.sources.table import Table
from fitlight.data.sources.yaib import YAIB

__all__ = [
    "MEDS",
    "MIMIC",
    "YAIB",
    "Cohort",
    "KnownCauses",
    "PhysioNet2012",
    "PhysioNet2019",
    "SeriesDataModule",
    "Spike",
    "State",
    "Switch",
    "Table",
    "bin_readings",
]
