"""Opens and accepts connections between agents, by mutual TLS.

`ssl` must be given a peer's certificate before the handshake, so both ends first send their names in the
clear. A name is only a hint at which certificate to expect. The server's first encrypted byte is its verdict.
"""

import collections
import contextlib
import io
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable

from ...ops import system
from ...ops.ipc import framing
from ...storage.backends.store import StorageError
from .protocol import MAX_HANDSHAKE_BYTES, HandshakeReply, HandshakeRequest
from .trust import Trust

# The names go in the first message of the releases before TLS, so that those can be told what is wrong.
_USES_TLS = {"TLS": "1.3"}
_TOO_OLD = "Outlast: the job's release needs TLS, and this node's is older"
_ADMITTED, _UNKNOWN = b"+", b"-"
_TIMEOUT_S = 5
_MAX_PENDING = 128
# When that many are pending, the oldest is closed for a new one, once it has had this long.
_LEAST_TIME_S = 0.25


class Untrusted(ConnectionError):
    """The other end has not proved that it is one of the run's agents."""


class WithoutTls(Untrusted):
    """It answers as the releases before TLS do."""


class NotAdmitted(ConnectionError):
    """A trusted agent does not find this node's certificate."""


def connect(trust: Trust, address: tuple[str, int], timeout_s: float) -> socket.socket:
    """Raises OSError. The timeout is for each read and write."""
    with contextlib.ExitStack() as cleanup:
        plain = cleanup.enter_context(socket.create_connection(address, timeout_s))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            framing.send(plain, _introduction(trust))
            reply = framing.receive(plain, HandshakeRequest | HandshakeReply, MAX_HANDSHAKE_BYTES)[0]
            if isinstance(reply, HandshakeReply):
                raise WithoutTls("it does not use TLS")
            if not (context := trust.context_for(reply.name, is_server=False)):
                raise Untrusted("its certificate is not published in the run")
            connection = cleanup.enter_context(context.wrap_socket(plain))
            verdict = connection.recv(1)
        except (ssl.SSLEOFError, ssl.SSLSyscallError, StorageError) as error:
            raise ConnectionResetError(str(error)) from None
        except (ssl.SSLError, ValueError, RecursionError) as error:
            raise Untrusted(str(error)) from None
        if verdict == _UNKNOWN:
            raise NotAdmitted("it does not find this node's certificate")
        if verdict != _ADMITTED:
            raise ConnectionResetError("the other end has closed the connection")
        cleanup.pop_all()
        return connection


class TlsListener:
    """Acts as a listening socket that does not block, and that only trusted agents connect to."""

    def __init__(self, listener: socket.socket, trust: Trust, refused: Callable[[str, str], None]) -> None:
        """`refused` is called with a stranger's address and what was wrong, from any thread."""
        self.port: int = listener.getsockname()[1]
        self._listener, self._trust, self._refused = listener, trust, refused
        self._admitted: collections.deque[socket.socket] = collections.deque()
        self._count = io.FileIO(os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        # Duplicates by which a handshake is cut short, and since when each is pending. Oldest first.
        self._pending: dict[socket.socket, float] = {}
        self._lock = threading.Lock()
        system.start_thread(self._keep_accepting)

    def fileno(self) -> int:
        """It is readable while `accept` has a connection."""
        return self._count.fileno()

    def accept(self) -> tuple[socket.socket, None]:
        os.eventfd_read(self.fileno())
        return self._admitted.popleft(), None

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(BlockingIOError):
            while True:
                self.accept()[0].close()

    def _keep_accepting(self) -> None:
        self._listener.setblocking(False)
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while self._listener.fileno() >= 0:
            has_caller = bool(poller.poll(1000))
            self._end_slow_handshakes(needs_room=has_caller)
            try:
                with contextlib.ExitStack() as cleanup:
                    plain, (host, *_) = self._listener.accept()
                    handle = cleanup.enter_context(plain).dup()
                    cleanup.pop_all()
            except BlockingIOError:
                continue
            except OSError:
                time.sleep(0.05)  # The process may be out of file descriptors for a moment.
                continue
            with self._lock:
                self._pending[handle] = time.monotonic()
            system.start_thread(lambda arguments=(plain, handle, host): self._serve(*arguments))

    def _end_slow_handshakes(self, needs_room: bool) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    return
                oldest, since = next(iter(self._pending.items()))
                is_full = needs_room and len(self._pending) >= _MAX_PENDING
                if time.monotonic() - since > (_LEAST_TIME_S if is_full else _TIMEOUT_S):
                    del self._pending[oldest]
                    with oldest, contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
                    continue
            if not is_full:
                return
            time.sleep(0.01)

    def _serve(self, plain: socket.socket, handle: socket.socket, host: str) -> None:
        connection = None
        try:
            with plain:  # Once it is wrapped, closing it does nothing.
                connection = self._authenticate(plain)
        except (ssl.SSLEOFError, ssl.SSLSyscallError):
            pass
        except ssl.SSLError:
            self._refused(host, "its TLS handshake failed")
        except Untrusted as error:
            self._refused(host, str(error))
        except (ValueError, RecursionError):
            self._refused(host, "it is no agent of Outlast")
        except (OSError, StorageError):
            pass  # Agents probe each other by bare connections, and call again after a failure.
        with self._lock, handle:
            is_in_time = self._pending.pop(handle, None) is not None and self._listener.fileno() >= 0
            if connection and is_in_time:
                self._admitted.append(connection)
                os.eventfd_write(self.fileno(), 1)
            elif connection:
                connection.close()

    def _authenticate(self, plain: socket.socket) -> socket.socket:
        plain.setblocking(True)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller: HandshakeRequest = framing.receive(plain, HandshakeRequest, MAX_HANDSHAKE_BYTES)[0]
        if caller.traits != _USES_TLS:
            framing.send(plain, HandshakeReply(is_coordinator=True, refusal=_TOO_OLD))
            raise Untrusted("it does not use TLS, so it may be an older release of Outlast")
        context = self._trust.context_for(caller.name, is_server=True)
        framing.send(plain, _introduction(self._trust))
        if not context:
            # The verdict is encrypted, so that an agent on a copy of the run can trust it, and exit.
            with (
                contextlib.suppress(OSError),
                self._trust.context_for_strangers().wrap_socket(plain, server_side=True) as stranger,
            ):
                stranger.sendall(_UNKNOWN)
            raise Untrusted("its certificate is not published in the run")
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(context.wrap_socket(plain, server_side=True))
            connection.sendall(_ADMITTED)
            cleanup.pop_all()
        return connection


def _introduction(trust: Trust) -> HandshakeRequest:
    return HandshakeRequest(trust.me.name, "", 0, _USES_TLS)
