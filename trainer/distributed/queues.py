"""Runs calls one after another, beside the backward pass: on a thread, or on a CUDA stream."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...ops.background import in_background
from .backend import POLL, leave_running


class ThreadQueue:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._running = in_background(self._run)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def put(self, call: Callable[[], Any]) -> None:
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)
        leave_running(self._running)

    def is_done(self) -> bool:
        """Call it after `close`. It waits a moment at most, and raises what a call has raised."""
        if not concurrent.futures.wait([self._running], POLL.total_seconds()).done:
            return False
        self._running.result()
        return True

    @torch.no_grad()
    def _run(self) -> None:
        self._thread = threading.current_thread()
        while call := self._calls.get():
            call()
            del call  # It holds a bucket's tensors.


class StreamQueue:
    """The training stream never waits for a collective, so no read of the device blocks on a dead peer."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def put(self, call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        for tensor in inputs:
            tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            call()

    def join(self) -> None:
        """Call it once all collectives have ended."""
        torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
