"""An event is one thing that happened to a run: a flat JSON object with `time`, `kind` and `step`."""

from typing import Any, Literal, Protocol, get_args

from .. import system
from ..redaction import redact

Cause = Literal["crash", "oom", "nan", "spike", "hang", "diverged", "node_lost", "preempted"]
CAUSES: tuple[Cause, ...] = get_args(Cause)

Event = dict[str, Any]

_MAX_TEXT_CHARACTERS = 16_000
# Paths and URLs without credentials. Programs open them, so they are not redacted or shortened.
_LOCATIONS = ("url", "report", "log_dir")


class Emit(Protocol):
    def __call__(self, kind: str, step: int, **details: Any) -> None: ...


def new_event(kind: str, step: int, **details: Any) -> Event:
    event: Event = {"time": round(system.wall_time(), 3), "kind": kind, "step": step}
    for name, value in details.items():
        if value is not None and value != "":
            event[name] = clean_text(value) if isinstance(value, str) and name not in _LOCATIONS else value
    return event


def clean_text(text: str, limit: int = _MAX_TEXT_CHARACTERS) -> str:
    """Text that is safe to store: no secrets, valid UTF-8, and of bounded length."""
    text = redact(text).encode(errors="replace").decode()
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[...]\n{text[-half:]}"
