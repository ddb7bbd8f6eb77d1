"""Simulated time. Each thread is a greenlet that runs until it blocks, so a seed fixes the interleaving."""

import heapq
import itertools

from greenlet import GreenletExit, getcurrent, greenlet


class Process:
    """Its threads are paused while it or its parent is frozen, and for good once either is dead."""

    def __init__(self, name, parent=None):
        self.name, self.root = name, parent.root if parent else self
        self.is_dead = False
        self.frozen_until = 0.0


class Thread(greenlet):
    # Counts its waits, so that a timeout cannot end a later wait than its own.
    turn = 0


class Scheduler:
    def __init__(self):
        self.now = 1000.0
        self._queue, self._order = [], itertools.count()
        self._main, self._threads = getcurrent(), []
        self._is_closed = False

    @property
    def process(self):
        return getcurrent().process

    def call_at(self, time, call):
        heapq.heappush(self._queue, (time, next(self._order), call, None))

    def spawn(self, work, process=None):
        thread = Thread(work, self._main)
        thread.process = process or self.process
        self._threads.append(thread)
        self.wake(thread)

    def wake(self, thread, after_s=0.0):
        heapq.heappush(self._queue, (self.now + after_s, next(self._order), thread, thread.turn))

    def block(self, timeout_s=None):
        """Until `wake`, or the timeout."""
        if self._is_closed:
            raise GreenletExit
        if timeout_s is not None:
            self.wake(getcurrent(), max(timeout_s, 0))
        self._main.switch()

    def run(self, is_done):
        """Raises what any thread raises."""
        queue = self._queue
        while not is_done():
            self.now, _, target, turn = heapq.heappop(queue)
            if turn is None:
                target()
            elif turn == target.turn and not (target.process.is_dead or target.process.root.is_dead):
                frozen_s = target.process.root.frozen_until - self.now
                if frozen_s > 0:
                    self.wake(target, frozen_s + 1e-9)
                else:
                    target.turn += 1
                    target.switch()

    def close(self):
        self._is_closed = True
        for thread in self._threads:
            if thread:
                thread.throw()
        self._threads, self._queue = [], []

    def wait(self, futures, timeout_s=None):
        changed = Signal(self)
        for future in futures:
            future.add_done_callback(lambda _: changed.notify())
        changed.wait_for(lambda: all(future.done() for future in futures), timeout_s)


class Signal:
    """A condition variable."""

    def __init__(self, scheduler):
        self._scheduler, self._waiting = scheduler, []

    def notify(self):
        waiting, self._waiting = self._waiting, []
        for thread, turn in waiting:
            if thread.turn == turn:
                self._scheduler.wake(thread)

    def wait_once(self, timeout_s):
        self._waiting.append((getcurrent(), getcurrent().turn))
        self._scheduler.block(timeout_s)

    def wait_for(self, is_met, timeout_s=None):
        scheduler, thread = self._scheduler, getcurrent()
        deadline = None if timeout_s is None else scheduler.now + max(timeout_s, 0)
        while not is_met():
            if deadline is not None and scheduler.now >= deadline:
                return False
            self._waiting.append((thread, thread.turn))
            scheduler.block(None if deadline is None else deadline - scheduler.now + 1e-9)
        return True


class Event(Signal):
    _is_set = False

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self.notify()

    def clear(self):
        self._is_set = False

    def wait(self, timeout_s=None):
        return self.wait_for(self.is_set, timeout_s)


class Lock(Signal):
    _is_held = False

    def __enter__(self):
        if self._is_held:
            self.wait_for(lambda: not self._is_held)
        self._is_held = True

    def __exit__(self, *_):
        self._is_held = False
        self.notify()
