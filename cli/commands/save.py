"""`outlast save`"""

from ...ops.errors import OutlastError, UsageError
from ...storage import open_store
from ..common.parsing import Parser, print_json
from ..common.requests import Liveness, ask, new_request, parse, saved_step


def main(parser: Parser, argv: list[str]) -> int:
    options = parse(parser, argv)
    store, request = open_store(options.url), new_request("save")
    record, liveness = ask(store, request, lambda _: None, options.timeout)
    step, was_live = saved_step(record), liveness is Liveness.ALIVE
    if liveness is Liveness.SILENT:
        kept = "It has no checkpoint" if step is None else f"Its newest checkpoint is step {step}"
        raise OutlastError(
            f"nothing was saved: the run at {store.url} should be going on, but its agents are silent.\n"
            f"They are dead, frozen, or unable to write to storage. {kept}."
        )
    if step is None:
        raise UsageError(f"the run at {store.url} is not going on, and has no checkpoint.")
    url = store.url_of(record.checkpoints[-1].folder)
    if options.json:
        print_json({"step": step, "url": url, "live": was_live})
    elif was_live:
        print(f"saved step {step}: {url}")
    else:
        print(f"the run is not going on, so nothing was saved. Its newest checkpoint is step {step}: {url}")
    return 0
