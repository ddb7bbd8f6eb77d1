"""Checks that a rank which enters a loop runs the same job as its peers and as the stored run."""

from typing import Generic

from ...ops.errors import UsageError
from ...ops.ipc.messages import Hello
from .effects import Node
from .run_state import RunState, differences, refusal_error


class Admission(Generic[Node]):
    def __init__(self, run_state: RunState, has_peers: bool) -> None:
        # The nodes whose ranks were refused, each with the reason.
        self.mismatches: dict[Node, UsageError] = {}
        self._run_state, self._has_peers = run_state, has_peers
        # The Hello that each rank must match, and the one that this term's first plan was made for.
        self._expected: Hello | None = None
        self._first: Hello | None = None

    def admit(self, node: Node, hello: Hello) -> bool:
        diffs = differences(
            _compared_fields(self._expected or hello), _compared_fields(hello), "the job has {}, this node {}"
        )
        if error := refusal_error(diffs) if diffs else self._run_state.mismatch_error(hello):
            self.mismatches[node] = error
            return False
        self._run_state.accept_hello(hello)
        self._expected = hello
        return True

    def confirm(self) -> None:
        """Call it when a plan has been issued to the admitted ranks."""
        if self._expected and not self._expected.loop:  # A restart begins with the script's first loop.
            self._first = self._first or self._expected

    def start_over(self, after_loop: bool) -> None:
        # Keep the first Hello, so that a node that joins during a restart cannot become the reference.
        self._expected = self._first if self._has_peers and not after_loop else None
        self.mismatches = {}


def _compared_fields(hello: Hello) -> dict[str, str]:
    return hello.identity | {
        "target": hello.target,
        "save_every": str(hello.save_every),
        "device": hello.device,
        "phase": str(hello.phase + 1),
    }
