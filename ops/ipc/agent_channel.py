"""A rank's socket to its agent and the files that they share, inherited as file descriptors."""

import functools
import os
import socket
import threading
from collections.abc import Callable

from .framing import frame
from .messages import FromRank
from .rank_progress import RankProgress

CHANNEL_VARIABLE = "_OUTLAST_CHANNEL"
RUN_ID_VARIABLE = "_OUTLAST_RUN_ID"
RUN_URL_VARIABLE = "OUTLAST_RUN_URL"
# `RunRecord.fixed_settings`, as JSON. A loop needs them before it can say Hello.
FIXED_SETTINGS_VARIABLE = "_OUTLAST_FIXED_SETTINGS"
SAVE_EVERY_VARIABLE = "OUTLAST_SAVE_EVERY"
PROTECT_VARIABLE = "_OUTLAST_PROTECT"
# How many GPUs an earlier rank in this place has seen.
GPUS_VARIABLE = "_OUTLAST_GPUS"
REPLAY_VARIABLE = "_OUTLAST_REPLAY"
# Lets a replacement rank call init_process_group alone, while its peers are already training.
LAZY_GLOO_VARIABLE = "TORCH_GLOO_LAZY_INIT"


class AgentChannel:
    def __init__(
        self, channel_fd: int, progress_fd: int, slot_fd: int, memory_fd: int, stack_fd: int
    ) -> None:
        for fd in (channel_fd, progress_fd, slot_fd, memory_fd, stack_fd):
            os.set_inheritable(fd, False)
        self.channel = socket.socket(fileno=channel_fd)
        self.channel.setblocking(True)
        self.progress = RankProgress(progress_fd)
        self.slot_fd = slot_fd
        self.memory = socket.socket(fileno=memory_fd)
        self.memory.setblocking(True)
        self.stack_fd = stack_fd
        # Called on another thread than the training thread, if the rank must end while that one is stuck.
        self.before_crash: Callable[[], None] = lambda: None
        self._sending = threading.Lock()

    def send(self, message: FromRank) -> None:
        with self._sending:
            self.channel.sendall(frame(message))


@functools.cache
def agent_channel() -> AgentChannel | None:
    """None in a process that no agent started."""
    # Removed from the environment, so that child processes do not mistake themselves for the rank.
    fds = os.environ.pop(CHANNEL_VARIABLE, None)
    return AgentChannel(*map(int, fds.split(","))) if fds else None
