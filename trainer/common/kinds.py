"""Recognises the objects of an optional library without importing it."""

from typing import Any


def is_a(item: Any, package: str, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package for kind in type(item).__mro__
    )
