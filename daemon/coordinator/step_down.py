"""Decides when a node that cannot write to storage sits out, and when the coordinator resigns."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future

from ...ops.background import in_background, run_detached
from ...storage.backends.store import StorageError, Store
from ...storage.run.outsiders import Outsider, Outsiders
from ...storage.run.record import Peer
from ..control.snapshots import Snapshots
from ..control.storage_health import StorageHealth
from ..net.protocol import TryStorage
from ..settings import Settings
from .members import Member
from .membership import Membership

_HEARTBEATS_WITHOUT_STORAGE = 2
# More than one, as the first failures may date from an outage that affected all nodes.
_OWN_FAILURES_TO_BE_SURE = 3


class StepDownPolicy:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        membership: Membership,
        snapshots: Snapshots[Member],
        storage: StorageHealth,
        warn: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._membership = membership
        self._snapshots = snapshots
        self._storage = storage
        self._outsiders = Outsiders(store)
        self._surveying: Future[list[Outsider]] | None = None
        self._next_survey = self._next_trial = 0.0
        # When another node proved able to write while this one could not, and our failure count then.
        self._proof: tuple[float, int] | None = None
        run_detached(self._outsiders.clear, warn)

    def storage_works_elsewhere(self, now: float) -> None:
        self._proof = self._proof or (now, self._storage.own_failures)

    def without_storage(self, now: float) -> list[Member]:
        """Nodes that cannot write while another can, if the rest can train without them."""
        timeout_s = _HEARTBEATS_WITHOUT_STORAGE * self._settings.timeouts.response_s
        failing, own = self._snapshots.cannot_write(timeout_s, now), self._membership.own
        if own and self._own_writes_fail(timeout_s, now):
            failing.append(own)
        rest = [member for member in self._membership.usable if member not in failing]
        return failing if failing and self._membership.choose_from(rest) else []

    def better_coordinator(self, is_short_of_nodes: bool, now: float) -> Peer | None:
        """A node that enough nodes can reach, if too few reach this one."""
        if not is_short_of_nodes:
            self._surveying = None
        elif self._surveying and self._surveying.done():
            surveying, self._surveying = self._surveying, None
            with contextlib.suppress(StorageError):
                least = self._settings.pool.min_nodes
                return next((each.peer for each in surveying.result() if each.company >= least), None)
        elif not self._surveying and now >= self._next_survey:
            self._next_survey = now + self._settings.timeouts.beat_s
            self._surveying = in_background(self._outsiders.living)
        return None

    def _own_writes_fail(self, timeout_s: float, now: float) -> bool:
        if not self._storage.own_failures:
            self._proof = None
        elif self._proof:
            proven_at, failures = self._proof
            return (
                now - proven_at >= timeout_s
                and self._storage.own_failures >= failures + _OWN_FAILURES_TO_BE_SURE
            )
        elif now >= self._next_trial:
            self._next_trial = now + self._settings.timeouts.response_s
            self._membership.broadcast(
                [member for member in self._membership.usable if not member.is_own][:2], TryStorage()
            )
        return False
