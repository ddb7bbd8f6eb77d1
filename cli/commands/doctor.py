"""`outlast doctor`"""

import itertools

from ...ops.errors import UsageError
from ...ops.quantities import parse_size
from ...storage import open_store
from ..checks import check_node, check_storage
from ..common.parsing import Parser, one_line, print_json, typed


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url(json_flag=True)
    parser.add_argument(
        "--state-size",
        metavar="SIZE",
        type=typed(parse_size),
        help="the size of the model and its optimizer (default: that of the run's newest checkpoint)",
    )
    options = parser.parse_args(argv)
    store, failed = open_store(options.url), []
    for finding in itertools.chain(
        check_storage(store, options.state_size), check_node(store, options.state_size)
    ):
        failed += [finding.check] * (finding.verdict == "failed")
        if options.json:
            print_json(finding._asdict())
            continue
        print(f"{finding.verdict:<9}{finding.check:<18}{one_line(finding.found)}", flush=True)
        if finding.mend:
            print(f"{'':<27}{one_line(finding.mend)}", flush=True)
    if failed:
        raise UsageError(f"a run would not work from here, because of: {', '.join(failed)}.")
    return 0
