from typing import Literal, NamedTuple

from ...ops.errors import OutlastError
from ...storage import Journal, Store


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "failed", "skipped"]
    found: str
    mend: str = ""

    @classmethod
    def of(cls, check: str, error: OutlastError) -> "Finding":
        found, _, mend = str(error).partition("\n")
        return cls(check, "failed", found, mend or "Check the URL, the credentials and the bucket's policy.")


def checkpoint_bytes(store: Store) -> int | None:
    try:
        record = Journal(store).read()
    except OutlastError:
        return None  # The storage check reports this error.
    return max(ref.size for ref in record.checkpoints) if record and record.checkpoints else None
