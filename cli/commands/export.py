"""`outlast export`"""

import sys
from pathlib import Path
from typing import Literal

from ...ops.errors import UsageError
from ...ops.quantities import parse_count
from ...storage import Journal, open_store
from ..common.parsing import Parser

_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url()
    parser.add_argument(
        "file",
        metavar="FILE",
        help="ends in .safetensors, in .pt for torch.load, or in / or .dcp for torch.distributed.checkpoint",
    )
    parser.add_argument(
        "--format", choices=["hf"], help="hf: FILE is a folder for from_pretrained, or for PEFT"
    )
    parser.add_argument("--step", metavar="N|best", help="which checkpoint (default: the newest)")
    parser.add_argument(
        "--ema", action="store_true", help="the EMA weights, and with best, by their own score"
    )
    parser.add_argument("--trainable", action="store_true", help="only the parameters that train")
    parser.add_argument("--module", metavar="NAME", help="which of a Guard's modules (default: model)")
    options = parser.parse_args(argv)
    path, step = Path(options.file).expanduser(), _step(options.step)
    is_folder = options.format or options.file.endswith("/") or path.suffix.lower() == ".dcp"
    if options.format and (options.trainable or options.module not in (None, "model")):
        raise UsageError(
            "--format hf takes the whole model, or its adapter.\nLeave out --trainable and --module."
        )
    if "://" in options.file:
        raise UsageError("export writes a local file.\nName one, and copy it from there.")
    if not is_folder and path.suffix.lower() not in _ENDINGS:
        endings = ", ".join((*_ENDINGS, ".dcp", "/"))
        raise UsageError(f"cannot tell the format of {path}.\nEnd its name in one of: {endings}")
    if is_folder and path.is_dir() and any(path.iterdir()):
        raise UsageError(f"the folder {path} is not empty.\nName a new one.")
    store = open_store(options.url)
    Journal(store).read_existing()
    # These import torch, which a mistyped URL should not wait for.
    from ...storage.checkpoint.export import write_file, write_folder
    from ...storage.checkpoint.pretrained import write_pretrained
    from ...storage.run.weights import Choice, read_pretrained, read_weights

    choice = Choice(step=step, ema=options.ema, trainable=options.trainable, module=options.module)
    weights, ref = read_weights(
        store, choice, warn=lambda message: print(f"warning: {message}", file=sys.stderr)
    )
    if options.format:
        write_pretrained(weights, read_pretrained(store, ref), path, ref.step)
    elif is_folder:
        write_folder(weights, path.absolute())
    else:
        write_file(weights, path, ref.step)
    print(f"wrote the {'EMA ' * options.ema}weights of step {ref.step} to {path}")
    return 0


def _step(text: str | None) -> int | Literal["best"] | None:
    if text is None or text.strip().lower() == "best":
        return None if text is None else "best"
    try:
        return parse_count(text)
    except ValueError:
        raise UsageError(f"--step: {text!r} is neither a step's number nor best.") from None
