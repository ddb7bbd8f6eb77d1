"""A proxy between one node and MinIO, to see its requests, and to hold back or fail some."""

import contextlib
import re
import socket
import threading

BUSY, RESET, LOST_REPLY = MISHAPS = ("busy", "reset", "lost reply")
_BUSY_REPLY = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Relay:
    def __init__(self, endpoint):
        host, port = endpoint.removeprefix("http://").split(":")
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.requests = []
        # Called with each request's method and path, before it is passed on. It may return a mishap.
        self.on_request = lambda method, path: None
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                loses_reply = threading.Event()
                for ends in ((client, server, loses_reply), (server, client, loses_reply)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, loses_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if request := re.match(rb"(GET|PUT|POST|DELETE|HEAD) (\S+) HTTP/1.1\r\n", data):
                    self.requests.append(seen := (request[1].decode(), request[2].decode()))
                    mishap = self.on_request(*seen)
                    if mishap == BUSY:
                        source.sendall(_BUSY_REPLY)
                    if mishap in (BUSY, RESET):
                        break
                    if mishap == LOST_REPLY:
                        loses_reply.set()
                elif loses_reply.is_set() and re.match(rb"HTTP/1.1 [2-5]", data):
                    break
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)
        source.close()
