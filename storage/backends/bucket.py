"""A run in an object store. A subclass sends single requests, and this class repeats and explains them."""

import functools
import io
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from ...ops import system
from ...ops.backoff import Backoff
from ...ops.redaction import redact
from .failure import CREDENTIALS, OUTAGES, TOO_MANY_REQUESTS, Failure, KeyState, Kind, Operation
from .spacing import WriteSpacing
from .store import CHUNK_BYTES, MAX_READ_BYTES, Buffer, S, Sink, StorageError, Store

T = TypeVar("T")
Metadata = Mapping[str, str]
# The size of each object by its name, and the token of the next page if there is one.
Page = tuple[dict[str, int], str | None]

BASE_TIMEOUT_S = 15
_SLOWEST_BYTES_PER_S = 256 * 1024

# Few tries and quick ones, because callers retry with their own limits and report the outage meanwhile.
_TRIES = 4
_TRIES_WITHIN_S = 5
_BACKOFF = Backoff(0.2, 1)


class BucketStore(Store):
    # The metadata field that tells which write made an object.
    _mark_name = "outlast-write"

    def __init__(self, root_url: str, bucket: str, prefix: str) -> None:
        self.url = f"{root_url}/{prefix}".rstrip("/")
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._spacing = WriteSpacing(self.write_gap_s)
        self._is_in_outage = False

    def read(self, key: str, max_bytes: int = MAX_READ_BYTES) -> bytes | None:
        data = self.read_into(key, max_bytes, io.BytesIO)
        return data and data.getvalue()

    def read_into(self, key: str, max_bytes: int, new_sink: Callable[[], S]) -> S | None:
        def get() -> S:
            self._get(self._prefix + key, max_bytes + 1, sink := new_sink())
            return sink

        return self._request(Operation.READ, get, {KeyState.ABSENT: None, KeyState.EMPTY: new_sink()})

    def write(self, key: str, data: Buffer) -> None:
        self._change(Operation.WRITE, key, lambda: self._put(self._prefix + key, data))

    def create(self, key: str, data: bytes) -> bool:
        name, mark = self._prefix + key, system.unique_id()

        def put() -> bool:
            self._put_if_absent(name, data, {self._mark_name: mark})
            return True

        def has_our_mark() -> bool:
            return any(
                (field.lower(), value) == (self._mark_name, mark)
                for field, value in self._get_metadata(name).items()
            )

        has_won = self._change(Operation.WRITE, key, put, {KeyState.EXISTS: False})
        # The winner may be a try of ours whose reply was lost. aiohttp repeats such a request unasked.
        return has_won or self._request(Operation.READ, has_our_mark, {KeyState.ABSENT: False})

    def keys(self, folder: str) -> list[str]:
        return sorted(self.sizes(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        found: dict[str, int] = {}
        token = None
        while True:
            list_page = functools.partial(self._list, f"{self._prefix}{folder}/", token)
            sizes, token = self._request(Operation.LIST, list_page)
            found |= {name.removeprefix(self._prefix): size for name, size in sizes.items()}
            if not token:
                return found

    def delete(self, key: str) -> None:
        self._change(Operation.DELETE, key, lambda: self._delete(self._prefix + key), {KeyState.ABSENT: None})

    # Each of these makes one try, and raises its client's own errors. A name includes the run's prefix.

    @abstractmethod
    def _get(self, name: str, limit: int, sink: Sink) -> None:
        """Writes the first `limit` bytes to the sink."""

    @abstractmethod
    def _get_metadata(self, name: str) -> Metadata: ...

    @abstractmethod
    def _put(self, name: str, data: Buffer) -> None: ...

    @abstractmethod
    def _put_if_absent(self, name: str, data: bytes, metadata: Metadata) -> None: ...

    @abstractmethod
    def _list(self, prefix: str, token: str | None) -> Page: ...

    @abstractmethod
    def _delete(self, name: str) -> None: ...

    @abstractmethod
    def _failure_of(self, error: Exception) -> Failure: ...

    @abstractmethod
    def _renew_credentials(self) -> None: ...

    def _change(
        self, operation: Operation, key: str, send: Callable[[], T], expected: dict[KeyState, T] | None = None
    ) -> T:
        return self._request(operation, functools.partial(self._spaced, key, send), expected)

    def _spaced(self, key: str, send: Callable[[], T]) -> T:
        self._spacing.wait_for_turn(key)
        was_throttled = False
        try:
            return send()
        except Exception as error:
            was_throttled = self._failure_of(error).status == TOO_MANY_REQUESTS
            raise
        finally:
            self._spacing.note_write(key, was_throttled)

    def _request(
        self, operation: Operation, send: Callable[[], T], expected: dict[KeyState, T] | None = None
    ) -> T:
        """`expected` gives the result for each state of the key that is no failure."""
        started, tries, expected = system.now(), 0, expected or {}
        while True:
            tries += 1
            try:
                result = send()
                break
            except Exception as error:  # The clients and the libraries below them share no base class.
                failure = self._failure_of(error)
            if failure.key_state in expected:
                result = expected[failure.key_state]
                break
            # A revoked key may be denied access, and not be called invalid.
            if failure.kind in (*CREDENTIALS, Kind.DENIED):
                self._renew_credentials()
            if not self._is_worth_repeating(failure, tries, system.now() - started):
                self._is_in_outage = failure.kind in OUTAGES
                raise self._error(failure, operation)
            system.sleep(_BACKOFF.delay_s(tries))
        self.is_proven, self._is_in_outage = True, False
        return result

    def _is_worth_repeating(self, failure: Failure, tries: int, elapsed_s: float) -> bool:
        if failure.kind is Kind.REFUSED or tries >= _TRIES:
            return False
        if failure.kind in OUTAGES:
            # In a known outage, callers need each failure at once, to judge whether this node is cut off.
            return elapsed_s < _TRIES_WITHIN_S and not self._is_in_outage
        # Outside its cloud, a client may wait ten seconds for a metadata server at each look-up.
        return bool(failure.status) or elapsed_s < _TRIES_WITHIN_S

    def _error(self, failure: Failure, operation: Operation) -> StorageError:
        # Credentials that have worked are being rotated, and the new ones have yet to arrive.
        is_outage = failure.kind in OUTAGES or (failure.kind in CREDENTIALS and self.is_proven)
        return StorageError(
            redact(f"cannot {operation.value} {self.url}: {failure.explain(self._bucket, operation)}"),
            refused=not is_outage,
            is_ambiguous=failure.kind in (Kind.NO_ANSWER, Kind.NO_CREDENTIALS) and not self.is_proven,
        )


def upload_timeout_s(size: int) -> float:
    """A limit on the whole request, because a read timeout does not end an upload to a frozen server."""
    return BASE_TIMEOUT_S + size / _SLOWEST_BYTES_PER_S


async def receive(
    read: Callable[[int], Awaitable[bytes]], limit: int, sink: Sink, on_progress: Callable[[], None]
) -> None:
    """No time limit on the whole, so that a slow link works. The client's read timeout ends a silence."""
    while limit > 0 and (chunk := await read(min(CHUNK_BYTES, limit))):
        sink.write(chunk)
        limit -= len(chunk)
        on_progress()
