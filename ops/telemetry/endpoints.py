"""Serves /metrics, /healthz and /readyz from its own threads, so that they answer during a hang."""

import contextlib
import errno
import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from ..errors import UsageError

DEFAULT_PORT = 9477


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        reason = "the port is taken" if error.errno == errno.EADDRINUSE else error.strerror
        raise UsageError(
            f"cannot listen on {host}:{port}: {reason}.\nChoose another with {flag}, or 0 for any free port."
        ) from None


def listen_for_scrapes(host: str, port: int | None) -> socket.socket:
    """If `port` is None, uses the default port, or any free one if that is taken."""
    if port is None:
        with contextlib.suppress(UsageError):
            return listen(host, DEFAULT_PORT, "--metrics-port")
    return listen(host, port or 0, "--metrics-port")


def serve(
    listener: socket.socket, registry: CollectorRegistry, checks: dict[str, Callable[[], bool]]
) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0].rstrip("/")
            status, content_type, body = HTTPStatus.OK, "text/plain; charset=utf-8", b"ok\n"
            if path == "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                body = encode(registry)
            elif path not in checks:
                status, body = HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"
            elif not checks[path]():
                status, body = HTTPStatus.SERVICE_UNAVAILABLE, b"not ok\n"
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    # Not HTTPServer, which looks up the host's name and so can wait on DNS.
    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True

        def handle_error(self, request: Any, client_address: Any) -> None:
            pass  # A scraper that hangs up is not worth a traceback.

    server = Server(listener.getsockname()[:2], Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, name="outlast-http", daemon=True).start()
