"""A run's status, as read from its storage."""

from typing import Any

from ..backends.store import Store
from .heartbeat import HeartbeatMonitor, progress_of
from .journal import Journal

_SILENT_AFTER_S = 15


def status_of(store: Store) -> dict[str, Any]:
    record = Journal(store).read_existing()
    monitor = HeartbeatMonitor(store)
    monitor.read(record.term)
    heartbeat = monitor.heartbeat
    newest = record.checkpoints[-1] if record.checkpoints else None
    progress = progress_of(record, heartbeat)
    # The heartbeat's step counts only while the run is live on this timeline, or has no checkpoint.
    is_running = record.status == "running"
    is_further = (is_running and progress.timeline == record.timeline) or not newest
    step = max(progress.step if is_further else 0, newest.step if newest else 0)
    return {
        "url": store.url,
        "run_id": record.run_id,
        "script": record.script,
        "status": record.status,
        "silent": is_running
        and (monitor.age_s > _SILENT_AFTER_S or (record.is_alone and monitor.has_exited)),
        "reason": record.reason,
        "step": step,
        "total_steps": progress.total_steps,
        "loss": progress.loss if progress.step == step else None,
        "nan_step": progress.nan_step,
        "world_size": progress.world_size if is_running else None,
        "nodes": progress.nodes if is_running else None,
        "spare_nodes": progress.spare_nodes if is_running else None,
        "waiting": is_running and progress.is_waiting,
        "coordinator": record.coordinator.name if is_running and record.coordinator else None,
        "heartbeat_time": heartbeat and heartbeat.time,
        "checkpoint_step": newest and newest.step,
        "checkpoint_time": newest and newest.time,
        "checkpoints_kept": len(record.checkpoints),
        "faults": record.faults,
        "goodput": progress.tally.goodput,
        "useful_seconds": progress.tally.useful_s,
        "lost_seconds": progress.tally.lost_s,
        "steps_redone": progress.tally.steps_redone,
        "skips": [{"start": skip.start, "end": skip.end} for skip in record.skips],
        "splits": [{"step": split.step, "micro_size": split.micro_size} for split in record.splits],
        "phase": len(record.phases) + 1,
        "term": record.term,
        "timeline": record.timeline,
    }
