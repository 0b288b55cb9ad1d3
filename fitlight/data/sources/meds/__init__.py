"""The Medical Event Data Standard."""

from fitlight.data.sources.meds.module import MEDS

__all__ = ["MEDS"]
