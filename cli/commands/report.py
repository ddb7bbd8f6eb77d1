"""`outlast report`"""

import sys
from pathlib import Path

from ...ops.errors import UsageError
from ...storage import open_store
from ..common.parsing import Parser
from ..reports import page_of, report_data_of


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url()
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=str.strip,
        help="or - for stdout (default: outlast-report-RUN_ID.html)",
    )
    options = parser.parse_args(argv)
    report = report_data_of(open_store(options.url))
    run_id = "".join(filter(str.isalnum, report.status["run_id"]))
    path = Path(options.output or f"outlast-report-{run_id}.html").expanduser()
    page = page_of(report)
    if options.output == "-":
        sys.stdout.buffer.write(page.encode(errors="replace"))
        return 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}.\nName another file with --output."
        ) from None
    print(path)
    return 0
