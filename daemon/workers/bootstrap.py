"""The first code in a rank: it runs the user's script, and reports any exception to the agent."""

import contextlib
import faulthandler
import os
import runpy
import signal
import sys
import traceback
import types
from typing import Any

from ...ops.errors import DeviceLost, ExitCode, OutlastError, UsageError, is_out_of_memory
from ...ops.ipc.agent_channel import PROTECT_VARIABLE, agent_channel
from ...ops.ipc.messages import Crashed
from ...ops.schema.events import clean_text
from ..settings import Command
from .nccl_errors import watch_nccl
from .optimizers import watch_optimizers
from .protection import protect_trainers

# Not SIGUSR1 or SIGUSR2, which schedulers and scripts use themselves.
STACK_SIGNAL = signal.SIGRTMIN + 9


def cold_command(command: Command) -> list[str]:
    if command.kind == "program":
        return [command.target, *command.arguments]
    return [sys.executable, "-u", "-P", "-m", __spec__.name, command.kind, command.target, *command.arguments]


def import_root(command: Command) -> str:
    """What `python` itself would put first on the path."""
    return os.path.dirname(os.path.realpath(command.target)) if command.kind == "script" else os.getcwd()


def run_script(command: Command) -> None:
    channel, pid = agent_channel(), os.getpid()
    assert channel
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, channel.stack_fd)
    os.write(channel.stack_fd, b"\n")  # Shows the agent that the signal is safe to send.
    for stream in (sys.stdout, sys.stderr):
        # Write whole lines, so that the output of different ranks does not mix within a line.
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[attr-defined]
    watch_optimizers(channel.progress)
    watch_nccl(channel)
    if os.environ.pop(PROTECT_VARIABLE, None):
        protect_trainers(channel)
    sys.argv = [command.target, *command.arguments]
    if sys.path[0] != import_root(command):
        sys.path.insert(0, import_root(command))
    hook = sys.excepthook
    try:
        _run_as_main(command)
    except SystemExit as error:
        *_, (last_frame, _) = traceback.walk_tb(error.__traceback__)
        if error.code == 2 and last_frame.f_globals.get("__name__") == "argparse" and os.getpid() == pid:
            message = f"{command.name} refused its arguments; its own message is above."
            channel.send(
                Crashed(message=message, traceback="", out_of_memory=False, exit_code=ExitCode.USAGE)
            )
        raise
    except Exception as error:
        if os.getpid() != pid:
            raise
        crashed = _describe(error)
        with contextlib.suppress(Exception):
            # Call the script's own hook, such as an error tracker's, but not torch's, which adds a prefix.
            if sys.excepthook is not hook and not sys.excepthook.__module__.startswith("torch."):
                sys.excepthook(type(error), error, error.__traceback__)
            elif crashed.exit_code is None:
                sys.stderr.write(crashed.traceback)
            sys.stdout.flush()
        channel.send(crashed)
        sys.exit(1)


def _run_as_main(command: Command) -> None:
    """Keeps the script's globals alive until the interpreter exits, as `python` does.

    A DDP model that is freed sooner joins gloo's threads while it holds the GIL, which can deadlock.
    """
    if command.kind == "module":
        scope = runpy.run_module(command.target, run_name="__main__", alter_sys=True)
    else:
        scope = runpy.run_path(os.path.abspath(command.target), run_name="__main__")
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    vars(main).update(scope)


def _describe(error: BaseException) -> Crashed:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    if isinstance(error, SyntaxError) and frames is None:
        error = UsageError(
            "the script does not compile.\n" + "".join(traceback.format_exception_only(error)).rstrip()
        )
    ours = isinstance(error, OutlastError)
    return Crashed(
        message=clean_text(str(error) if ours else f"{type(error).__name__}: {error}", limit=2000),
        traceback=clean_text("".join(traceback.format_exception(type(error), error, frames))),
        out_of_memory=is_out_of_memory(error),
        exit_code=int(error.exit_code) if isinstance(error, OutlastError) else None,
        is_node_broken=isinstance(error, DeviceLost),
        may_be_local=isinstance(error, OutlastError) and error.may_be_local,
    )


if __name__ == "__main__":
    _kind: Any = sys.argv[1]
    run_script(Command(_kind, sys.argv[2], tuple(sys.argv[3:])))
