"""Copies tensors into a rank's shared-memory slot. On CUDA it pins the slot, and uses a side stream."""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...ops.background import in_background
from ...storage.checkpoint.layout import Box, ShareLayout
from ...storage.checkpoint.shards import box_of, local_of
from ...storage.checkpoint.slot import reserve
from ..common.devices import copy_stream
from ..common.torch_private import copy_each


class Staging:
    def __init__(self, slot_fd: int, device: torch.device) -> None:
        self._slot_fd = slot_fd
        self._stream = copy_stream(device) if device.type == "cuda" else None
        self.memory: mmap.mmap | None = None
        self._unpin: Callable[[], Any] = lambda: None

    def beside_training(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context for the side stream, ordered after the work queued so far.

        Call it on the training thread. Any thread may enter the context.
        """
        if not self._stream:
            return contextlib.nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return on_stream(self._stream)

    def grow(self, size: int) -> None:
        if size <= (len(self.memory) if self.memory else 0):
            return
        if self._stream:
            torch.cuda.set_device(self._stream.device)  # A new thread would make a context on GPU 0.
        self._unpin()
        reserve(self._slot_fd, size)
        self.memory = mmap.mmap(self._slot_fd, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        if self._stream:
            # If pinning fails, CUDA reports that again on the thread's next call, so use a new thread.
            in_background(self._pin).result()

    def fill(self, share: ShareLayout, tensors: dict[str, torch.Tensor]) -> None:
        self.grow(share.size)
        for start, header in share.headers:
            assert self.memory
            self.memory[start : start + len(header)] = header
        for start, cut in share.cuts:
            tensor = tensors[cut.name]
            source = local_of(tensor)[Box(cut.offset, cut.shape).within(box_of(tensor))]
            target = torch.frombuffer(self.memory, dtype=source.dtype, count=source.numel(), offset=start)
            is_on_stream = bool(self._stream and source.device == self._stream.device)
            target.view(cut.shape).copy_(source, non_blocking=is_on_stream)
        if self._stream:
            self._stream.synchronize()

    def copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        """`targets` are views of `memory`."""
        with self.beside_training():
            copy_each(targets, sources, non_blocking=self._stream is not None)
        if self._stream:
            self._stream.synchronize()

    def _pin(self) -> None:
        """Pins the slot. If the kernel or a container's limits forbid that, copies are only slower."""
        assert self._stream
        torch.cuda.set_device(self._stream.device)
        runtime: Any = torch.cuda.cudart()
        whole = torch.frombuffer(self.memory, dtype=torch.uint8)
        if not int(runtime.cudaHostRegister(whole.data_ptr(), whole.numel(), 0)):
            self._unpin = unpin = weakref.finalize(self, lambda: runtime.cudaHostUnregister(whole.data_ptr()))
            unpin.atexit = False


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    # A new thread defaults to GPU 0, and restoring that device on exit would create a context on it.
    torch.cuda.set_device(stream.device)
    with torch.cuda.stream(stream):
        yield
