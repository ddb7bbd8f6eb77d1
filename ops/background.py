"""Runs a blocking call on a thread that the process does not wait for."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from . import system

T = TypeVar("T")
Item = TypeVar("Item")


def in_background(call: Callable[[], T]) -> Future[T]:
    # Not an executor: its threads are joined at exit, so a frozen server would hold up the process.
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    system.start_thread(work)
    return future


def run_detached(call: Callable[[], None], warn: Callable[[str], None]) -> None:
    """For work whose result nobody reads, so that its failure is still seen."""

    def work() -> None:
        try:
            call()
        except Exception as error:
            warn(f"a background task has failed: {error!r}")

    system.start_thread(work)


def for_each(call: Callable[[Item], None], items: Iterable[Item], threads: int = 8) -> None:
    """Calls `call` on each item in parallel. After a failure, waits for running calls and starts no more.

    The default suits calls that each hold a checkpoint's file in memory: 256 MiB in all.
    """
    todo = list(items)[::-1]

    def work() -> None:
        while True:
            try:
                item = todo.pop()
            except IndexError:
                return
            try:
                call(item)
            except BaseException:
                todo.clear()
                raise

    workers = [in_background(work) for _ in range(min(threads, len(todo)))]
    system.wait(workers)
    for error in [worker.exception() for worker in workers]:
        if error:
            raise error
