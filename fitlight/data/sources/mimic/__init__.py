"""MIMIC-III and MIMIC-IV, read directly from PhysioNet's files."""

from fitlight.data.sources.mimic.module import MIMIC

__all__ = ["MIMIC"]
