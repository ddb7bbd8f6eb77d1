"""`outlast stop`"""

import functools

from msgspec.structs import replace

from ...daemon.control.run_state import STOPPED_BY_HAND
from ...ops.schema.events import new_event
from ...storage import Store, open_store
from ...storage.run.heartbeat import read_heartbeat
from ...storage.run.record import RunRecord, with_fault
from ..common.parsing import Parser, print_json
from ..common.requests import Edit, ask, new_request, parse, saved_step, warn_if_silent


def main(parser: Parser, argv: list[str]) -> int:
    options = parse(parser, argv)
    store = open_store(options.url)
    record, liveness = ask(store, new_request("stop"), functools.partial(_stop, store), options.timeout)
    warn_if_silent(liveness)
    step = saved_step(record)
    if options.json:
        print_json({"status": record.status, "step": step})
    else:
        kept = "It has no checkpoint." if step is None else f"Its newest checkpoint is step {step}."
        print(f"the run has {'been ' * (record.status == 'interrupted')}{record.status}. {kept}")
    return 0


def _stop(store: Store, record: RunRecord) -> Edit:
    if record.status not in ("running", "preempted"):
        return None
    step, events = saved_step(record) or 0, []
    # Record the lost nodes here, because no later term will count them.
    for peer in record.nodes:
        record, heartbeat = with_fault(record, "node_lost"), read_heartbeat(store, record.term)
        lost = {"node": peer.name, "message": f"node {peer.name} did not answer outlast stop"}
        events.append(
            new_event("fault", step, cause="node_lost", last_seen=heartbeat and heartbeat.time, **lost)
        )
    stopped = replace(record, status="stopped", reason=STOPPED_BY_HAND, exit_code=0, nodes=())
    return stopped, [*events, new_event("stopped", step, reason=STOPPED_BY_HAND)]
