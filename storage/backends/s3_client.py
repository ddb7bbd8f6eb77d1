"""Makes an s3fs client that sends each request once."""

import os
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore.loaders import create_loader

from .store import STREAMS

# A heartbeat must not queue behind an upload and a prune.
_CONNECTIONS = 2 * STREAMS + 8
# Reading the description of S3's API is most of a new client's time and memory. Forked ranks share it.
_LOADER = create_loader(os.environ.get("AWS_DATA_PATH"))
_LOADER.load_data_with_path("endpoints")
_LOADER.load_service_model("s3", "service-2", api_version=None)
_LOADER.load_service_model("s3", "endpoint-rule-set-1", api_version=None)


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
    fs.session.register_component("data_loader", _LOADER)
    return fs
