"""Looks at this machine's shared memory and devices."""

import glob
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

from ...daemon.workers.node import BAD_DEVICE_ADVICE, DEVICE_CHECK_TIMEOUT_S
from ...ops.errors import OutlastError
from ...ops.quantities import format_duration, format_size
from ...ops.schema.events import clean_text
from ...storage import Store
from ...storage.checkpoint.slot import SHARED_MEMORY, SHARED_MEMORY_ADVICE, new_slot
from .finding import Finding, checkpoint_bytes

# The warning threshold if the state's size is unknown. Docker and Kubernetes default to 64 MiB.
_LITTLE_SHARED_MEMORY_BYTES = 1024**3


def check_node(store: Store, state_bytes: int | None) -> Iterator[Finding]:
    yield _shared_memory(state_bytes or checkpoint_bytes(store))
    yield _devices()


def _shared_memory(state_bytes: int | None) -> Finding:
    try:
        os.close(new_slot())
    except OutlastError as error:
        return Finding.of(SHARED_MEMORY, error)
    usage = shutil.disk_usage(SHARED_MEMORY)
    found = f"{format_size(usage.free)} of {format_size(usage.total)} is free"
    if state_bytes:
        found += f"; a snapshot takes {format_size(state_bytes)} if this node is left alone"
    if state_bytes and usage.total < state_bytes:
        return Finding(SHARED_MEMORY, "failed", found, SHARED_MEMORY_ADVICE)
    if usage.free < (state_bytes or _LITTLE_SHARED_MEMORY_BYTES):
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
