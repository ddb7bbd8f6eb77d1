"""Answers the control core's questions about the nodes from the coordinator's membership."""

from ...ops.errors import ExitCode
from ..control.effects import RankId
from ..control.job_state import JobState
from ..control.placement import Placement
from ..settings import Pool
from .members import Member, RemoteRank
from .membership import Membership


class NodePlacement(Placement[Member]):
    def __init__(self, pool: Pool, membership: Membership) -> None:
        self._pool, self._membership = pool, membership

    @property
    def has_usable_nodes(self) -> bool:
        return bool(self._membership.usable)

    @property
    def has_exited_ranks(self) -> bool:
        return any(rank.is_done for member in self._membership.active for rank in member.ranks)

    def is_gathered(self, state: JobState[Member], now: float) -> bool:
        """Also waits for an active node's replacement ranks, unless a leaving node is out of time."""
        members = self._membership.members
        is_urgent = any(member.leaving and now >= member.waits_until for member in members)

        def is_expected(rank: RemoteRank) -> bool:
            member = rank.node
            if rank in state.ranks and (member.is_active or rank in state.generation.ranks):
                return True
            is_coming = rank.is_alive if state.must_restart else not rank.is_done
            return member.is_active and member.is_usable and is_coming and not is_urgent

        return all(state.ranks.get(rank) for member in members for rank in member.ranks if is_expected(rank))

    def has_all_ranks(self, state: JobState[Member]) -> bool:
        return all(is_complete(state, member) for member in self._membership.active)

    def ready_ranks(self, state: JobState[Member]) -> list[RankId[Member]]:
        return _ready_ranks_of(state, self._membership.members)

    def choose(self, state: JobState[Member], is_at_end: bool) -> list[RankId[Member]]:
        own = self._membership.own
        if self._pool.endpoint and own and own.leaving:
            return []  # No other node can succeed a coordinator at a fixed address.
        complete = [member for member in self._membership.usable if is_complete(state, member)]
        chosen = self._membership.choose_from(complete)
        # A job at its last step may finish with fewer nodes than the `--nnodes` minimum.
        if not chosen and is_at_end:
            chosen = [member for member in complete if member.is_active] or complete[:1]
        return _ready_ranks_of(state, chosen)

    def choose_savers(self, holders: list[RankId[Member]]) -> list[RankId[Member]]:
        """Chooses only ranks that can reach each other."""
        connected = [rank for rank in holders if not rank.node.is_cut_off]
        return connected or [rank for rank in holders if rank.node is holders[0].node]

    def exit_code_of(self, node: Member) -> ExitCode | None:
        return node.leaving and node.leaving.exit_code

    def place(self, ranks: list[RankId[Member]], step: int) -> bool:
        members = list(dict.fromkeys(rank.node for rank in ranks))
        is_change = members != self._membership.active
        self._membership.place(members, step)
        return is_change


def is_complete(state: JobState[Member], member: Member) -> bool:
    """Whether all of the node's ranks are training or Ready."""
    ranks = [rank for rank in member.ranks if not rank.is_done]
    return bool(ranks) and all(
        state.ranks.get(rank) or (rank in state.ranks and rank in state.generation.ranks) for rank in ranks
    )


def _ready_ranks_of(state: JobState[Member], members: list[Member]) -> list[RankId[Member]]:
    return [rank for member in members for rank in member.ranks if state.ranks.get(rank)]
