"""A run under an s3:// prefix. The endpoint and credentials come from the usual AWS settings."""

import base64
import contextlib
import io
import zlib
from typing import Any

from fsspec.asyn import sync

from .bucket import BASE_TIMEOUT_S, BucketStore, Metadata, Page, receive, upload_timeout_s
from .clients import Clients
from .failure import Kind
from .s3_client import new_client
from .s3_errors import S3Failure
from .store import Buffer, Sink

_LEAST_UNSIGNED_BYTES = 1024**2


class S3Store(BucketStore):
    # The limit of Cloudflare R2 and of Google Cloud Storage.
    write_gap_s = 1

    def __init__(self, bucket: str, prefix: str) -> None:
        super().__init__(f"s3://{bucket}", bucket, prefix)
        self._clients = Clients(new_client)
        self._takes_crc = True

    def _get(self, name: str, limit: int, sink: Sink) -> None:
        self._download(name, limit, sink, Range=f"bytes=0-{limit - 1}")

    def _get_metadata(self, name: str) -> Metadata:
        # Not HEAD, whose errors have no code.
        return self._download(name, 1, io.BytesIO())

    def _put(self, name: str, data: Buffer, **headers: Any) -> None:
        def send(client: Any, **more: str) -> None:
            # One PUT for each file, so no multipart upload is left behind.
            request = {"Bucket": self._bucket, "Key": name} | headers | more
            body = _BufferFile(data) if isinstance(data, memoryview) else data
            reply = client.call_s3("put_object", Body=body, timeout=upload_timeout_s(len(data)), **request)
            self.keeps_versions = reply.get("VersionId", "null") not in ("", "null")

        # Signing a body makes both ends compute a SHA-256. A CRC is cheaper, and also detects corruption.
        tries_crc = self._takes_crc and len(data) >= _LEAST_UNSIGNED_BYTES
        if tries_crc:
            try:
                return send(self._clients.get(signs_bodies=False), ChecksumCRC32=_crc_of(data))
            except OSError as error:
                if not _may_need_signing(S3Failure(error)):
                    raise
        send(self._clients.get())
        # If only the signed PUT worked, the store rejects the CRC header or requires signed bodies.
        self._takes_crc &= not tries_crc

    def _put_if_absent(self, name: str, data: bytes, metadata: Metadata) -> None:
        self._put(name, data, IfNoneMatch="*", Metadata=metadata)

    def _list(self, prefix: str, token: str | None) -> Page:
        # Not ls(), which tries the parent folder when this one is empty, and that may be forbidden.
        page = self._call("list_objects_v2", Prefix=prefix, **({"ContinuationToken": token} if token else {}))
        sizes = {item["Key"]: item["Size"] for item in page.get("Contents", ())}
        return sizes, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def _delete(self, name: str) -> None:
        self._call("delete_object", Key=name)

    def _failure_of(self, error: Exception) -> S3Failure:
        return S3Failure(error)

    def _renew_credentials(self) -> None:
        self._clients.renew()

    def _call(self, method: str, **request: str) -> Any:
        return self._clients.get().call_s3(method, timeout=BASE_TIMEOUT_S, Bucket=self._bucket, **request)

    def _download(self, name: str, limit: int, sink: Sink, **headers: str) -> Metadata:
        # Held until the body is in, because a client that has been replaced closes once nothing uses it.
        client = self._clients.get()
        reply = client.call_s3("get_object", timeout=BASE_TIMEOUT_S, Bucket=self._bucket, Key=name, **headers)

        async def read_body() -> None:
            with contextlib.closing(reply["Body"]) as body:
                await receive(body.read, limit, sink, self.on_progress)

        sync(client.loop, read_body)
        return reply.get("Metadata", {})


class _BufferFile(io.RawIOBase):
    """botocore takes no memoryview, and BytesIO would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._position :][: None if size < 0 else size]
        self._position += len(chunk)
        return bytes(chunk)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _may_need_signing(failure: S3Failure) -> bool:
    is_about_body = failure.kind in (Kind.REFUSED, Kind.DENIED, Kind.GARBLED)
    return failure.status in (400, 403, 501) and (is_about_body or failure.code == "SignatureDoesNotMatch")


def _crc_of(data: Buffer) -> str:
    return base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()
