"""Takes secrets out of text before it is logged or stored."""

import os
import re
from collections.abc import Iterator

_HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"SECRET|TOKEN(?!IZER|S)|PASSWORD|PASSWD|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY"
    r"|(ACCOUNT|STORAGE|_SA)_?KEY$|CONNECTION_?STRING$",
    re.I,
)
# Any other key may be that of a dict or a table. Its name tells, or else a value that is a short word.
_LOOKUP_KEY_NAME = re.compile(
    r"(^|_)(CACHE|COLUMN|INPUT|LABEL|METRIC|OBJECT|OUTPUT|PARTITION|PUBLIC|SORT|TARGET|TEXT)_KEY$", re.I
)
_WORD = re.compile(r"[A-Za-z][a-z_./]{,14}")
# Variables with these suffixes locate or identify a secret, and are not secret themselves.
_POINTER_NAME = re.compile(r"_(ID|FILE|PATH|DIR|NAME)$", re.I)
# Anything else in that variable may be the key itself.
_KEY_FILE = re.compile(r"[\w ./~-]+\.json")
# Shorter values, such as "1" or "true", would blank out ordinary text.
_MIN_SECRET_LENGTH = 6
_URL_LOGIN = re.compile(r"(?<=://)[^\s/@:]*:[^\s@]+(?=@)")
_URL_PARAMETER = re.compile(
    r"([?&][\w-]{0,32}(?:signature|sig|token|credential|key|secret|password)=)[^\s&'\"]+", re.I
)
# The secret part of a connection string, of an AWS credentials file, or of a credential process's output.
# AWS's names are also those of arguments in code, so their values must be as long as a real key.
_SETTING = re.compile(
    r"""((?:Account|SharedAccess)(?:Key|Signature)=|(?:secret_?access_?key|session_?token)"""
    r"""(?:=| = |['"]: ?)['"]?(?=[a-z0-9+/=]{20}))([\w+/=%&:.-]+)""",
    re.I,
)
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]{,20}PRIVATE KEY-----)[\w+/=\s\\]+")


def redact(text: str) -> str:
    for secret in sorted(_secrets(), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, _HIDDEN)
    text = _URL_LOGIN.sub(_HIDDEN, text)
    for pattern in (_SETTING, _URL_PARAMETER, _PRIVATE_KEY):
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text


def _secrets() -> Iterator[str]:
    for name, value in os.environ.items():
        if _is_secret(name, value):
            yield value
            # A client takes a connection string apart, so its errors can show the key alone.
            yield from (secret for _, secret in _SETTING.findall(value))


def _is_secret(name: str, value: str) -> bool:
    if name == "GOOGLE_APPLICATION_CREDENTIALS" and _KEY_FILE.fullmatch(value):
        return False
    if _SECRET_NAME.search(name):
        return not _POINTER_NAME.search(name)
    return name.upper().endswith("_KEY") and not _LOOKUP_KEY_NAME.search(name) and not _WORD.fullmatch(value)
