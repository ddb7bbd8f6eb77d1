"""A proxy between one node and its store, to see its requests, and to hold back or fail some."""

import contextlib
import json
import math
import re
import socket
import threading
import time
from typing import NamedTuple

BUSY, RESET, LOST_REPLY = MISHAPS = ("busy", "reset", "lost reply")
# The reply breaks off one byte before its end.
CUT_SHORT = "cut short"


class Answer(NamedTuple):
    """A mishap: this error is the reply, and the store never sees the request."""

    status: int
    code: str = ""
    message: str = "injected"

    def body(self):
        return self.code and f"<Error><Code>{self.code}</Code><Message>{self.message}</Message></Error>"

    def encode(self):
        body = self.body()
        head = f"HTTP/1.1 {self.status} Error\r\nContent-Length: {len(body)}\r\nConnection: close"
        return f"{head}{self.more_headers()}\r\n\r\n{body}".encode()

    def more_headers(self):
        return ""


# aiohttp's error for it quotes the request's whole URL.
NOT_HTTP = Answer("nonsense")


class AzureAnswer(Answer):
    def more_headers(self):
        return self.code and f"\r\nContent-Type: application/xml\r\nx-ms-error-code: {self.code}"


class GoogleAnswer(Answer):
    def body(self):
        error = {"code": self.status, "message": self.message, "errors": [{"reason": self.code}]}
        return self.code and json.dumps({"error": error})


class Slow(NamedTuple):
    """A mishap: the reply trickles in."""

    bytes_per_s: float


class Fault:
    """For `on_request`: gives the mishap to requests that match, `times` times or for `seconds`."""

    def __init__(self, pattern, mishap, times=math.inf, seconds=math.inf, after=0):
        self.fired, self._first_at, self._lock = 0, None, threading.Lock()
        self._pattern, self._mishap = pattern, mishap
        self._times, self._seconds, self._to_pass = times, seconds, after

    def __call__(self, method, path):
        if not re.search(self._pattern, f"{method} {path}"):
            return None
        with self._lock:
            self._to_pass -= 1
            if self._to_pass >= 0:
                return None
            self._first_at = self._first_at or time.monotonic()
            if self.fired >= self._times or time.monotonic() - self._first_at > self._seconds:
                return None
            self.fired += 1
            return self._mishap


class OneWriteASecond:
    """For `on_request`: the limit that some stores have for each key."""

    def __init__(self):
        self.refused, self._written_at = [], {}

    def __call__(self, method, path):
        if method not in ("PUT", "DELETE"):
            return None
        if time.monotonic() - self._written_at.get(path, -math.inf) < 1:
            self.refused.append(path)
            return Answer(429, "TooManyRequests")
        self._written_at[path] = time.monotonic()
        return None


class Relay:
    def __init__(self, endpoint, address="127.0.0.1"):
        host, port = endpoint.removeprefix("http://").split(":")
        self._target, self._listener = (host, int(port)), socket.create_server((address, 0))
        self.endpoint = f"http://{address}:{self._listener.getsockname()[1]}"
        self.requests = []
        # Called with each request's method and path, before it is passed on. It may return a mishap.
        self.on_request = lambda method, path: None
        # The answer to requests that are signed with each of these access keys, and those requests.
        self.revoked, self.with_revoked_key = {}, []
        threading.Thread(target=self._accept, daemon=True).start()

    def inject(self, *arguments, **options):
        self.on_request = Fault(*arguments, **options)
        return self.on_request

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                mishaps = [None]  # The last is that of the connection's current request.
                for work, *ends in ((self._pass_requests, client, server), (_pass_replies, server, client)):
                    threading.Thread(target=_until_closed, args=(work, *ends, mishaps), daemon=True).start()

    def _pass_requests(self, client, server, mishaps):
        while data := client.recv(1 << 16):
            if request := re.match(rb"(GET|PUT|POST|DELETE|HEAD) (\S+) HTTP/1.1\r\n", data):
                self.requests.append(seen := (request[1].decode(), request[2].decode()))
                mishap = self.on_request(*seen)
                if (key := re.search(rb"Credential=([^/]+)", data)) and key[1].decode() in self.revoked:
                    self.with_revoked_key.append(seen)
                    mishap = self.revoked[key[1].decode()]
                mishap = mishaps[-1] = Answer(503) if mishap == BUSY else mishap
                if isinstance(mishap, Answer):
                    client.sendall(mishap.encode())
                    # Closing with a body unread would reset the connection, and lose the answer.
                    while client.recv(1 << 16):
                        pass
                    return
                if mishap == RESET:
                    return
            server.sendall(data)


def _pass_replies(server, client, mishaps):
    left = 0
    while data := server.recv(1 << 16):
        mishap, is_head = mishaps[-1], re.match(rb"HTTP/1.1 [2-5]", data)
        if mishap == LOST_REPLY and is_head:
            return
        if mishap == CUT_SHORT:
            if is_head:
                left = data.index(b"\r\n\r\n") + 4 + int(re.search(rb"(?i)Content-Length: (\d+)", data)[1])
            if (left := left - len(data)) == 0:
                return client.sendall(data[:-1])
        if isinstance(mishap, Slow):
            for start in range(0, len(data), step := int(mishap.bytes_per_s / 20)):
                client.sendall(data[start : start + step])
                time.sleep(0.05)
        else:
            client.sendall(data)


def _until_closed(work, source, target, mishaps):
    with contextlib.suppress(OSError):
        work(source, target, mishaps)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
    source.close()
