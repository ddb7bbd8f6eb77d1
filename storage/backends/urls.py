"""Parses a run's URL and opens its store."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from ...ops.errors import UsageError
from ...ops.redaction import redact
from .local import LocalStore
from .store import Store

# S3 allows 1024 bytes in a key, and ours need room after the prefix.
MAX_URL_BYTES = 900


def default_url(script: str) -> str:
    return f"outlast-runs/{Path(script).name.removesuffix('.py')}"


def open_store(url: str | os.PathLike[str]) -> Store:
    url = os.fspath(url).strip()
    if not url:
        raise UsageError("the run URL is empty.\nName a folder, or s3://bucket/prefix.")
    if len(os.fsencode(url)) > MAX_URL_BYTES:
        raise UsageError(f"the run URL is longer than {MAX_URL_BYTES} bytes.")
    if not url.isprintable():
        raise _bad(url, "it has a control character")
    scheme, separator, rest = url.partition("://")
    if not separator:
        if re.match(r"(s3a?|gs|https?|file):|s3//", url, re.I):
            raise _bad(url, "its scheme must be followed by ://")
        return _folder(url)
    match scheme.lower():
        case "file":
            return _folder(unquote(re.sub("^localhost/", "/", rest)))
        case "s3" | "s3a":
            return _bucket(url, rest)
    raise _bad(url, f"the scheme {scheme!r} is not supported")


def _folder(path: str) -> Store:
    return LocalStore(Path(os.path.abspath(os.path.expanduser(path))))


def _bucket(url: str, rest: str) -> Store:
    bucket, *parts = rest.split("/")
    if "@" in bucket or ":" in bucket or "?" in rest:
        # The message omits the URL, because a secret key can hold characters that defeat redaction.
        raise UsageError(
            "the run URL must not hold credentials, a port or a query.\n"
            "Write s3://bucket/prefix, and set AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{1,254}", bucket, re.ASCII):
        raise _bad(url, f"{bucket!r} is not a bucket name")
    if {".", ".."} & set(parts):
        raise _bad(url, "its prefix has . or .. in it")
    from .s3 import S3Store  # Slow to import, and a local run has no use for it.

    return S3Store(bucket, "/".join(filter(None, parts)))


def _bad(url: str, reason: str) -> UsageError:
    return UsageError(
        f"cannot use the run URL {redact(url)!r}: {reason}.\nName a folder, or s3://bucket/prefix."
    )
