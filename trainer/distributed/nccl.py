"""The backend for tensors on a GPU, set up so that a rank outlives the death of a peer."""

import os
import signal
import time
from typing import Any

import torch
import torch.distributed as dist

from ...ops.background import in_background
from ...ops.ipc.messages import Plan
from ...ops.ipc.nccl_environment import ERROR_HANDLING
from ..common.torch_private import set_timeout
from .backend import LONGEST_COLLECTIVE, Backend

_ABORT_TIMEOUT_S = 10
# NCCL picks its algorithm, and the number of its channels, by the size of a collective.
_WARM_UP_BYTES = (1024, 1024**2, 32 * 1024**2)


def process_group_class(device: torch.device) -> Any:
    """None if the device's tensors go through gloo."""
    return dist.ProcessGroupNCCL if device.type == "cuda" else None  # type: ignore[attr-defined]


def avoid_multicast() -> None:
    """Each new group would bind NVSwitch memory again, which can fail. The exact sum makes no use of it."""
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")


class Nccl(Backend):
    def __init__(self, store: dist.Store, plan: Plan, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.empty_cache()  # NCCL allocates outside torch's cache.
        kind = process_group_class(device)
        options = kind.Options()
        # A blocking call has no time limit, and so would never give up on a peer that has died.
        options.config.blocking = 0
        set_timeout(options, LONGEST_COLLECTIVE)
        was, os.environ[ERROR_HANDLING] = os.environ.get(ERROR_HANDLING), "0"
        try:
            self.handle = kind(store, plan.rank, plan.world_size, options)
        finally:
            os.environ.pop(ERROR_HANDLING) if was is None else os.environ.update({ERROR_HANDLING: was})
        try:
            self._warm_up(plan.world_size, device)
        except BaseException:
            self.dispose()
            raise

    def is_done(self, work: Any) -> bool:
        # A timed wait would abort the communicator.
        if not work.is_completed():
            time.sleep(0)
            return False
        # A failed collective also counts as completed, and leaves garbage in its output.
        outcome = work.get_future_result()
        if outcome.done() and int(outcome.value()) != 0:
            raise RuntimeError("an NCCL collective failed")
        work.wait()
        return True

    def interrupt(self) -> None:
        """An abort may wait for the node's other ranks to abort too, so it is left to `dispose`."""

    def dispose(self) -> None:
        try:
            in_background(self.handle.abort).result(_ABORT_TIMEOUT_S)
        except Exception:
            os.kill(os.getpid(), signal.SIGKILL)  # The device is stuck. The agent will start a new rank.
        super().dispose()

    def _warm_up(self, world_size: int, device: torch.device) -> None:
        """NCCL connects at the first use of each algorithm and pair, which must not block training.

        It only starts the collectives. If one never ends, neither does the group's first.
        """
        for size in _WARM_UP_BYTES:
            parts = [max(1, size // 4 // world_size)] * world_size
            data = torch.zeros(sum(parts), device=device)
            self.handle.allreduce([data])
            self.handle.broadcast(data, 0)
            # Given no sizes, torch takes "in progress" from a non-blocking NCCL 2.28 for an error.
            self.handle.alltoall_base(torch.empty_like(data), data, parts, parts)
