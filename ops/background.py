"""Runs a blocking call on a thread that can be walked away from."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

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

    threading.Thread(target=work, name="outlast-background", daemon=True).start()
    return future


def for_each(call: Callable[[Item], None], items: Iterable[Item], threads: int = 4) -> None:
    """Calls in parallel. After a failure no new call starts, and those under way are waited for."""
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
    for error in [worker.exception() for worker in workers]:
        if error:
            raise error
