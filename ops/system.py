"""The clock, threads, randomness and connections that control code uses.

The tests' simulator replaces these. Call them as `system.now()`, and never import one by its name.
"""

import concurrent.futures
import random
import select
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any

now = time.monotonic
wall_time = time.time
sleep = time.sleep

# For a lock that is held across a blocking call, and for any event that is waited on.
new_lock = threading.Lock
new_event = threading.Event

# Not the global generator, whose draws would change a training script's random numbers.
uniform = random.SystemRandom().uniform

socket_pair = socket.socketpair


def unique_id() -> str:
    """32 hexadecimal digits."""
    return uuid.uuid4().hex


def start_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="outlast-background", daemon=True).start()


def wait(futures: Collection[concurrent.futures.Future[Any]], timeout_s: float | None = None) -> None:
    concurrent.futures.wait(futures, timeout_s)


def poll(masks: Mapping[socket.socket, int], timeout_s: float) -> None:
    """Waits until one of the sockets has an event in its `select.poll` mask."""
    poller = select.poll()
    for connection, mask in masks.items():
        poller.register(connection, mask)
    poller.poll(timeout_s * 1000)
