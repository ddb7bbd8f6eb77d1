"""Gives a rank its state from a checkpoint, or the state of step 0 from rank 0."""

from collections.abc import Callable
from typing import Any

from ...ops.ipc.messages import Plan, RankEvent, Restored
from ...storage.backends.patient import PatientStore
from ...storage.backends.store import Store
from ...storage.backends.urls import open_store
from ...storage.checkpoint.hashes import bytes_of
from ...storage.checkpoint.manifest import Damaged
from ...storage.checkpoint.reader import Reader
from ...storage.checkpoint.shards import is_sharded
from ..distributed.group import Group
from ..runtime.link import Link
from ..state.state import State


def restore(state: State, plan: Plan, link: Link, shard_group: Group | None) -> None:
    """`shard_group` is given if the ranks hold different shards. Each then reads its own."""
    assert plan.checkpoint
    store = open_store(link.url)
    store.is_proven = True  # The run was opened with the same settings.
    reader = Reader(waiting_for(store, link), plan.checkpoint, plan.in_memory)
    load_together(state, lambda: state.read(reader, plan.rank), shard_group)
    if not (shard_group and plan.rank):
        report_restored(state, plan, link, reader.rank_count, len(reader.files_from_memory))


def load_together(state: State, read: Callable[[], tuple[Any, Any]], group: Group | None) -> None:
    """If `read` raises Damaged on one of the group's ranks, all do."""
    try:
        saved, damage = read(), ""
    except Damaged as error:
        saved, damage = ({}, None), str(error)
    if damage := max(group.gather(damage, str)) if group else damage:
        raise Damaged(damage)
    state.load(*saved)


def report_restored(state: State, plan: Plan, link: Link, saved_by: int, files_from_memory: int = 0) -> None:
    link.send(Restored(plan.position.step, files_from_memory))
    if state.has_per_rank and saved_by != plan.world_size:
        ranks = f"saved by {saved_by} ranks and is loaded by {plan.world_size}"
        link.warn(f"PerRank state was {ranks}, each by its number")


def waiting_for(store: Store, link: Link) -> Store:
    """The store, for a rank that is loading its state: it waits out an outage, and does not look hung."""

    def warn(message: str) -> None:
        link.send(RankEvent("warning", link.progress.step, {"message": message}))

    return PatientStore(store, warn, link.storage_timeout_s, link.progress.show_alive, link.check)


def share_first_state(state: State, group: Group) -> None:
    for tensor in state.encode()[1].values() if group.world_size > 1 else ():
        if not is_sharded(tensor) and tensor.numel():
            data = bytes_of(tensor).to(group.device, copy=True)
            group.broadcast(data, 0)
            tensor.copy_(data.view(tensor.dtype).view(tensor.shape))
    group.confirm()
