"""Tells an error of one node from the end of the whole job, for --node-error-code."""

from ...daemon.settings import Settings
from ...ops import system
from ...ops.errors import OutlastError
from ...storage import Journal, Store, open_store
from ...storage.run.heartbeat import HeartbeatMonitor

_POLL_S = 0.25


def is_node_error(error: OutlastError, settings: Settings) -> bool:
    if settings.pool.max_nodes == 1:
        return False
    # The node may be the first to come, or unable to see whether the others train.
    if error.may_be_local:
        return True
    try:
        # Twice the timeout leaves time for an election, in case the coordinator has gone too.
        return _goes_on(open_store(settings.run_url), 2 * settings.timeouts.heartbeat_s)
    except OutlastError:
        return False


def _goes_on(store: Store, patience_s: float) -> bool:
    monitor, was_running = HeartbeatMonitor(store), False
    while (record := Journal(store).read()) and record.status == "running":
        # A job that was killed is still "running", so only a heartbeat that changes counts.
        monitor.read(record.term)
        if monitor.beats or monitor.silent_s >= patience_s:
            return bool(monitor.beats)
        was_running = True
        system.sleep(_POLL_S)
    return was_running and record is not None and record.status != "failed"
