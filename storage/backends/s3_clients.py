"""The S3 clients of one store. A client looks for credentials only once, so new ones need a new client."""

import functools
import math
import os
import threading
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore.loaders import Loader, create_loader

from ...ops import system
from .store import STREAMS

# A heartbeat must not queue behind an upload and a prune.
_CONNECTIONS = 2 * STREAMS + 8
# A new client is slow to make, and may ask a credential server.
_RENEWAL_GAP_S = 1


class Clients:
    def __init__(self) -> None:
        self._made: dict[bool, Any] = {}
        self._renewed_at = -math.inf
        self._lock = threading.Lock()

    def get(self, signs_bodies: bool = True) -> Any:
        with self._lock:
            if signs_bodies not in self._made:
                self._made[signs_bodies] = _file_system(signs_bodies)
            return self._made[signs_bodies]

    def renew(self) -> None:
        """Later requests look for credentials again. An old client closes once nothing uses it."""
        with self._lock:
            if system.now() - self._renewed_at >= _RENEWAL_GAP_S:
                self._made, self._renewed_at = {}, system.now()


def _file_system(signs_bodies: bool) -> Any:
    """The client connects on its first call."""
    fs: Any = s3fs.S3FileSystem(
        use_listings_cache=False,
        skip_instance_cache=True,
        max_concurrency=1,
        config_kwargs={
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": _CONNECTIONS,
            # Files carry our own hashes, and some stores refuse botocore's checksum headers.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **({} if signs_bodies else {"s3": {"payload_signing_enabled": False}}),
        },
    )
    # One try. The store makes the others, for more kinds of error and with jitter.
    fs.retries = 1
    fs.session = AioSession(**fs.kwargs)
    fs.session.register_component("data_loader", _loader())
    return fs


@functools.cache
def _loader() -> Loader:
    """Shared, because reading the description of S3's API is most of a new client's time and memory."""
    return create_loader(os.environ.get("AWS_DATA_PATH"))
