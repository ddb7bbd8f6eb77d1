"""Puts the stand-in in NCCL's place, injects faults inside a backend, and undoes safeguards for a test."""

import os
import sys
from pathlib import Path

from faults import due

from outlast.trainer.distributed import nccl
from outlast.trainer.distributed.group import Group


def set_up(faults, inject_at, without):
    if os.environ.get("STAND_IN_NCCL"):
        sys.path.append(str(Path(__file__).parents[1]))
        from rig.nccl import install

        install(lambda number, rank: _next_due(faults, number, rank))
    _before(nccl.Nccl, "_warm_up", lambda: inject_at("forming"))
    _before(Group, "start_all_to_all", lambda: inject_at("exchange"))
    match without:
        case "confirming":
            Group.confirm = lambda group: None
        case "deferred abort":
            Group.interrupt, nccl._ABORT_TIMEOUT_S = _aborting_at_once(Group.interrupt), 3
        case "warm-up":
            nccl._WARM_UP_BYTES = ()
        case "sizes":
            group_class = nccl.process_group_class(None)
            sized = group_class.alltoall_base
            group_class.alltoall_base = lambda group, *arguments: sized(group, *arguments[:2], [], [])
        case "variables":
            os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "1"


def _next_due(faults, number, rank):
    """Each group counts its collectives from 1, so a fault waits until those before it have struck."""
    for place, fault in enumerate(faults):
        if fault["where"] == "nccl" and not list(Path().glob(f"injected-{place}-*")):
            others = [each | {"where": ""} for each in faults[:place]]
            return list(due([*others, fault], "nccl", number, rank))
    return []


def _before(owner, name, call):
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (call(), method(*arguments))[1])


def _aborting_at_once(interrupt):
    def abort(group):
        interrupt(group)
        if backend := group._backends.pop(True, None):
            backend.dispose()

    return abort
