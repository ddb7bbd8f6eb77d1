"""Argument parsing and output formatting that the commands share."""

import argparse
import itertools
import json
import os
import re
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from ...ops.errors import UsageError
from ...ops.ipc.agent_channel import RUN_URL_VARIABLE

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        for word in itertools.takewhile(lambda word: word != "--", args):
            # Before Python 3.13, argparse drops such a value and hands on an empty list.
            if word.startswith("-") and word.endswith("=--"):
                self.error(f"{word.partition('=')[0]} cannot take the value --")
        return super().parse_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.\nSee: {self.prog} --help")

    def add_url(self, json_flag: bool = False) -> None:
        default = os.environ.get(RUN_URL_VARIABLE, "").strip() or None
        self.add_argument(
            "url",
            metavar="URL",
            nargs="?" if default else None,
            default=default,
            help=f"the run's folder or bucket URL (default: ${RUN_URL_VARIABLE})",
        )
        if json_flag:
            self.add_argument("--json", action="store_true", help="print one JSON object a line")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parser for argparse's `type=`, which would otherwise hide the message of a ValueError."""

    def explained(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return explained


def print_json(value: Any) -> None:
    print(json.dumps(value))


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def one_line(text: str) -> str:
    """Replaces control characters, so that stored text cannot move the cursor or change colours."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text).strip()
