"""Makes an s3fs client that sends each request once."""

import functools
import os
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore.loaders import Loader, create_loader

from .store import STREAMS

# A heartbeat must not queue behind an upload and a prune.
_CONNECTIONS = 2 * STREAMS + 8


def new_client(signs_bodies: bool = True) -> Any:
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
