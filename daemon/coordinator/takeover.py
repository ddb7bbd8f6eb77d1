"""At the start of a term, waits for the nodes that trained in the last one, since they hold the state."""

import errno
from collections.abc import Callable

from ...ops import system
from ...ops.background import in_background
from ...storage.run.record import Peer, RunRecord
from ..net.reachability import failures_to_connect

# Most nodes have rejoined by then, and need no probe.
_PROBE_AFTER_S = 0.1


class Takeover:
    def __init__(
        self, earlier: RunRecord, me: Peer, timeout_s: float, wake: Callable[[], None], now: float
    ) -> None:
        self._places = {peer: place for place, peer in enumerate(earlier.nodes)}
        self._deadline = now + timeout_s
        # The election showed that the last coordinator is gone. No other node can join a single-node job.
        self._dead = {
            peer for peer in earlier.nodes if peer != me and (peer == earlier.coordinator or not me.port)
        }
        self._probes = in_background(lambda: self._probe(me, timeout_s))
        self._probes.add_done_callback(lambda _: wake())

    @property
    def is_over(self) -> bool:
        return not self._places

    def place_of(self, peer: Peer) -> int | None:
        """Marks a node as rejoined, and returns its place in the last term. None if it is not awaited."""
        return self._places.pop(peer, None)

    def newly_lost(self, now: float) -> list[Peer]:
        failures = self._probes.result() if self._probes.done() else {}
        gone = self._dead.union(peer for peer, code in failures.items() if code == errno.ECONNREFUSED)
        late = self._places if now > self._deadline else [peer for peer in gone if peer in self._places]
        lost = sorted(late, key=self._places.__getitem__)
        for peer in lost:
            del self._places[peer]
        return lost

    def _probe(self, me: Peer, timeout_s: float) -> dict[Peer, int]:
        system.sleep(_PROBE_AFTER_S)
        missing = [peer for peer in self._places.copy() if peer != me and peer not in self._dead]
        return failures_to_connect(missing, timeout_s)
