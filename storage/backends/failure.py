"""What a store needs to know of a client's error, whichever cloud the client is for."""

from abc import ABC, abstractmethod
from enum import Enum, auto

from ...ops.redaction import redact


class Operation(Enum):
    """Each value is the verb of an error message."""

    READ = "read"
    WRITE = "write to"
    LIST = "list"
    DELETE = "delete from"


class Kind(Enum):
    # The server is busy or broken.
    PASSING = auto()
    # The body did not arrive as it was sent.
    GARBLED = auto()
    NO_ANSWER = auto()
    # None were found, or they have expired. Their source may be late.
    NO_CREDENTIALS = auto()
    WRONG_CREDENTIALS = auto()
    DENIED = auto()
    REFUSED = auto()


class KeyState(Enum):
    """What an error tells of the key. For some requests that is a result, and no failure."""

    ABSENT = auto()
    EXISTS = auto()
    # An empty object has no first byte, so its range is invalid.
    EMPTY = auto()


OUTAGES = (Kind.PASSING, Kind.GARBLED, Kind.NO_ANSWER)
CREDENTIALS = (Kind.NO_CREDENTIALS, Kind.WRONG_CREDENTIALS)
TOO_MANY_REQUESTS = 429
_PASSING_STATUSES = (307, 408, TOO_MANY_REQUESTS, 499)
_NOT_IMPLEMENTED, _FULL = 501, 507


class Failure(ABC):
    kind: Kind
    key_state: KeyState | None = None
    # 0 if there was no answer.
    status: int = 0

    @abstractmethod
    def explain(self, bucket: str, operation: Operation) -> str:
        """What happened, and on the last line what to do."""


def kind_of_status(status: int) -> Kind:
    """For an answer whose error code says no more."""
    is_broken = status >= 500 and status not in (_NOT_IMPLEMENTED, _FULL)
    return Kind.PASSING if is_broken or status in _PASSING_STATUSES else Kind.REFUSED


def explain_outage(detail: str, status: int, endpoint_setting: str) -> str:
    if status:
        return f"{detail}.\nTry again later. If it lasts, check the store's health."
    return f"{detail or 'no answer in time'}.\nCheck the network and {endpoint_setting}."


def explain_credentials(detail: str, status: int, advice: str) -> str:
    what = "access denied, the credentials were refused" if status else "no usable credentials"
    return f"{what}: {detail}.\n{advice}"


def as_clause(text: object) -> str:
    # Redacted first, because a secret of several lines would no longer be recognized.
    return " ".join(redact(str(text)).split()).rstrip(".")
