"""The handshake between agents. Every node runs the server, as any node may become the coordinator."""

import contextlib
import socket
from collections.abc import Iterator

from ...ops.ipc.framing import Unframer, frame
from ..control.election import HandshakeFailure
from ..control.run_state import differences, refusal_error
from .connections import NotAdmitted, TlsListener, Untrusted, WithoutTls
from .message_socket import MessageSocket
from .network import Network
from .protocol import MAX_HANDSHAKE_BYTES, HandshakeReply, HandshakeRequest

# How long a request for a term that this node may be about to win waits for its reply.
HOLD_S = 0.5
_TIMEOUT_S = 5
_MAX_WAITING = 1024


class HandshakeServer:
    def __init__(self, node_id: str, traits: dict[str, str], listener: TlsListener | None) -> None:
        self._node_id, self._traits = node_id, traits
        self._listeners: list[TlsListener] = []
        self._waiting: dict[MessageSocket, tuple[float, HandshakeRequest | None]] = {}
        # This node does not hold this term or an earlier one, and never will.
        self.ended_term = 0
        if listener:
            self.listen_on(listener)

    @property
    def sources(self) -> list[TlsListener | MessageSocket]:
        return [*self._listeners, *self._waiting]

    def listen_on(self, listener: TlsListener) -> None:
        self._listeners.append(listener)

    def poll(
        self, term: int | None, is_standing: bool, now: float
    ) -> Iterator[tuple[HandshakeRequest, socket.socket | str]]:
        """Yields each request for `term`, which this node holds, with its connection or why it is refused.

        While this node `is_standing` for election, it closes the other requests, so that they are made again.
        """
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                while len(self._waiting) < _MAX_WAITING:
                    self._waiting[
                        MessageSocket(listener.accept()[0], HandshakeRequest, MAX_HANDSHAKE_BYTES)
                    ] = (now, None)
        for channel, (since, request) in list(self._waiting.items()):
            request = next(iter(channel.receive()), request)
            self._waiting[channel] = (since, request)
            reply = self._reply_to(request, term) if request and channel.is_open else None
            if not reply and channel.is_open:
                is_by_name = bool(request and request.coordinator)
                if now - since < (HOLD_S if is_by_name else _TIMEOUT_S):
                    continue
                if is_by_name and not is_standing:
                    reply = HandshakeReply(is_coordinator=False)
            del self._waiting[channel]
            if reply:
                channel.send(reply)
            if request and reply and reply.is_coordinator and not reply.refusal:
                yield request, channel.socket
                continue
            channel.close()
            if request and reply and reply.refusal:
                yield request, reply.refusal

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def _reply_to(self, request: HandshakeRequest, term: int | None) -> HandshakeReply | None:
        if request.coordinator and (request.coordinator != self._node_id or request.term <= self.ended_term):
            return HandshakeReply(is_coordinator=False)
        if term is None or request.term not in (0, term):
            return None
        return HandshakeReply(
            True, "\n".join(differences(self._traits, request.traits, "the job has {}, this node {}"))
        )


def handshake(
    network: Network, address: tuple[str, int], request: HandshakeRequest, timeout_s: float
) -> socket.socket | HandshakeFailure:
    """Connects to the coordinator. Raises RunInUse, NotAdmitted or WithoutTls if this node is refused."""
    try:
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(network.connect(address, timeout_s))
            connection.sendall(frame(request))
            unframer, replies = Unframer(HandshakeReply, MAX_HANDSHAKE_BYTES), []
            while not replies:
                if not (data := connection.recv(MAX_HANDSHAKE_BYTES)):
                    return HandshakeFailure.UNDECIDED
                replies = list(unframer.feed(data))
            if replies[0].refusal:
                raise refusal_error(replies[0].refusal.splitlines())
            if not replies[0].is_coordinator:
                return HandshakeFailure.NOT_COORDINATOR
            cleanup.pop_all()
            return connection
    except (NotAdmitted, WithoutTls):
        raise
    except (Untrusted, ValueError):
        return HandshakeFailure.UNTRUSTED
    except ConnectionRefusedError:
        return HandshakeFailure.REFUSED
    except (ConnectionResetError, BrokenPipeError):
        return HandshakeFailure.UNDECIDED
    except OSError:
        return HandshakeFailure.SILENT
