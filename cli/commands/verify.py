"""`outlast verify`"""

from ...ops.errors import OutlastError
from ...storage import Journal, open_store
from ...storage.checkpoint.manifest import Damaged, verify
from ..common.parsing import Parser, print_json


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url(json_flag=True)
    options = parser.parse_args(argv)
    store = open_store(options.url)
    refs = Journal(store).read_existing().all_checkpoints()
    damaged = 0
    for ref in refs:
        problem = None
        try:
            verify(store, ref)
        except Damaged as error:
            if ref not in Journal(store).read_existing().all_checkpoints():
                continue  # A live run has pruned it meanwhile.
            problem, damaged = str(error), damaged + 1
        if options.json:
            print_json(
                {"step": ref.step, "url": store.url_of(ref.folder), "ok": not problem, "problem": problem}
            )
        else:
            print(f"step {ref.step}: {f'damaged: {problem}' if problem else 'ok'}", flush=True)
    if damaged:
        raise OutlastError(f"{damaged} of {len(refs)} checkpoints of {store.url} are damaged.")
    if not refs and not options.json:
        print("no checkpoints")
    return 0
