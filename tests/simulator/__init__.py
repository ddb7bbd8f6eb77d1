"""Runs whole jobs on the real control code, with a simulated clock, network, storage and ranks.

One seed fixes the job, its faults and every delay. `python -m simulator SEED`, run in `tests`, replays it.
"""

from .invariants import Violation
from .job import Job, Shape
from .schedules import simulate

__all__ = ["Job", "Shape", "Violation", "simulate"]
