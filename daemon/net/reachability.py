"""Finds the nodes that this one cannot connect to, although the coordinator may reach both."""

import contextlib
import errno
import select
import socket
from collections.abc import Iterable
from concurrent.futures import Future

from ...ops import system
from ...ops.background import in_background
from ...storage.run.record import Peer

_SECOND_TRY_AFTER_S = 0.5


class Reachability:
    def __init__(self, timeout_s: float) -> None:
        self.peers: tuple[Peer, ...] = ()
        self.unreachable: frozenset[str] = frozenset()
        self._timeout_s = timeout_s
        self._trying: Future[frozenset[str]] | None = None
        self._moves, self._moved_at = -1, 0.0
        self._next_try = 0.0
        self._is_suspicious = False

    def suspect(self) -> None:
        """Call it when a collective has failed, to have all peers probed at once."""
        self._is_suspicious, self._next_try = True, 0

    def check(self, moves: int, now: float) -> None:
        """`moves` changes whenever a rank makes progress. While it does, reachable peers are not probed."""
        if moves != self._moves:
            self._moves, self._moved_at = moves, now
        if self._trying and self._trying.done():
            self.unreachable, self._trying = self._trying.result(), None
        if self._trying or now < self._next_try:
            return
        tries_all = self._is_suspicious or now - self._moved_at > self._timeout_s / 2
        peers = [peer for peer in self.peers if tries_all or peer.id in self.unreachable]
        if peers:
            self._is_suspicious, self._next_try = False, now + self._timeout_s
            self._trying = in_background(lambda: self._try(peers))
        else:
            self.unreachable = frozenset()

    def _try(self, peers: list[Peer]) -> frozenset[str]:
        failed = failures_to_connect(peers, self._timeout_s)
        # A node that has just died also refuses. Retry later, so the coordinator learns of its death first.
        if quick := [peer for peer, code in failed.items() if code != errno.ETIMEDOUT]:
            system.sleep(_SECOND_TRY_AFTER_S)
            slow = failed.keys() - quick
            return frozenset(peer.id for peer in (*slow, *failures_to_connect(quick, self._timeout_s)))
        return frozenset(peer.id for peer in failed)


def failures_to_connect(peers: Iterable[Peer], timeout_s: float) -> dict[Peer, int]:
    """Connects to all peers at once, and returns the errno of each that failed."""
    failed: dict[Peer, int] = {}
    pending: dict[int, tuple[Peer, socket.socket]] = {}
    poller, deadline = select.poll(), system.now() + timeout_s
    with contextlib.ExitStack() as sockets:
        for peer in peers:
            try:
                trial = sockets.enter_context(
                    socket.socket(socket.AF_INET6 if ":" in peer.host else socket.AF_INET)
                )
                trial.setblocking(False)
                code = trial.connect_ex((peer.host, peer.port))
            except OSError as error:
                failed[peer] = error.errno or errno.EIO
                continue
            if code == errno.EINPROGRESS:
                pending[trial.fileno()] = (peer, trial)
                poller.register(trial, select.POLLOUT)
            elif code:
                failed[peer] = code
        while pending and (ready := poller.poll(max(0, deadline - system.now()) * 1000)):
            for fd, _ in ready:
                poller.unregister(fd)
                peer, trial = pending.pop(fd)
                if code := trial.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    failed[peer] = code
    return failed | {peer: errno.ETIMEDOUT for peer, _ in pending.values()}
