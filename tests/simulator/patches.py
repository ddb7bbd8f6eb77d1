"""Points the product's clock, threads, randomness and connections at a simulated job."""

import traceback
from concurrent.futures import Future

from outlast.daemon.control.election import RunEnded
from outlast.daemon.coordinator import takeover
from outlast.daemon.net import discovery, reachability
from outlast.ops import background, system
from outlast.ops.errors import OutlastError
from outlast.ops.schema import events
from outlast.storage.backends import unexpected
from outlast.storage.run import heartbeat, journal

from .scheduler import Event, Lock


def replace_system(patch, job):
    scheduler, network, chance = job.scheduler, job.network, job.chance

    class CheckedFuture(Future):
        """Nobody reads the result of some background work, so a bug there would go unseen."""

        def set_exception(self, error):
            if isinstance(error, Exception) and not isinstance(error, OutlastError | RunEnded):
                job.invariants.fail("no unexpected error", "".join(traceback.format_exception(error)))
            super().set_exception(error)

    for name, replacement in {
        "now": lambda: scheduler.now,
        "wall_time": lambda: scheduler.now + 1e9,
        "sleep": scheduler.block,
        "new_lock": lambda: Lock(scheduler),
        "new_event": lambda: Event(scheduler),
        "uniform": chance.uniform,
        "unique_id": lambda: f"{chance.getrandbits(128):032x}",
        "start_thread": scheduler.spawn,
        "wait": scheduler.wait,
        "socket_pair": network.socket_pair,
        "poll": network.poll,
    }.items():
        patch.setattr(system, name, replacement)
    for module in (discovery, reachability, takeover):
        patch.setattr(module, "failures_to_connect", network.failures_to_connect)
    patch.setattr(background, "Future", CheckedFuture)
    # It would turn a bug into a failed attempt, which is made again.
    patch.setattr(unexpected, "attempt", lambda store, call: call())
    # All hosts live in this process, and must not seem able to see each other's.
    patch.setattr(heartbeat, "_pid_space", str)
    # So few that a writer which was frozen often finds its next number used and pruned.
    patch.setattr(journal, "KEPT_ENTRIES", 3)
    # It reads the whole environment for each event, which would take most of the time.
    patch.setattr(events, "redact", str)
