"""Connections that behave as TCP's do: in order, delayed, held up by a partition, or reset."""

import collections
import errno
import socket

from .scheduler import Process, Signal

PORT = 7000


class Host(Process):
    """A machine with one agent on it."""

    def __init__(self, name, scheduler):
        super().__init__(name)
        # Anything has happened that one of its threads may be polling for.
        self.activity = Signal(scheduler)
        self.sockets, self.listener = [], None
        # Its machine is gone, so not even a refusal comes back.
        self.is_silent = False


class Socket:
    family = socket.AF_UNIX

    def __init__(self, network, host):
        self._network, self.host = network, host
        self.peer, self.timeout_s = None, 0
        self._in_flight, self._received = collections.deque(), bytearray()
        self._is_at_end = self.is_closed = False
        host.sockets.append(self)

    def is_readable(self):
        return bool(self._received) or self._is_at_end

    def setblocking(self, blocks):
        assert not blocks
        self.timeout_s = 0

    def send(self, data):
        if self.is_closed:
            raise BrokenPipeError
        self.peer.expect(bytes(data))
        return len(data)

    sendall = send

    def recv(self, _size):
        if not (self._received or self._is_at_end):
            if not self.timeout_s:
                raise BlockingIOError
            if not self.host.activity.wait_for(self.is_readable, self.timeout_s):
                raise TimeoutError
        data, self._received = self._received, bytearray()
        return data

    def shutdown(self, _how):
        self.peer.expect(b"")

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            self.peer.expect(b"")

    def reset(self):
        """What is in flight is lost."""
        for end in (self, self.peer):
            end._in_flight.clear()
            end.expect(b"")

    def expect(self, data):
        """Empty data is the end of the stream."""
        self._in_flight.append(data)
        if self.host is self.peer.host:
            self._deliver()
        elif len(self._in_flight) == 1:
            self._network.after_latency(self._deliver)

    def _deliver(self):
        if (healed_at := self._network.healed_at(self.host, self.peer.host)) is not None:
            return self._network.scheduler.call_at(healed_at, self._deliver)
        while self._in_flight:
            data = self._in_flight.popleft()
            self._is_at_end |= not data
            if not self._is_at_end:
                self._received += data
        self.host.activity.notify()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Listener:
    def __init__(self, host):
        self.backlog, self._host = collections.deque(), host
        host.listener = self

    def is_readable(self):
        return bool(self.backlog)

    def accept(self):
        if not self.backlog:
            raise BlockingIOError
        return self.backlog.popleft(), None

    def close(self):
        self._host.listener = None


class Network:
    def __init__(self, scheduler, chance):
        self.scheduler, self._chance = scheduler, chance
        self.hosts = {}
        self._cut_until = {}

    def add_host(self, name):
        self.hosts[name] = Host(name, self.scheduler)
        return self.hosts[name]

    def end(self, host, is_silent=False):
        host.is_dead, host.is_silent, host.listener = True, is_silent, None
        for connection in () if is_silent else host.sockets:
            connection.close()

    def cut(self, one, other, seconds):
        self._cut_until[one, other] = self._cut_until[other, one] = self.scheduler.now + seconds

    def healed_at(self, one, other):
        """None unless the two are cut off from each other."""
        until = self._cut_until.get((one, other))
        return until if until and until > self.scheduler.now else None

    def after_latency(self, call):
        self.scheduler.call_at(self.scheduler.now + self._latency_s(), call)

    def socket_pair(self, far_host=None):
        here = self.scheduler.process.root
        near, far = Socket(self, here), Socket(self, far_host or here)
        near.peer, far.peer = far, near
        return near, far

    def publish(self):
        """This is also every agent's RunNetwork, without TLS: all simulated agents are trusted."""

    def expect(self, peers, successors):
        pass

    def connect(self, address, timeout_s):
        host = self.hosts[address[0]]
        self.scheduler.block(self._latency_s())
        if (code := self._failure_to_reach(host)) == errno.ETIMEDOUT:
            self.scheduler.block(timeout_s)
        if code:
            raise OSError(code, "cannot connect")
        near, far = self.socket_pair(host)
        near.timeout_s = timeout_s
        host.listener.backlog.append(far)
        host.activity.notify()
        return near

    def failures_to_connect(self, peers, timeout_s):
        self.scheduler.block(self._latency_s())
        failed = {peer: code for peer in peers if (code := self._failure_to_reach(self.hosts[peer.host]))}
        if errno.ETIMEDOUT in failed.values():
            self.scheduler.block(timeout_s)
        return failed

    def poll(self, masks, timeout_s):
        self.scheduler.process.root.activity.wait_for(lambda: any(map(Socket.is_readable, masks)), timeout_s)

    def _failure_to_reach(self, host):
        if host.is_silent or self.healed_at(self.scheduler.process.root, host):
            return errno.ETIMEDOUT
        return 0 if host.listener else errno.ECONNREFUSED

    def _latency_s(self):
        return self._chance.random() * (0.05 if self._chance.random() < 0.05 else 0.002)
