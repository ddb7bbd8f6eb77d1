"""Parses a run's URL and opens its store."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from ...ops.errors import UsageError
from ...ops.redaction import redact
from .local import LocalStore
from .store import Store

# S3 allows 1024 bytes in a key, and ours need room after the prefix.
MAX_URL_BYTES = 900
_ADVICE = "Name a folder, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix."
_BUCKET = r"[A-Za-z0-9][\w.-]{1,254}"
_CONTAINER = r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]"
# Only Azure's own hosts, because the credentials are sent there.
_AZURE_ACCOUNT = re.compile(r"([^/@]*)@([a-z0-9]{3,24})\.(?:dfs|blob)\.core\.windows\.net(/.*|)")


def default_url(script: str) -> str:
    return f"outlast-runs/{Path(script).name.removesuffix('.py')}"


def open_store(url: str | os.PathLike[str]) -> Store:
    url = os.fspath(url).strip()
    if not url:
        raise UsageError(f"the run URL is empty.\n{_ADVICE}")
    if len(os.fsencode(url)) > MAX_URL_BYTES:
        raise UsageError(f"the run URL is longer than {MAX_URL_BYTES} bytes.")
    if re.search("(AccountKey|SharedAccessSignature)=", url, re.I):
        raise UsageError(
            "the run URL must not hold a connection string.\n"
            "Write az://container/prefix, and set AZURE_STORAGE_CONNECTION_STRING."
        )
    if not url.isprintable():
        raise _bad(url, "it has a control character")
    scheme, separator, rest = url.partition("://")
    if not separator:
        if re.match(r"(s3a?|gc?s|az|abfss?|https?|file):|(s3|gs|az)//", url, re.I):
            raise _bad(url, "its scheme must be followed by ://")
        return _folder(url)
    match scheme.lower():
        case "file":
            return _folder(unquote(re.sub("^localhost/", "/", rest)))
        case "s3" | "s3a":
            return _s3(url, rest)
        case "gs" | "gcs":
            return _gcs(url, rest)
        case "az" | "abfs" | "abfss":
            return _azure(url, rest)
    raise _bad(url, f"the scheme {scheme!r} is not supported")


def _folder(path: str) -> Store:
    return LocalStore(Path(os.path.abspath(os.path.expanduser(path))))


# Each client is slow to import, so only the one in use is.


def _s3(url: str, rest: str) -> Store:
    advice = (
        "Write s3://bucket/prefix, and set AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    )
    bucket, prefix = _split(url, rest, "bucket", _BUCKET, advice)
    from .s3 import S3Store

    return S3Store(bucket, prefix)


def _gcs(url: str, rest: str) -> Store:
    advice = "Write gs://bucket/prefix, and set GOOGLE_APPLICATION_CREDENTIALS."
    bucket, prefix = _split(url, rest, "bucket", _BUCKET, advice)
    with _needing_extra("gcs", url):
        from .gcs import GcsStore

    return GcsStore(bucket, prefix)


def _azure(url: str, rest: str) -> Store:
    advice = (
        "Write az://container/prefix or abfss://container@account.dfs.core.windows.net/prefix, "
        "and set AZURE_STORAGE_SAS_TOKEN or AZURE_STORAGE_CONNECTION_STRING."
    )
    account = None
    if named := _AZURE_ACCOUNT.fullmatch(rest):
        account, rest = named[2], named[1] + named[3]
    container, prefix = _split(url, rest, "container", _CONTAINER, advice)
    with _needing_extra("azure", url):
        from .azure import AzureStore

    return AzureStore(account, container, prefix)


def _split(url: str, rest: str, noun: str, pattern: str, credential_advice: str) -> tuple[str, str]:
    """The bucket and the prefix."""
    bucket, *parts = rest.split("/")
    if "@" in bucket or ":" in bucket or "?" in rest:
        # The message omits the URL, because a secret key can hold characters that defeat redaction.
        raise UsageError(f"the run URL must not hold credentials, a port or a query.\n{credential_advice}")
    if not re.fullmatch(pattern, bucket, re.ASCII):
        raise _bad(url, f"{bucket!r} is not a {noun} name")
    if {".", ".."} & set(parts):
        raise _bad(url, "its prefix has . or .. in it")
    return bucket, "/".join(filter(None, parts))


@contextlib.contextmanager
def _needing_extra(extra: str, url: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(
            f"cannot open {url} without its client: {error}.\nInstall it with: pip install 'outlast[{extra}]'"
        ) from None


def _bad(url: str, reason: str) -> UsageError:
    return UsageError(f"cannot use the run URL {redact(url)!r}: {reason}.\n{_ADVICE}")
