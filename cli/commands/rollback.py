"""`outlast rollback`"""

import functools

from msgspec.structs import replace

from ...daemon.control.run_state import ROLLED_BACK_BY_HAND
from ...ops.errors import OutlastError
from ...ops.quantities import parse_count
from ...ops.schema.events import new_event
from ...storage import Journal, open_store
from ...storage.checkpoint.manifest import Damaged, verify
from ...storage.run.record import RunRecord, checkpoint_at, rolled_back_by_hand
from ..common.parsing import Parser, print_json, typed
from ..common.requests import Edit, Liveness, ask, new_request, parse, saved_step, warn_if_silent


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_argument(
        "--step",
        metavar="N",
        required=True,
        type=typed(functools.partial(parse_count, most=10**18)),
        help="the checkpoint to go on from; later ones are deleted at the next save",
    )
    options = parse(parser, argv)
    store, step = open_store(options.url), options.step
    try:
        # The run would skip a damaged checkpoint, and so go further back than was asked.
        verify(store, checkpoint_at(Journal(store).read_existing(), step))
    except Damaged as error:
        checkpoint_at(Journal(store).read_existing(), step)  # A live run may have pruned it meanwhile.
        raise OutlastError(
            f"the checkpoint of step {step} is damaged: {error}.\nNothing was changed."
        ) from None
    request = new_request("rollback", step)
    record, liveness = ask(store, request, functools.partial(_roll_back, step), options.timeout)
    warn_if_silent(liveness)
    if options.json:
        print_json({"step": step, "timeline": record.timeline, "status": record.status})
    else:
        then = (
            "goes on from there" if liveness is Liveness.ALIVE else "will go on from there when it is started"
        )
        print(f"rolled back to step {step}. The run {then}.")
    return 0


def _roll_back(step: int, record: RunRecord) -> Edit:
    edited = rolled_back_by_hand(record, step, saved_step(record) or 0)
    if record.status == "finished" and step != saved_step(record):
        edited = replace(edited, status="stopped", reason=f"rolled back to step {step}")
    details = {"from_step": saved_step(record), "timeline": edited.timeline, "reason": ROLLED_BACK_BY_HAND}
    return edited, [new_event("rollback", step, **details)]
