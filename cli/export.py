"""`outlast export`"""

import sys
from pathlib import Path

from ..ops.errors import UsageError
from ..storage import Journal, open_store
from .parsing import Parser

_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url()
    parser.add_argument("file", metavar="FILE", help="ends in .safetensors, or in .pt for torch.load")
    options = parser.parse_args(argv)
    path = Path(options.file).expanduser()
    if "://" in options.file:
        raise UsageError("export writes a local file.\nName one, and copy it from there.")
    if path.suffix.lower() not in _ENDINGS:
        raise UsageError(f"cannot tell the format of {path}.\nEnd its name in one of: {', '.join(_ENDINGS)}")
    store = open_store(options.url)
    Journal(store).read_existing()
    from ..storage.export import export  # Imports torch, which a mistyped URL should not wait for.

    ref = export(store, path, warn=lambda message: print(f"warning: {message}", file=sys.stderr))
    print(f"wrote the weights of step {ref.step} to {path}")
    return 0
