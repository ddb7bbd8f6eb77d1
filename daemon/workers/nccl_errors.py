"""Ends a rank whose NCCL collective has failed or timed out, once it has salvaged its state.

torch's watchdog would end it within milliseconds of a peer's death, and the last step would be lost with it.
"""

import atexit
import concurrent.futures
import contextlib
import os
import threading
from typing import Any

from ...ops.background import in_background
from ...ops.ipc.agent_channel import AgentChannel
from ...ops.ipc.messages import Crashed
from ...ops.ipc.nccl_environment import ERROR_HANDLING
from .after_import import after_import

_POLL_S = 0.2
# A salvage that shows no progress for this long is stuck on the device.
_SILENCE_S = 2


def watch_nccl(channel: AgentChannel) -> None:
    """It does nothing if the agent's environment says how torch is to handle the errors."""
    if ERROR_HANDLING not in os.environ:
        os.environ[ERROR_HANDLING] = "0"
        after_import("torch.distributed.distributed_c10d", lambda c10d: _start(c10d, channel))


def _start(c10d: Any, channel: AgentChannel) -> None:
    if not c10d.is_nccl_available():
        return
    is_exiting, pid = threading.Event(), os.getpid()

    def watch() -> None:
        while not is_exiting.wait(_POLL_S):
            if error := _first_error(c10d):
                _crash(channel, f"DistBackendError: NCCL has reported {error}")

    def stop() -> None:
        # A thread that is inside torch when the interpreter exits can abort the process.
        if os.getpid() == pid:
            is_exiting.set()
            thread.join()

    (thread := threading.Thread(target=watch, name="outlast-nccl", daemon=True)).start()
    atexit.register(stop)


def _first_error(c10d: Any) -> str | None:
    for group in list(c10d._world.pg_map):
        with contextlib.suppress(RuntimeError, AttributeError):  # Not a group of NCCL.
            if (name := group._get_backend(c10d.torch.device("cuda")).get_error().name) != "SUCCESS":
                return f"{name} in the process group {group.group_desc}"
    return None


def _crash(channel: AgentChannel, message: str) -> None:
    try:
        salvaging, ticks = in_background(channel.before_crash), None
        while not salvaging.done() and ticks != (ticks := channel.progress.ticks):
            concurrent.futures.wait([salvaging], _SILENCE_S)
        channel.send(Crashed(message=message, traceback="", out_of_memory=False, exit_code=None))
    finally:
        os._exit(1)  # The training thread is stuck in the collective.
