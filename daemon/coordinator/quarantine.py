"""Counts failures, to distinguish a bad node from a bad script, and a crash loop from progress."""

import collections

FAILURES_TO_SHUT_OUT = 3
_WITHIN_STEPS = 50
_STEPS_THAT_SHOW_PROGRESS = 20


class FailureTracker:
    def __init__(self, saved_step: int | None) -> None:
        # How many times in a row a fault has recurred without progress.
        self.repeats = 0
        self._recent: collections.deque[tuple[str, int]] = collections.deque(maxlen=100)
        self._step, self._saved_step = -1, saved_step

    def add(self, node_id: str, step: int, saved_step: int | None) -> None:
        got_further = step > self._step or saved_step != self._saved_step
        # An unchanged script counts steps from its last start, so a lower step can still be progress.
        got_further |= saved_step is None and step > _STEPS_THAT_SHOW_PROGRESS
        self.repeats = 0 if got_further else self.repeats + 1
        self._step, self._saved_step = step, saved_step
        self._recent.append((node_id, step))

    def add_concurrent(self, node_id: str) -> None:
        """Records a rank that failed together with the last one. On the same node, they count once."""
        if self._recent and self._recent[-1][0] != node_id:
            self._recent.append((node_id, self._step))

    def fails_alone(self, node_id: str) -> bool:
        near = [node for node, step in self._recent if abs(step - self._step) <= _WITHIN_STEPS]
        return len(near) >= FAILURES_TO_SHUT_OUT and set(near) == {node_id}
