"""Reads the docs, so that the tests run what a user would copy."""

import re

from .servers import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)


def sections(text, level):
    """The text under each heading of this level, up to the next heading."""
    prose_and_code = r"((?:```.*?```|(?!^#).)*)"
    return dict(re.findall(rf"^{'#' * level} ([^\n]*)\n{prose_and_code}", text, re.M | re.S))
