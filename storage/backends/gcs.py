"""A run under a gs:// prefix, with Google's Application Default Credentials."""

import functools
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

# Not gcsfs.GCSFileSystem, which asks for the bucket's type over gRPC, and needs a permission for that.
from gcsfs.core import GCSFileSystem

from .bucket import BASE_TIMEOUT_S, BucketStore, Metadata, Page, receive, upload_timeout_s
from .clients import Clients
from .gcs_errors import GcsFailure, ResponseError
from .store import Buffer, Sink

_OBJECT = "b/{}/o/{}"


class GcsStore(BucketStore):
    write_gap_s = 1

    def __init__(self, bucket: str, prefix: str) -> None:
        super().__init__(f"gs://{bucket}", bucket, prefix)
        self._clients = Clients(_new_client)

    def _get(self, name: str, limit: int, sink: Sink) -> None:
        read_body = functools.partial(receive, limit=limit, sink=sink, on_progress=self.on_progress)
        how = {"headers": {"Range": f"bytes=0-{limit - 1}"}, "read_body": read_body}
        self._clients.get().call("GET", _OBJECT, self._bucket, name, alt="media", **how)

    def _get_metadata(self, name: str) -> Metadata:
        return self._clients.get().call("GET", _OBJECT, self._bucket, name, json_out=True).get("metadata", {})

    def _put(self, name: str, data: Buffer, **options: Any) -> None:
        # One request for each file, so no resumable upload is left behind.
        self._clients.get().pipe_file(f"{self._bucket}/{name}", bytes(data), chunksize=sys.maxsize, **options)

    def _put_if_absent(self, name: str, data: bytes, metadata: Metadata) -> None:
        self._put(name, data, mode="create", metadata=metadata)

    def _list(self, prefix: str, token: str | None) -> Page:
        # Not find(), which takes a missing bucket for an empty one.
        query = {"prefix": prefix, "pageToken": token, "fields": "items(name,size),nextPageToken"}
        page = self._clients.get().call("GET", "b/{}/o", self._bucket, json_out=True, **query)
        return {item["name"]: int(item["size"]) for item in page.get("items", ())}, page.get("nextPageToken")

    def _delete(self, name: str) -> None:
        self._clients.get().call("DELETE", _OBJECT, self._bucket, name)

    def _failure_of(self, error: Exception) -> GcsFailure:
        return GcsFailure(error)

    def _renew_credentials(self) -> None:
        self._clients.renew()


class _SingleTryFileSystem(GCSFileSystem):
    """gcsfs's own request retries for half a minute, logs tracebacks, and drops the status of an error."""

    async def _request(  # pyright: ignore[reportIncompatibleVariableOverride]
        self,
        method: str,
        path: str,
        *names: str,
        headers: dict[str, str] | None = None,
        data: Any = None,
        read_body: Callable[[Any], Awaitable[None]] | None = None,
        **query: str | None,
    ) -> tuple[int, Any, Any, Any]:
        if data is None:
            timeout = aiohttp.ClientTimeout(connect=BASE_TIMEOUT_S, sock_read=BASE_TIMEOUT_S)
        else:
            # Older versions of gcsfs wrap the body in a BytesIO.
            size = len(data if isinstance(data, bytes) else data.getbuffer())
            timeout = aiohttp.ClientTimeout(total=upload_timeout_s(size))
        session = await self._set_session()
        async with session.request(
            method,
            self._format_path(path, names),
            params=self._get_params(query),
            headers=self._get_headers(headers),
            data=data,
            timeout=timeout,
        ) as reply:
            if reply.status >= 300:
                raise ResponseError(reply.status, await reply.text(errors="replace"))
            body = await (read_body(reply.content.read) if read_body else reply.read())
            return reply.status, reply.headers, reply.request_info, body


def _new_client() -> GCSFileSystem:
    is_emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
    # Left to choose, gcsfs would go on anonymously after a failed look-up.
    is_anonymous = is_emulated and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    return _SingleTryFileSystem(
        token="anon" if is_anonymous else "google_default",
        access="read_write",
        session_kwargs={"trust_env": True},  # For HTTPS_PROXY, which the other clients obey too.
        use_listings_cache=False,
        skip_instance_cache=True,
    )
