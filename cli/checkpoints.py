"""`outlast checkpoints`"""

from ..ops.quantities import format_size
from ..storage import Journal, open_store
from .parsing import Parser, local_time, print_json


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url(json_flag=True)
    options = parser.parse_args(argv)
    store = open_store(options.url)
    refs = Journal(store).read_existing().checkpoints
    if not options.json:
        print(f"{'step':>9}  {'committed':<19}  {'size':>10}  {'kept':<8}  url" if refs else "no checkpoints")
    for ref in refs:
        url = store.url_of(ref.folder)
        if options.json:
            print_json(
                {
                    "step": ref.step,
                    "url": url,
                    "time": ref.time,
                    "bytes": ref.size,
                    "permanent": ref.permanent,
                }
            )
        else:
            kept = "for good" if ref.permanent else "recent"
            print(f"{ref.step:>9}  {local_time(ref.time)}  {format_size(ref.size):>10}  {kept:<8}  {url}")
    return 0
