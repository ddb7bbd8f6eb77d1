"""The state of a process that an import must leave alone, if ranks are to be forked after it."""

import contextlib
import ctypes
import logging
import multiprocessing.util
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGCHLD, signal.SIGUSR1)
# pyarrow's allocator starts this thread, and works without it after a fork.
_HARMLESS_THREAD = "jemalloc_bg_thd"
_THREAD_SETTLES_S = 0.05


class ProcessState:
    def __init__(self) -> None:
        self._threads, self._files, self._settings = _listed("task"), _listed("fd"), _settings()

    def change(self) -> str | None:
        """What has happened since, as a phrase to follow a module's name."""
        settings = _settings()
        changes = [what for what, value in self._settings.items() if settings[what] != value]
        if self._has_new_thread():
            changes.append("starts a thread")
        if len(_listed("fd")) > len(self._files):
            changes.append("keeps a file or socket open")
        return changes[0] if changes else None

    def _has_new_thread(self) -> bool:
        if _listed("task") <= self._threads:
            return False
        # Some libraries, such as OpenBLAS, end their threads at a fork and start them again when needed.
        try_fork()
        time.sleep(_THREAD_SETTLES_S)
        for thread in _listed("task") - self._threads:
            with contextlib.suppress(OSError):
                if Path(f"/proc/self/task/{thread}/comm").read_text().strip() != _HARMLESS_THREAD:
                    return True
        return False


def try_fork() -> bool:
    """Whether a fork of this process may use CUDA."""
    if (pid := os.fork()) == 0:
        try:
            os._exit(sys.modules["torch"].cuda._is_in_bad_fork())
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _listed(folder: str) -> set[str]:
    return set(os.listdir(f"/proc/self/{folder}"))


def _settings() -> dict[str, Any]:
    torch = sys.modules["torch"]
    generator = torch.get_rng_state()
    settings = {
        "starts CUDA": torch.cuda.is_initialized(),
        "starts a process": _has_children(),
        "uses Python's random generator": random.getstate(),
        "uses torch's random generator": ctypes.string_at(generator.data_ptr(), generator.numel()),
        "changes torch's defaults": _torch_defaults(torch),
        "keeps a multiprocessing lock": _count_shared_locks(),
        "handles a signal": [signal.getsignal(number) for number in _SIGNALS],
        "configures the root logger": (logging.root.level, list(logging.root.handlers)),
        "replaces stdout or stderr": (sys.stdout, sys.stderr),
        "changes the working directory": os.getcwd(),
    }
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        _, key, *position = get_state()
        settings["uses NumPy's random generator"] = (key.tobytes(), position)
    return settings


def _torch_defaults(torch: Any) -> tuple[Any, ...]:
    """A script may set these before an import, and the import must then have the last word."""
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic,
    )


def _count_shared_locks() -> int:
    """All forked ranks would share such a lock, and one that died with it would block the rest for good."""
    registry = vars(multiprocessing.util)["_afterfork_registry"]
    return sum(hasattr(each, "_semlock") for each in registry.values())


def _has_children() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False
