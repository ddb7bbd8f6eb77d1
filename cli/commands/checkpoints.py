"""`outlast checkpoints`"""

from ...ops.quantities import format_size
from ...storage import Journal, open_store
from ...storage.run.record import best_of
from ..common.parsing import Parser, local_time, print_json


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url(json_flag=True)
    options = parser.parse_args(argv)
    store = open_store(options.url)
    record = Journal(store).read_existing()
    refs, best = record.checkpoints, best_of(record.checkpoints, record.ranking)
    if not options.json:
        print(
            f"{'step':>9}  {'committed':<19}  {'size':>10}  {'kept':<8}  {'score / of EMA':<17}  url"
            if refs
            else "no checkpoints"
        )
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
                    "best": ref in best,
                    "score": ref.scores[0],
                    "ema_score": ref.scores[1],
                }
            )
        else:
            scores = " / ".join(f"{score:.5g}" for score in ref.scores if score is not None)
            kept = "for good" if ref.permanent else "best" if ref in best else "recent"
            print(
                f"{ref.step:>9}  {local_time(ref.time)}  {format_size(ref.size):>10}  {kept:<8}  "
                f"{scores:<17}  {url}"
            )
    return 0
