"""A run under an s3:// prefix. The endpoint and credentials come from the usual AWS settings."""

import base64
import functools
import io
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from fsspec.asyn import sync

from ...ops import system
from ...ops.backoff import Backoff
from ...ops.redaction import redact
from .s3_clients import Clients
from .s3_errors import Failure, Kind
from .spacing import WriteSpacing
from .store import MAX_READ_BYTES, StorageError, Store

T = TypeVar("T")

_BASE_TIMEOUT_S = 15
_SLOWEST_BYTES_PER_S = 256 * 1024
_LEAST_UNSIGNED_BYTES = 1024**2
_CHUNK_BYTES = 1024**2
_TOO_MANY_REQUESTS = 429

# Few tries and quick ones, because callers retry with their own limits and report the outage meanwhile.
_TRIES = 4
_TRIES_WITHIN_S = 5
_BACKOFF = Backoff(0.2, 1)

_OUTAGES = (Kind.PASSING, Kind.GARBLED, Kind.NO_ANSWER)
_CREDENTIALS = (Kind.NO_CREDENTIALS, Kind.WRONG_CREDENTIALS)
_VERBS = {
    "GetObject": "read",
    "PutObject": "write to",
    "ListObjectsV2": "list",
    "DeleteObject": "delete from",
}


class S3Store(Store):
    # The limit of Cloudflare R2 and of Google Cloud Storage.
    write_gap_s = 1

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")
        self._clients = Clients()
        self._spacing = WriteSpacing(self.write_gap_s)
        self._takes_crc = True
        self._is_in_outage = False

    def read(self, key: str, max_bytes: int = MAX_READ_BYTES) -> bytes | None:
        # An empty object has no first byte, so its range is invalid.
        expected = {"NoSuchKey": None, "InvalidRange": b""}
        return self._request("GetObject", lambda: self._get(key, max_bytes), expected)

    def write(self, key: str, data: bytes) -> None:
        self._change("PutObject", key, lambda: self._put(key, data))

    def create(self, key: str, data: bytes) -> bool:
        mark = {"outlast-write": system.unique_id()}

        def put() -> bool:
            self._put(key, data, IfNoneMatch="*", Metadata=mark)
            return True

        def has_our_mark() -> bool:
            # Not HEAD, whose errors have no code.
            client = self._clients.get()
            reply = client.call_s3("get_object", timeout=_BASE_TIMEOUT_S, **self._object(key))
            sync(client.loop, self._receive, reply["Body"], 1)
            return {name.lower(): value for name, value in reply.get("Metadata", {}).items()} == mark

        has_won = self._change("PutObject", key, put, {"PreconditionFailed": False})
        # The winner may be a try of ours whose reply was lost. aiohttp repeats such a request unasked.
        return has_won or self._request("GetObject", has_our_mark, {"NoSuchKey": False})

    def keys(self, folder: str) -> list[str]:
        return sorted(self.sizes(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        # Not ls(), which tries the parent folder when this one is empty, and that may be forbidden.
        request = {"Bucket": self._bucket, "Prefix": f"{self._prefix}{folder}/", "timeout": _BASE_TIMEOUT_S}
        found: dict[str, int] = {}
        while True:
            page = self._request(
                "ListObjectsV2", lambda: self._clients.get().call_s3("list_objects_v2", **request)
            )
            for item in page.get("Contents", ()):
                found[item["Key"].removeprefix(self._prefix)] = item["Size"]
            if not page.get("IsTruncated"):
                return found
            request["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, key: str) -> None:
        def send() -> None:
            self._clients.get().call_s3("delete_object", timeout=_BASE_TIMEOUT_S, **self._object(key))

        self._change("DeleteObject", key, send, {"NoSuchKey": None})

    def _object(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}{key}"}

    def _get(self, key: str, max_bytes: int) -> bytes:
        client, request = self._clients.get(), self._object(key) | {"Range": f"bytes=0-{max_bytes}"}
        body = client.call_s3("get_object", timeout=_BASE_TIMEOUT_S, **request)["Body"]
        # No limit on the whole, so that a slow link works. botocore's read timeout ends a silence.
        data: Any = sync(client.loop, self._receive, body, max_bytes + 1)
        return data

    async def _receive(self, body: Any, limit: int) -> bytes:
        data = io.BytesIO()
        try:
            while data.tell() < limit and (chunk := await body.read(min(_CHUNK_BYTES, limit - data.tell()))):
                data.write(chunk)
                self.on_progress()
        finally:
            body.close()
        return data.getvalue()

    def _put(self, key: str, data: bytes, **headers: Any) -> None:
        # botocore's read timeout does not limit a PUT to a frozen server.
        timeout = _BASE_TIMEOUT_S + len(data) / _SLOWEST_BYTES_PER_S

        def send(client: Any, **more: str) -> None:
            # One PUT for each file, so no multipart upload is left behind.
            request = self._object(key) | headers | more
            reply = client.call_s3("put_object", Body=data, timeout=timeout, **request)
            self.keeps_versions = reply.get("VersionId", "null") not in ("", "null")

        # Signing a body makes both ends compute a SHA-256. A CRC is cheaper, and also detects corruption.
        tries_crc = self._takes_crc and len(data) >= _LEAST_UNSIGNED_BYTES
        if tries_crc:
            try:
                return send(self._clients.get(signs_bodies=False), ChecksumCRC32=_crc_of(data))
            except OSError as error:
                if not _may_need_signing(Failure(error)):
                    raise
        send(self._clients.get())
        # If only the signed PUT worked, the store rejects the CRC header or requires signed bodies.
        self._takes_crc &= not tries_crc

    def _change(
        self, operation: str, key: str, send: Callable[[], T], expected: dict[str, T] | None = None
    ) -> T:
        return self._request(operation, functools.partial(self._spaced, key, send), expected)

    def _spaced(self, key: str, send: Callable[[], T]) -> T:
        self._spacing.wait_for_turn(key)
        was_throttled = False
        try:
            return send()
        except OSError as error:
            was_throttled = Failure(error).status == _TOO_MANY_REQUESTS
            raise
        finally:
            self._spacing.note_write(key, was_throttled)

    def _request(self, operation: str, send: Callable[[], T], expected: dict[str, T] | None = None) -> T:
        """`expected` gives the result for each error code that is no failure."""
        started, tries, expected = system.now(), 0, expected or {}
        while True:
            tries += 1
            try:
                result = send()
                break
            except Exception as error:  # botocore, aiohttp and s3fs share no base class.
                failure = Failure(error)
            if failure.code in expected:
                result = expected[failure.code]
                break
            # A revoked key may be denied access, and not be called invalid.
            if failure.kind in (*_CREDENTIALS, Kind.DENIED):
                self._clients.renew()
            if not self._is_worth_repeating(failure, tries, system.now() - started):
                self._is_in_outage = failure.kind in _OUTAGES
                raise self._error(failure, operation)
            system.sleep(_BACKOFF.delay_s(tries))
        self.is_proven, self._is_in_outage = True, False
        return result

    def _is_worth_repeating(self, failure: Failure, tries: int, elapsed_s: float) -> bool:
        if failure.kind is Kind.REFUSED or tries >= _TRIES:
            return False
        # In a known outage, callers need each failure at once, to judge whether this node is cut off.
        return failure.kind not in _OUTAGES or (elapsed_s < _TRIES_WITHIN_S and not self._is_in_outage)

    def _error(self, failure: Failure, operation: str) -> StorageError:
        # Credentials that have worked are being rotated, and the new ones have yet to arrive.
        is_outage = failure.kind in _OUTAGES or (failure.kind in _CREDENTIALS and self.is_proven)
        return StorageError(
            redact(f"cannot {_VERBS[operation]} {self.url}: {failure.explain(self._bucket, operation)}"),
            refused=not is_outage,
            is_ambiguous=failure.kind in (Kind.NO_ANSWER, Kind.NO_CREDENTIALS) and not self.is_proven,
        )


def _may_need_signing(failure: Failure) -> bool:
    is_about_body = failure.kind in (Kind.REFUSED, Kind.DENIED, Kind.GARBLED)
    return failure.status in (400, 403, 501) and (is_about_body or failure.code == "SignatureDoesNotMatch")


def _crc_of(data: bytes) -> str:
    return base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()
