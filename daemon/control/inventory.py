"""Which nodes hold which states in their memory."""

import collections
from collections.abc import Iterable

from ...ops.ipc.messages import Address, Held, InMemory, Label


class Inventory:
    def __init__(self) -> None:
        self._held: dict[Address, tuple[Held, ...]] = {}
        self._unreadable: set[Label] = set()
        self._whole: list[InMemory] | None = []

    def report(self, node: Address, held: tuple[Held, ...]) -> None:
        """A node reports when its ranks have ended."""
        if held or node in self._held:
            self._held[node], self._whole = held, None

    def forget(self, nodes: Iterable[Address]) -> None:
        """They are lost, or their ranks are training and overwrite what they held."""
        for node in nodes if self._held else ():
            if self._held.pop(node, None):
                self._whole = None

    def pass_over(self, label: Label) -> None:
        self._unreadable.add(label)
        self._whole = None

    def whole(self) -> list[InMemory]:
        """The states of which every shard is on some node."""
        if self._whole is None:
            holders: dict[Label, dict[int, list[int]]] = collections.defaultdict(dict)
            for number, all_held in enumerate(self._held.values()):
                for held in all_held:
                    holders[held.label].setdefault(held.shard, []).append(number)
            self._whole = [
                InMemory(label, tuple(tuple(of[shard]) for shard in sorted(of)), tuple(self._held))
                for label, of in holders.items()
                if len(of) == label.shards and label not in self._unreadable
            ]
        return self._whole
