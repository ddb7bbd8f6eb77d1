"""Takes secrets out of text before it is logged or stored."""

import os
import re

_HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"SECRET|TOKEN(?!IZER|S)|PASSWORD|PASSWD|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY", re.I
)
# Variables with these suffixes locate or identify a secret, and are not secret themselves.
_POINTER_NAME = re.compile(r"_(ID|FILE|PATH|DIR|NAME)$", re.I)
# Shorter values, such as "1" or "true", would blank out ordinary text.
_MIN_SECRET_LENGTH = 6
_URL_LOGIN = re.compile(r"(?<=://)[^\s/@:]*:[^\s@]+(?=@)")
_URL_PARAMETER = re.compile(
    r"([?&][\w-]{0,32}(?:signature|sig|token|credential|key|secret|password)=)[^\s&'\"]+", re.I
)


def redact(text: str) -> str:
    secrets = (
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and not _POINTER_NAME.search(name)
    )
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, _HIDDEN)
    return _URL_PARAMETER.sub(rf"\1{_HIDDEN}", _URL_LOGIN.sub(_HIDDEN, text))
