"""The first call of a training script: device, process group and seed."""

import os

import torch
import torch.distributed as dist

from ...ops.errors import DeviceLost, UsageError
from ...ops.ipc.agent_channel import GPUS_VARIABLE, LAZY_GLOO_VARIABLE, agent_channel
from ...ops.ipc.messages import Plan
from ...ops.ipc.nccl_environment import NCCL_DEFAULTS
from ..common.results import require_count
from ..common.seeding import seed_all
from .heap import keep_freed_memory

_seed = 0


def init(seed: int = 0) -> torch.device:
    """Picks this rank's device, makes or adopts the default process group, and seeds all ranks alike.

    Calling it again seeds again, and changes nothing else.
    """
    global _seed
    _seed = require_count("seed", seed, least=0) % 2**64
    require_gpus()
    device = _pick_device()
    os.environ.update({name: value for name, value in NCCL_DEFAULTS.items() if name not in os.environ})
    if agent_channel() and "OMP_NUM_THREADS" not in os.environ:
        # With several ranks, each gets one thread. A single rank must too, or its bits would differ.
        torch.set_num_threads(1)
    if device.type == "cpu":
        keep_freed_memory()
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        if "MASTER_ADDR" in os.environ and "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    seed_all(_seed, device)
    return device


def run_seed() -> int:
    return _seed


def rank_and_world_size() -> tuple[int, int]:
    """As this process was started. They stay so in a loop whose ranks restart together."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def require_gpus() -> int:
    """Returns their number. A replacement that sees fewer must not fall back to the CPU."""
    count, expected = usable_gpus(), int(os.environ.get(GPUS_VARIABLE, 0))
    if count < expected:
        raise DeviceLost(
            f"this node has lost a GPU: torch sees {count}, and saw {expected} before.\n"
            "Replace the node, or reset the GPU and start its agent again."
        )
    return count


def usable_gpus() -> int:
    # The count comes from NVML, which may still list a GPU on which CUDA cannot start.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _pick_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UsageError(
            f"local rank {index} has no GPU: this node shows {count}.\n"
            'Lower --nproc-per-node, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    torch.cuda.set_device(index)
    # The workspace's size can change the bits, so it stays as released. Hopper has this size by default, and
    # torch 2.11 parses the variable again at each product.
    if torch.cuda.get_device_capability(index)[0] != 9:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return torch.device("cuda", index)


def end_lazy_start() -> None:
    """Turns gloo's lazy init off. Later groups include all ranks, which must connect in the same way."""
    os.environ.pop(LAZY_GLOO_VARIABLE, None)


def renew_default_group(plan: Plan) -> None:
    """Rebuilds torch's default group after ranks have changed, for collectives after the loop."""
    host, port = plan.store
    os.environ.update(
        RANK=str(plan.rank), WORLD_SIZE=str(plan.world_size), MASTER_ADDR=host, MASTER_PORT=str(port)
    )
    if dist.is_initialized():
        backend = dist.get_backend() if dist.get_backend() in ("gloo", "nccl") else dist.get_backend_config()
        dist.destroy_process_group()
        store = dist.PrefixStore(f"outlast-default/{plan.term}/{plan.generation}", dist.TCPStore(host, port))
        dist.init_process_group(backend, store=store, rank=plan.rank, world_size=plan.world_size)
