"""A stand-in for ProcessGroupNCCL over gloo, which is as unforgiving as NCCL where recovery depends on it.

1. Work is asynchronous. A dead peer means silence or an error, by the variable STAND_IN_NCCL.
2. An abort fills the peers' pending outputs with finite garbage, and they see a success.
3. An abort returns only when all living ranks of the node have aborted.
4. The first use of each kind of collective blocks its caller until all ranks come.
5. An error ends the process soon after, unless torch's monitor has been turned off.

The ranks share a working directory, and leave marks for each other there.
"""

import itertools
import os
import queue
import signal
import threading
import time
import uuid
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

from outlast.trainer.distributed import nccl
from outlast.trainer.distributed.backend import Gloo

MONITOR_KILLS_AFTER_S = 1
_LARGE_BYTES = 256 * 1024
_MONITOR_OFF = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
_ERRORS = {
    "out_of_memory": "ncclUnhandledCudaError: Call to CUDA function failed. Cuda failure 2 'out of memory'",
    "calloc": "ncclUnhandledCudaError: Failed to CUDA calloc 10485760 bytes",
    "sticky": "CUDA error: an illegal memory access was encountered",
}


def install(faults_due):
    """`faults_due(number, rank)` yields what is to strike the collective with that number in its group."""
    ProcessGroup.faults_due = staticmethod(faults_due)
    nccl.process_group_class = lambda device: ProcessGroup


class _Work:
    def __init__(self):
        self._result = Future()

    def is_completed(self):
        return self._result.done()

    def get_future_result(self):
        return SimpleNamespace(done=self._result.done, value=self._result.result)

    def wait(self):
        self._result.result()


class ProcessGroup:
    class Options:
        def __init__(self):
            self.config = SimpleNamespace(blocking=1)

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size, self._is_blocking = store, rank, size, options.config.blocking
        self._has_watchdog = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
        self._folder = Path("nccl", store.compare_set("folder", "", uuid.uuid4().hex).decode())
        self._folder.mkdir(parents=True, exist_ok=True)
        self._node = os.environ.get("NODE", "")
        self._mark(f"on-{self._node}-is-{os.getpid()}")
        self._used, self._numbers, self._gloo = set(), itertools.count(1), None
        self._stream = queue.SimpleQueue()
        self._is_aborted = False
        self._thread = threading.Thread(target=self._run_stream, daemon=True)
        self._thread.start()

    def allreduce(self, tensors):
        return self._enqueue("allreduce", tensors[0], lambda gloo, staged: gloo.allreduce([staged]))

    def broadcast(self, tensor, source):
        is_source = source == self._rank
        return self._enqueue(
            "broadcast", tensor, lambda gloo, staged: gloo.broadcast(staged, source), is_source
        )

    def alltoall_base(self, incoming, outgoing, *sizes):
        if not (self._is_blocking or any(sizes)):
            raise RuntimeError("NCCL Error 7: NCCL operation in progress")
        return self._enqueue(
            "alltoall", incoming, lambda gloo, out: gloo.alltoall_base(out, outgoing, *sizes)
        )

    def abort(self):
        self._is_aborted = True
        self._mark(f"aborted-{os.getpid()}")
        self._stream.put(None)
        self._thread.join()
        if self._gloo:
            self._gloo.interrupt()
            self._gloo.dispose()
        for pid in [int(each.name.rpartition("-")[2]) for each in self._marks(f"on-{self._node}-is-*")]:
            while _is_alive(pid) and not self._marks(f"aborted-{pid}"):
                time.sleep(0.005)

    def _enqueue(self, name, output, start, is_source=False):
        for what in self.faults_due(next(self._numbers), self._rank):
            if what in _ERRORS:
                raise RuntimeError(_ERRORS[what])
            if what == "abort":
                self._mark(f"aborted-{os.getpid()}")
                time.sleep(0.3)  # Time for the peers to do harm with their garbage.
            os.kill(os.getpid(), signal.SIGKILL)
        self._connect(name if name == "alltoall" else f"{name}-{output.nbytes >= _LARGE_BYTES}")
        self._stream.put((work := _Work(), output, start, is_source))
        return work

    def _connect(self, kind):
        if kind in self._used:
            return
        self._mark(f"uses-{kind}-{self._rank}")
        timeout_s = float(
            "inf" if self._is_blocking else os.environ.get("TORCH_NCCL_NONBLOCKING_TIMEOUT", 1800)
        )
        deadline = time.monotonic() + timeout_s
        while len(self._marks(f"uses-{kind}-*")) < self._size:
            if time.monotonic() > deadline:
                raise RuntimeError("NCCL timeout")
            time.sleep(0.002)
        plan = SimpleNamespace(rank=self._rank, world_size=self._size)
        self._gloo = self._gloo or Gloo(self._store, plan, 600)
        self._used.add(kind)

    @torch.no_grad()
    def _run_stream(self):
        while item := self._stream.get():
            work, output, start, is_source = item
            outcome = self._carry_out(staged := output.clone(), start)
            if outcome == "success":
                output.copy_(staged)
            elif not is_source:
                output.fill_(3)
            work._result.set_result(int(outcome == "error"))
            del item, work, output, start, staged

    def _carry_out(self, staged, start):
        has_failed, work = False, None
        while not (self._is_aborted or self._marks("aborted-*")) or (work and work.is_completed()):
            try:
                work = work or (None if has_failed else start(self._gloo.handle, staged))
                if work and self._gloo.is_done(work):
                    return "success"
            except RuntimeError:
                has_failed, work = True, None
            if has_failed and os.environ["STAND_IN_NCCL"] == "error" and not self._marks("aborted-*"):
                self._alarm_the_monitor()
                return "error"
            time.sleep(0.002 * has_failed)
        return "garbage"

    def _alarm_the_monitor(self):
        if self._has_watchdog or any(os.environ.get(name) != value for name, value in _MONITOR_OFF.items()):
            threading.Timer(MONITOR_KILLS_AFTER_S, os.kill, [os.getpid(), signal.SIGKILL]).start()

    def _mark(self, name):
        (self._folder / name).touch()

    def _marks(self, pattern):
        return list(self._folder.glob(pattern))


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
