"""Errors that are shown to the user as they are, and the exit codes that go with them."""

import signal
from enum import IntEnum

from .redaction import redact


class ExitCode(IntEnum):
    OK = 0
    USAGE = 2
    GAVE_UP = 70
    PREEMPTED = 75
    INTERRUPTED = 130

    @classmethod
    def for_signal(cls, number: int) -> "ExitCode":
        return cls.INTERRUPTED if number == signal.SIGINT else cls.PREEMPTED


class OutlastError(Exception):
    """An error that a restart would not fix. Its message says what happened, where, and what to do."""

    exit_code = ExitCode.GAVE_UP
    # True if the cause may lie in one node's device, credentials or network.
    may_be_local = False


class UsageError(OutlastError):
    """The command, the script or the set-up is wrong."""

    exit_code = ExitCode.USAGE


class RunInUse(UsageError):
    """The run is held by a job that this node cannot join."""


class DeviceLost(OutlastError):
    """The node cannot train any more, though others may."""

    may_be_local = True


class GaveUp(OutlastError):
    """Recovery has failed, and has no remedy left to try."""

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(reason)
        self.traceback = traceback


def format_error(error: OutlastError) -> str:
    """Puts the script's traceback last, where it is easiest to see in a terminal."""
    text = "error: " + str(error).replace("\n", "\n       ") + "\n"
    if isinstance(error, GaveUp) and error.traceback:
        text += f"\nThe first failure was:\n{error.traceback.rstrip()}\n"
    return redact(text)


_OUT_OF_MEMORY_PHRASES = (
    "can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "std::bad_alloc",
    # NCCL allocates outside torch's cache.
    "Cuda failure 2 'out of memory'",
    "Failed to CUDA calloc",
)


def is_out_of_memory(error: BaseException) -> bool:
    # torch raises OutOfMemoryError only for some device OOMs, and a plain RuntimeError for the rest.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_PHRASES)


def is_device_error(error: BaseException) -> bool:
    """After such an error, the process may never compute on its device again."""
    phrases = ("CUDA error:", "Cuda failure", "ncclUnhandledCudaError")
    return type(error).__name__ == "AcceleratorError" or any(text in str(error) for text in phrases)
