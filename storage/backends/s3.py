"""A run under an s3:// prefix. The endpoint and credentials come from the usual AWS settings."""

import base64
import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import s3fs
from botocore import exceptions as boto

from ...ops.redaction import redact
from .store import MAX_READ_BYTES, StorageError, Store

_BASE_TIMEOUT_S = 15
_READ_TIMEOUT_S = 300
_SLOWEST_BYTES_PER_S = 256 * 1024
# Checkpoint files are far smaller than this, so each is one PUT and no multipart upload is left behind.
_SINGLE_PUT_BYTES = 2 * 1024**3
_LEAST_UNSIGNED_BYTES = 1024**2

_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_TRANSIENT_CODES = ("RequestTimeout", "ExpiredToken")
_CREDENTIAL_ADVICE = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the node's role."
_PERMISSIONS = {"ListObjectsV2": "ListBucket"}


class S3Store(Store):
    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")
        self._fs = _file_system()
        # Signing a body makes both ends compute a SHA-256. A CRC is cheaper, and also detects corruption.
        self._unsigned = _file_system(s3={"payload_signing_enabled": False})
        self._takes_crc = True

    def read(self, key: str, max_bytes: int = MAX_READ_BYTES) -> bytes | None:
        with self._explained("read", "GetObject", expected=("NoSuchKey",)):
            try:
                return self._fs.cat_file(self._path(key), start=0, end=max_bytes + 1, timeout=_READ_TIMEOUT_S)
            except OSError as error:
                if _code(_client_error(error) or error) != "InvalidRange":
                    raise
                return b""  # An empty object has no first byte.
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._explained("write to", "PutObject"):
            self._put(key, data, "overwrite")

    def create(self, key: str, data: bytes) -> bool:
        with self._explained("write to", "PutObject", expected=("PreconditionFailed",)):
            self._put(key, data, "create")
            return True
        return False

    def keys(self, folder: str) -> list[str]:
        return sorted(self.sizes(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        # Not ls(), which tries the parent folder when this one is empty, and that may be forbidden.
        request = {"Bucket": self._bucket, "Prefix": f"{self._prefix}{folder}/"}
        found: dict[str, int] = {}
        with self._explained("list", "ListObjectsV2"):
            while True:
                page = self._fs.call_s3("list_objects_v2", timeout=_BASE_TIMEOUT_S, **request)
                for item in page.get("Contents", ()):
                    found[item["Key"].removeprefix(self._prefix)] = item["Size"]
                if not page.get("IsTruncated"):
                    break
                request["ContinuationToken"] = page["NextContinuationToken"]
        return found

    def delete(self, key: str) -> None:
        with self._explained("delete from", "DeleteObject", expected=("NoSuchKey",)):
            self._fs.rm_file(self._path(key), timeout=_BASE_TIMEOUT_S)

    def _path(self, key: str) -> str:
        return f"{self._bucket}/{self._prefix}{key}"

    def _put(self, key: str, data: bytes, mode: str) -> None:
        # botocore's read timeout does not limit a PUT to a frozen server.
        timeout = _BASE_TIMEOUT_S + len(data) / _SLOWEST_BYTES_PER_S
        how = {"mode": mode, "chunksize": _SINGLE_PUT_BYTES, "timeout": timeout}
        tries_crc = self._takes_crc and len(data) >= _LEAST_UNSIGNED_BYTES
        if tries_crc:
            try:
                return self._unsigned.pipe_file(self._path(key), data, ChecksumCRC32=_crc_of(data), **how)
            except OSError as error:
                cause = _client_error(error)
                if _status(cause) not in (400, 403, 501) or _code(cause or error) in _TRANSIENT_CODES:
                    raise
        self._fs.pipe_file(self._path(key), data, **how)
        # If only the signed PUT worked, the store rejects the CRC header or requires signed bodies.
        self._takes_crc &= not tries_crc

    @contextlib.contextmanager
    def _explained(self, verb: str, operation: str, expected: tuple[str, ...] = ()) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # botocore, aiohttp and s3fs share no base class.
            cause = _client_error(error) or error
            if _code(cause) not in expected:
                reason, refused = self._diagnose(cause, operation)
                raise StorageError(redact(f"cannot {verb} {self.url}: {reason}"), refused=refused) from None

    def _diagnose(self, error: BaseException, operation: str) -> tuple[str, bool]:
        code = _code(error)
        if code == "AccessDenied":
            permission = _PERMISSIONS.get(operation, operation)
            return f"access denied on {operation}.\nGrant s3:{permission} on this prefix.", True
        if code in _BAD_CREDENTIALS:
            return f"access denied, the credentials were refused ({code}).\n{_CREDENTIAL_ADVICE}", True
        if code == "NoSuchBucket":
            return f"the bucket {self._bucket} does not exist.\nCreate it, or correct the URL.", True
        if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError | boto.ProfileNotFound):
            return f"no usable credentials ({error}).\n{_CREDENTIAL_ADVICE}", True
        if isinstance(error, boto.ClientError):
            return str(error), _status(error) in (400, 401, 403, 404, 405, 501, 507)
        detail = str(error).rstrip(".") or "no answer in time"
        return f"{detail}.\nCheck the network and AWS_ENDPOINT_URL.", isinstance(error, ValueError)


def _file_system(**config: Any) -> Any:
    """The client connects on its first call."""
    fs: Any = s3fs.S3FileSystem(
        use_listings_cache=False,
        skip_instance_cache=True,
        max_concurrency=1,
        config_kwargs={
            "retries": {"total_max_attempts": 1},
            # Files carry our own hashes, and some stores refuse botocore's checksum headers.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **config,
        },
    )
    # Few retries here, because callers retry with their own limits and report the outage meanwhile.
    fs.retries = 2
    return fs


def _crc_of(data: bytes) -> str:
    return base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()


def _status(error: boto.ClientError | None) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500) if error else 500


def _client_error(error: BaseException | None) -> boto.ClientError | None:
    while error and not isinstance(error, boto.ClientError):
        error = error.__cause__ or error.__context__
    return error


def _code(error: BaseException) -> str | None:
    return error.response.get("Error", {}).get("Code") if isinstance(error, boto.ClientError) else None
