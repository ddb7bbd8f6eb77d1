"""Runs a script on local agents, once without faults (the calm run) and once with, for `drill` and `demo`."""

from .drill import Drill, Outcome
from .schedule import FALLBACK_FAULTS, FAULTS

__all__ = ["FALLBACK_FAULTS", "FAULTS", "Drill", "Outcome"]
