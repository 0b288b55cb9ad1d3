"""Simulated data sets with a known ground truth."""

from fitlight.data.sources.simulated.spike import Spike
from fitlight.data.sources.simulated.state import State
from fitlight.data.sources.simulated.switch import Switch

__all__ = ["Spike", "State", "Switch"]
