"""Parses and formats durations, sizes, counts and switches."""

import re

MAX_DURATION_S = 365 * 86400
MAX_SIZE_BYTES = 1024**5
_MAX_CHARACTERS = 64

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS_IN = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off", "")


def _tidy(text: str) -> str:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"a value may have {_MAX_CHARACTERS} characters at most")
    return text.strip().lower()


def parse_duration(text: str, may_be_zero: bool = False) -> float:
    """Seconds in `30s`, `5m`, `1h30m` or a bare number of seconds."""
    typed = _tidy(text)
    if re.fullmatch(_NUMBER, typed):
        typed += "s"
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(part, typed)
    if not parts or re.sub(part, "", typed) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write it as 500ms, 30s, 5m or 1h30m")
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
    if seconds > MAX_DURATION_S or not (seconds or may_be_zero):
        limits = "at most 365d" if may_be_zero else "above zero and at most 365d"
        raise ValueError(f"{text!r} is out of range; a duration is {limits}")
    return seconds


def parse_size(text: str) -> int:
    """Bytes in `8Gi` (powers of 1024), `8G` (powers of 1000) or a bare number of bytes."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?))?b?", _tidy(text))
    if not match:
        raise ValueError(f"{text!r} is not a size; write it as 512Mi, 8Gi or 8GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    size = int(float(number) * (1024 if binary else 1000) ** power)
    if not 0 < size <= MAX_SIZE_BYTES:
        raise ValueError(f"{text!r} is out of range; a size is above zero and at most 1024Ti")
    return size


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def parse_count(text: str, least: int = 0, most: int = 10**9) -> int:
    if not re.fullmatch(r"\d+(_\d+)*", _tidy(text), re.ASCII) or not least <= int(text) <= most:
        raise ValueError(f"{text!r} is not a whole number from {least} to {most}")
    return int(text)


def parse_switch(text: str) -> bool:
    if _tidy(text) not in (*_TRUE, *_FALSE):
        raise ValueError(f"{text!r} is neither true nor false")
    return _tidy(text) in _TRUE
