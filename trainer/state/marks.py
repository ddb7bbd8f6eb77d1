"""Wrappers that tell a State how to treat an object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PerRank:
    """Marks state that differs by rank. If the run resumes on more ranks, the new ones load nothing."""

    item: Any


@dataclass(frozen=True)
class OfStage(PerRank):
    """Marks the state of a pipeline's stage, which only the same rank of as many can load."""


@dataclass(frozen=True)
class Named:
    """Several named objects that are saved as one entry."""

    items: Mapping[str, Any]


@dataclass(frozen=True)
class Stepped:
    """Marks an object as an optimizer, even if it neither is one of torch's nor has one as an attribute."""

    item: Any


@dataclass(frozen=True)
class Builtin:
    """Marks an object of Outlast's own, whose state_dict needs no help. It may set `is_rewound`."""

    item: Any


@dataclass(frozen=True)
class OfFirstRank:
    """Marks a framework's object whose state may differ by rank, or be infinite. Rank 0's is saved."""

    item: Any
    # False if its state_dict() may be slow, or do more than its name says. It is then called only to save.
    is_checked: bool = True
