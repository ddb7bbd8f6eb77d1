"""The world sizes that the script's mesh allows.

A script shows one shape of its mesh, and not which dimension it would adapt. So the sizes are tried in order
of likelihood, and one at which the script fails to start is ruled out.
"""

from dataclasses import dataclass

from msgspec.structs import astuple

from ...ops.schema.stored import MeshShape
from ..control.run_state import RunState

BEST = 3


@dataclass(frozen=True)
class SizeRule:
    shape: MeshShape
    failed: frozenset[int]
    # Until this job has trained, the shape may be that of an earlier script.
    is_binding: bool

    def preference(self, size: int) -> int:
        """Higher is better, and 0 rules the size out."""
        world_size, model_ranks, replicas, is_pipeline = astuple(self.shape)
        if size in self.failed:
            return 0
        if is_pipeline:
            return BEST if size == world_size else int(not self.is_binding)
        # Most scripts keep the size of one replica, and adapt the number of replicas.
        replica = world_size // replicas if replicas else model_ranks
        if size % replica == 0:
            return BEST
        if replica % size == 0 or (replicas and size % (replicas * model_ranks) == 0):
            return BEST - 1
        return int(not self.is_binding)


class WorldSizes:
    def __init__(self, run_state: RunState) -> None:
        self._run_state, earlier = run_state, run_state.run.earlier
        is_taken_over = (
            earlier.status == "running" and earlier.job == run_state.run.record.job and earlier.nodes
        )
        self._worked = {earlier.mesh.world_size} if is_taken_over and earlier.mesh.world_size else set()
        self._failed: frozenset[int] = frozenset()

    @property
    def rule(self) -> SizeRule | None:
        shape = self._run_state.run.record.mesh
        return SizeRule(shape, self._failed, bool(self._worked)) if shape.world_size else None

    def note_start(self, size: int) -> None:
        """All ranks have reached the loop."""
        self._worked.add(size)

    def rule_out(self, size: int) -> bool:
        """The script has raised before its loop. False if the world size is not the likely cause."""
        if not (self.rule and self._worked) or size in self._worked:
            return False
        self._failed |= {size}
        return True

    def forgive(self) -> None:
        self._failed = frozenset()
