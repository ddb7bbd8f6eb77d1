"""Wraps methods of a framework's objects for the length of one training, and puts them back afterwards."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Iterable
from typing import Any

from ...ops.errors import UsageError

_ABSENT = object()


class Patches(contextlib.ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(_put_back, owner, name, vars(owner).get(name, _ABSENT))
        vars(owner)[name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method, and then the arguments of each call."""
        method = getattr(owner, name)
        self.set(owner, name, functools.wraps(method)(functools.partial(wrapper, method)))


def require_names(root: Any, paths: Iterable[str], package: str, tested: str) -> None:
    """Refuses a version of the package in which `root` lacks one of these dotted attributes."""
    for path in paths:
        if (
            functools.reduce(lambda owner, name: getattr(owner, name, _ABSENT), path.split("."), root)
            is _ABSENT
        ):
            raise UsageError(
                f"{package} {importlib.metadata.version(package)} cannot be protected: its Trainer has no "
                f"{path}.\nInstall a version from {tested}, or run the script without protection."
            )


def refuse(what: str, instead: str) -> UsageError:
    return UsageError(
        f"{what} cannot be protected.\n{instead}\n"
        "Or leave out --protect and protect(): `outlast run` then restarts the script after a fault, and the "
        "script resumes from its own checkpoints."
    )


def _put_back(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
