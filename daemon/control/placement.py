"""What the control core asks about the nodes when it forms a generation."""

from typing import Generic

from ...ops.errors import ExitCode
from .effects import Node, RankId
from .job_state import JobState


class Placement(Generic[Node]):
    """The default: every rank in the loop trains, and no node leaves. The coordinator subclasses it."""

    @property
    def has_usable_nodes(self) -> bool:
        return True

    @property
    def has_exited_ranks(self) -> bool:
        """A rank of an active node has exited with 0."""
        return False

    def is_gathered(self, state: JobState[Node], now: float) -> bool:
        """Every rank that the next plan should wait for is Ready."""
        return all(state.ranks.values())

    def has_all_ranks(self, state: JobState[Node]) -> bool:
        """Every rank of the active nodes has reached the loop."""
        return True

    def ready_ranks(self, state: JobState[Node]) -> list[RankId[Node]]:
        """The Ready ranks, in the order in which a plan would number them."""
        return [rank for rank, ready in state.ranks.items() if ready]

    def choose(self, state: JobState[Node], is_at_end: bool) -> list[RankId[Node]]:
        """The ranks that train next. Empty if there are too few."""
        return self.ready_ranks(state)

    def choose_savers(self, holders: list[RankId[Node]]) -> list[RankId[Node]]:
        return holders

    def exit_code_of(self, node: Node) -> ExitCode | None:
        """None unless the node is leaving."""
        return None

    def place(self, ranks: list[RankId[Node]], step: int) -> bool:
        """Makes the nodes of these ranks the active ones. True if that is a change."""
        return False
