"""Where other agents knock. Every node of a job has one, because any node may become the coordinator."""

import contextlib
import socket
from collections.abc import Iterator

from ...ops.errors import Occupied
from ...ops.ipc.framing import Unframer, frame
from ..control.election import NoEntry
from ..control.run_state import differences
from .message_socket import Line
from .protocol import MAX_KNOCK_BYTES, Answer, Knock

_PATIENCE_S = 5
_MAX_WAITING = 1024


class Door:
    def __init__(self, node_id: str, traits: dict[str, str], listener: socket.socket | None) -> None:
        self._node_id, self._traits = node_id, traits
        self._listeners: list[socket.socket] = []
        self._waiting: dict[Line, tuple[float, Knock | None]] = {}
        # The last term that this node has held and given up.
        self.ended_term = 0
        if listener:
            self.listen_on(listener)

    @property
    def sources(self) -> list[socket.socket | Line]:
        return [*self._listeners, *self._waiting]

    def listen_on(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)

    def answer(self, term: int | None, now: float) -> Iterator[tuple[Knock, socket.socket | str]]:
        """Yields each knock for `term`, the one that this node holds, with its connection or its refusal."""
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                while len(self._waiting) < _MAX_WAITING:
                    self._waiting[Line(listener.accept()[0], Knock, MAX_KNOCK_BYTES)] = (now, None)
        for line, (since, knock) in list(self._waiting.items()):
            knock = next(iter(line.receive()), knock)
            self._waiting[line] = (since, knock)
            # A knock for a term that this node has only just won waits until it has taken office.
            answer = self._answer_to(knock, term) if knock and line.is_open else None
            if not answer and line.is_open and now - since < _PATIENCE_S:
                continue
            del self._waiting[line]
            if answer:
                line.send(answer)
            if knock and answer and answer.is_coordinator and not answer.refusal:
                yield knock, line.socket
                continue
            line.close()
            if knock and answer and answer.refusal:
                yield knock, answer.refusal

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def _answer_to(self, knock: Knock, term: int | None) -> Answer | None:
        if knock.coordinator and (knock.coordinator != self._node_id or knock.term <= self.ended_term):
            return Answer(is_coordinator=False)
        if term is None or knock.term not in (0, term):
            return None
        return Answer(
            True, "\n".join(differences(self._traits, knock.traits, "the job has {}, this node {}"))
        )


def knock_at(address: tuple[str, int], knock: Knock, timeout_s: float) -> socket.socket | NoEntry:
    """Raises Occupied if the job refuses this node."""
    try:
        with contextlib.ExitStack() as unless_let_in:
            connection = unless_let_in.enter_context(socket.create_connection(address, timeout_s))
            connection.sendall(frame(knock))
            unframer, answers = Unframer(Answer, MAX_KNOCK_BYTES), []
            while not answers:
                if not (data := connection.recv(MAX_KNOCK_BYTES)):
                    return NoEntry.SILENT
                answers = list(unframer.feed(data))
            if answers[0].refusal:
                raise refusal_error(answers[0].refusal.splitlines())
            if not answers[0].is_coordinator:
                return NoEntry.VACANT
            unless_let_in.pop_all()
            return connection
    except (ConnectionRefusedError, ValueError):
        return NoEntry.REFUSED
    except OSError:
        return NoEntry.SILENT


def refusal_error(differences: list[str]) -> Occupied:
    lines = "".join(f"  {line}\n" for line in differences[:20])
    return Occupied(
        f"the job has refused this node, which differs from it:\n{lines}"
        "Start it as the other nodes were started, or stop them all first."
    )
