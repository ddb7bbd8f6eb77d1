"""What the store can do: a checkpoint's files by bare HTTP, with no signature, checksum or copy of a body."""

import contextlib
import http.client
import os
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import botocore.session
import numpy as np

from outlast.ops.background import for_each
from outlast.storage import Journal, open_store

from .scripts.free_memory import touch_free_memory

_STREAMS = (2, 4, 8)


def plain_times(url: str) -> tuple[float, float]:
    """Seconds to download the run's last checkpoint to new memory, and to upload it, on the best streams."""
    store, (bucket, _, prefix) = open_store(url), url.removeprefix("s3://").partition("/")
    record = Journal(store).read()
    assert record
    sizes = store.sizes(record.checkpoints[-1].folder)
    client = botocore.session.get_session().create_client("s3")
    files: dict[str, np.ndarray] = {}

    def request(method: str, key: str, body: memoryview | None = None) -> http.client.HTTPResponse:
        names = {"Bucket": bucket, "Key": f"{prefix}/{key}"}
        target = urlsplit(client.generate_presigned_url(f"{method.lower()}_object", names))
        connection = http.client.HTTPConnection(urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc)
        connection.request(method, f"{target.path}?{target.query}", body, {"Connection": "close"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response

    def download(key: str) -> None:
        files[key] = np.empty(sizes[key], np.uint8)
        with contextlib.closing(request("GET", key)) as response:
            assert response.readinto(files[key].data) == sizes[key]

    def upload(key: str) -> None:
        request("PUT", f"plain/{key}", files[key].data).close()

    def timed(call: Callable[[str], None], streams: int) -> float:
        touch_free_memory()
        started = time.monotonic()
        for_each(call, sizes, streams)
        return time.monotonic() - started

    times = []
    for streams in _STREAMS:
        files.clear()
        times.append((timed(download, streams), timed(upload, streams)))
        store.delete_folder("plain")
    return min(down for down, _ in times), min(up for _, up in times)
