"""Dispatches to a command, and turns errors into messages and exit codes."""

import argparse
import importlib
import importlib.metadata
import os
import signal
import sys

from ..ops.errors import ExitCode, OutlastError, format_error
from .common.parsing import Parser

_COMMANDS = {
    "run": "run a training script, and keep it running",
    "status": "show where a run stands",
    "events": "list what has happened to a run",
    "checkpoints": "list a run's checkpoints",
    "report": "write one HTML page on a run: its loss, its faults and where its time went",
    "save": "have a run save a checkpoint now",
    "stop": "have a run save and exit",
    "rollback": "take a run back to one of its checkpoints",
    "doctor": "check that a run would work from this machine",
    "verify": "read every checkpoint, and check it against its checksums",
    "export": "write the newest weights to one file",
    "replay": "run the batch behind a saved NaN again, and say where it goes wrong",
    "drill": "run a script calm and under faults on this machine, and compare the bits",
    "demo": "drill a small model that comes with Outlast",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if os.getpid() == 1:  # The kernel drops any signal that PID 1 has no handler for.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(ExitCode.PREEMPTED))
    listing = "\n".join(f"  {name:<13}{summary}" for name, summary in _COMMANDS.items())
    parser = Parser(
        prog="outlast",
        description=f"Fault-tolerant training for PyTorch.\n\ncommands:\n{listing}",
        usage="outlast COMMAND [-h] ...",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("outlast"))
    parser.add_argument("command", choices=_COMMANDS, help=argparse.SUPPRESS)
    if not argv:
        parser.print_help(sys.stderr)
        return ExitCode.USAGE
    try:
        if argv[0] not in ("-h", "--help", "--version") and argv[0].startswith("-"):
            parser.error(f"the command comes before {argv[0].partition('=')[0]}")
        name = parser.parse_args(argv[:1]).command
        # Only this command's module is imported, so `outlast status` never waits for torch.
        module = importlib.import_module(f".commands.{name}", __package__)
        summary = _COMMANDS[name]
        code = module.main(
            Parser(prog=f"outlast {name}", description=f"{summary[0].upper()}{summary[1:]}."), argv[1:]
        )
        sys.stdout.flush()
        return int(code)
    except OutlastError as error:
        sys.stderr.write(format_error(error))
        return int(error.exit_code)
    except KeyboardInterrupt:
        return int(ExitCode.INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # As in `outlast events | head`.
        return int(ExitCode.OK)
