"""Looks at this machine's memory and devices."""

import glob
import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

import psutil

from ...daemon.memory.buffers import FREE_SHARE
from ...daemon.workers.node import BAD_DEVICE_ADVICE, DEVICE_CHECK_TIMEOUT_S
from ...ops.cgroup import Cgroup
from ...ops.quantities import format_duration, format_size
from ...ops.schema.events import clean_text
from ...storage import Store
from ...storage.checkpoint.slot import SHARED_MEMORY, SHARED_MEMORY_ADVICE
from .finding import Finding, checkpoint_bytes
from .transport import nccl_transport

# Docker and Kubernetes default to 64 MiB.
_LITTLE_SHARED_MEMORY_BYTES = 1024**3


def check_node(store: Store, state_bytes: int | None) -> Iterator[Finding]:
    yield _memory(state_bytes := state_bytes or checkpoint_bytes(store))
    yield _recovery_from_memory(state_bytes)
    yield _shared_memory()
    yield _devices()
    yield nccl_transport()


def _memory(state_bytes: int | None) -> Finding:
    total = _total_bytes()
    found = f"this node may use {format_size(total)}"
    if not state_bytes:
        return Finding("memory", "ok", found)
    found += f"; a snapshot takes {format_size(state_bytes)} if it is left alone"
    if 2 * state_bytes <= total:
        return Finding("memory", "ok", found)
    mend = "Give the node more memory, or raise the minimum of --nnodes so that more nodes share a snapshot."
    return Finding("memory", "failed" if state_bytes > total else "warning", found, mend)


def _recovery_from_memory(state_bytes: int | None) -> Finding:
    """It says what is needed, and cannot fail, because the number of nodes is not known here."""

    def size(copies: int) -> str:
        return format_size(copies * state_bytes) if state_bytes else f"{copies}x the state"

    room = format_size(int(_total_bytes() * (1 - FREE_SHARE["snapshot"])))
    found = (
        f"to lose only the step in flight, DDP and HSDP need {size(1)} free on each node; to lose only a few "
        f"steps, FSDP2 and tensor parallelism need {size(2)} over all nodes for a killed rank, and {size(4)} "
        f"for a lost node; this node has {room} for those and the ranks, none of it from {SHARED_MEMORY}"
    )
    return Finding("recovery", "ok", found)


def _total_bytes() -> int:
    return int(min(psutil.virtual_memory().total, Cgroup().limit_bytes or math.inf))


def _shared_memory() -> Finding:
    try:
        usage = shutil.disk_usage(SHARED_MEMORY)
    except OSError as error:
        found = f"a data loader's workers need it: {error.strerror}"
        return Finding(SHARED_MEMORY, "warning", found, "Mount a tmpfs there.")
    found = f"{format_size(usage.free)} of {format_size(usage.total)} is free for a data loader's workers"
    if usage.free < _LITTLE_SHARED_MEMORY_BYTES:
        return Finding(SHARED_MEMORY, "warning", found, SHARED_MEMORY_ADVICE)
    return Finding(SHARED_MEMORY, "ok", found)


def _devices() -> Finding:
    # In a subprocess, because a bad GPU can hang or kill the process that uses it.
    command = [sys.executable, "-P", "-m", "outlast.daemon.workers.devices"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEVICE_CHECK_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        found = f"there was no answer for {format_duration(DEVICE_CHECK_TIMEOUT_S)}"
        return Finding("devices", "failed", found, BAD_DEVICE_ADVICE)
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"the check ended with code {done.returncode}"
        mend = (
            "Install torch 2.11 or later."
            if "ImportError" in last or "NotFound" in last
            else BAD_DEVICE_ADVICE
        )
        return Finding("devices", "failed", clean_text(last), mend)
    seen = json.loads(done.stdout.splitlines()[-1])
    found = f"torch {seen['torch']} computes rightly on {', '.join(['the CPU', *seen['gpus']])}"
    if not seen["gpus"] and glob.glob("/dev/nvidia[0-9]*") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        mend = "Install a CUDA build of torch that the node's driver supports. nvidia-smi shows its version."
        return Finding("devices", "warning", f"{found}, but cannot use this machine's GPU", mend)
    return Finding("devices", "ok", found)
