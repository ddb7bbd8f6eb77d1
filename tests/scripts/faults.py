"""Faults that a test script injects into itself. They are counted in files, which survive a restart."""

import argparse
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import xxhash


def say(word, **values):
    print(f"{word} {json.dumps(values)}\n", end="", flush=True)  # One write, so that ranks do not mix.


def place_and_hash(model):
    """Of this rank's shards, so that it needs no collective."""
    shards = (each.to_local() if hasattr(each, "to_local") else each for each in model.parameters())
    digest = xxhash.xxh3_64_hexdigest(b"".join(each.detach().numpy().tobytes() for each in shards))
    return {"rank": int(os.environ["RANK"]), "time": time.monotonic(), "hash": digest}


def due(faults, where, step, rank):
    for number, fault in enumerate(faults):
        is_here = fault["rank"] in (rank, None) and str(fault["node"]) in ("None", os.environ.get("NODE"))
        if fault["where"] == where and fault["step"] in (step, None) and is_here:
            tally = Path(f"injected-{number}-{rank if fault['node'] is None else 'of-node'}")
            if not tally.exists() or tally.stat().st_size < fault["times"]:
                with tally.open("a") as file:
                    file.write("x")
                say("injected", what=fault["what"], step=step, rank=rank)
                yield fault["what"]


def ordered():
    """Each file named order-WHAT.N is taken by one rank."""
    for path in Path().glob("order-*"):
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            yield path.stem.removeprefix("order-")


def inject(what, step, model=None):
    match what:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "kill_node":
            psutil.Process().parent().parent().kill()
            blocked_for_ever()
        case "collective":
            torch.distributed.all_gather([torch.zeros(1) for _ in range(3)], torch.zeros(1))
        case "refuse_arguments":
            argparse.ArgumentParser().error("this node has no such file")
        case "lag":
            time.sleep(0.1)
        case "terminate":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3600)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
            blocked_for_ever()  # The agent wakes it to read its stack, and it could then finish the step.
        case "flood":
            for number in range(50_000):
                print(f"flood {os.environ['RANK']} {number} {'x' * 80}")
        case "dawdle":
            time.sleep(5)
        case "hang":
            blocked_for_ever()
        case "raise":
            raise ValueError(
                f"the script's own bug, in process {os.getpid()}, with {os.environ.get('MY_TOKEN')}"
            )
        case "exit":
            sys.exit(0)
        case "gate":
            say("gate", step=step)
            while not Path(f"open-{step}").exists():
                time.sleep(0.01)
        case "poison":
            weight = next(model.parameters()).data
            (weight.to_local() if hasattr(weight, "to_local") else weight).view(-1)[0] = float("nan")
        case "poison_head":  # Every step uses it, so none is finished with the NaN in it.
            model.head.bias.data[0] = float("nan")
        case "poison_buffer":
            next(model.buffers())[0] = float("inf")
        case "drift":
            next(model.parameters()).data.add_(1e-3)
        case "allocate":
            with little_memory():
                torch.empty(2**30, dtype=torch.uint8)
        case "fill_device":
            torch.empty(2**42, dtype=torch.uint8, device="cuda")
        case "device_assert":
            torch.zeros(1, device="cuda")[torch.tensor([7], device="cuda")].item()
        case "nccl_error":
            fail_nccl()
        case "hog":
            held = torch.ones(2**30, dtype=torch.uint8)
            blocked_for_ever(held)
        case "kernel_oom":
            events = Path("cgroup/memory.events")
            events.write_text(f"oom_kill {int(events.read_text().split()[1]) + 1}\n")
            os.kill(os.getpid(), signal.SIGKILL)
        case "spawn":
            stubborn = "trap '' TERM; while :; do sleep 1; done"
            for leaves_session in (False, True):
                subprocess.Popen(["sh", "-c", stubborn], start_new_session=leaves_session)


def fail_nccl():
    """As on a GPU whose link has failed: the group notes an error, and the collective never ends."""
    from outlast.daemon.workers import nccl_errors
    from outlast.ops.ipc.agent_channel import agent_channel

    class Failed:
        group_desc = "default_pg"

        def _get_backend(self, _device):
            return self

        def get_error(self):
            return SimpleNamespace(name="COMM_ERROR")

    world = SimpleNamespace(pg_map=[Failed()])
    c10d = SimpleNamespace(is_nccl_available=lambda: True, _world=world, torch=torch)
    nccl_errors._start(c10d, agent_channel())
    blocked_for_ever()


def blocked_for_ever(*_held):
    time.sleep(3600)


@contextlib.contextmanager
def little_memory(room_bytes=256 * 2**20):
    """Makes the kernel refuse a large allocation."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
