"""`outlast events`"""

from ...storage import Journal, open_store
from ...storage.run.eventlog import read_events
from ..common.parsing import Parser, local_time, one_line, print_json

_NOT_AS_DETAILS = ("time", "kind", "step", "message", "reason", "traceback", "stack")


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url(json_flag=True)
    options = parser.parse_args(argv)
    store = open_store(options.url)
    if not store.keys("events"):
        Journal(store).read_existing()
    for event in read_events(store):
        if options.json:
            print_json(event)
            continue
        words = [f"{name}={value}" for name, value in event.items() if name not in _NOT_AS_DETAILS]
        words += [str(event[name]) for name in ("message", "reason") if name in event]
        line = f"{local_time(event['time'])}  step {event['step']:<7} {event['kind']:<13} {' '.join(words)}"
        print(one_line(line))
    return 0
