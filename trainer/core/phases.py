"""Tells which phase of its run a loop belongs to, from the loops that this process has finished before it.

A restarted script runs the same loops in the same order, so it finds the same phases.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from torch.utils.weak import WeakIdKeyDictionary

from ...ops.ipc.messages import Hello, Position
from ...storage.run.weights import finished_phases
from ..loaders.layout import Layout
from ..runtime.link import Link
from ..state.state import State


@dataclass(frozen=True)
class _FinishedLoop:
    hello: Hello
    state: weakref.ref[State]
    # The parameters of this loop and of those before it.
    parameters: Any


# The last of each run, by the run's id.
_finished: dict[str, _FinishedLoop] = {}


def with_phase(hello: Hello, state: State, position: Position | None, link: Link) -> Hello:
    """`position` is where the last loop over this state has left it."""
    if not (last := _finished.get(link.run_id)):
        return hello
    is_alike = hello.identity == last.hello.identity
    if last.state() is state or (is_alike and hello.total_steps > last.hello.total_steps):
        return replace(hello, loop=last.hello.loop + 1, phase=last.hello.phase)
    shares_parameters = any(parameter in last.parameters for parameter in state.parameters())
    if shares_parameters or not link.may_be_rerun(is_alike):
        return replace(hello, loop=last.hello.loop + 1, phase=last.hello.phase + 1, start=position)
    del _finished[link.run_id], finished_phases[link.run_id]
    return hello


def next_loop(link: Link, parameters: Iterable[Any]) -> tuple[int, int]:
    """The numbers of a loop that begins a phase, and of that phase."""
    if not (last := _finished.get(link.run_id)):
        return 0, 0
    if any(parameter in last.parameters for parameter in parameters) or not link.may_be_rerun(False):
        return last.hello.loop + 1, last.hello.phase + 1
    del _finished[link.run_id], finished_phases[link.run_id]
    return 0, 0


def coming_phase(link: Link) -> int:
    """That of the next loop, unless it goes on with the last one's."""
    return _finished[link.run_id].hello.phase + 1 if link.run_id in _finished else 0


def recorded_layout(link: Link, phase: int) -> Layout | None:
    """A phase that is new follows the one before it, so that an earlier resize does not change its batch."""
    recorded = [each for each in link.fixed_settings()[: phase + 1] if each]
    return Layout.of_identity(recorded[-1]) if recorded else None


def note_finished(hello: Hello, state: State, link: Link) -> None:
    last = _finished.get(link.run_id)
    parameters = last.parameters if last else WeakIdKeyDictionary()
    parameters.update(dict.fromkeys(state.parameters()))
    _finished[link.run_id] = _FinishedLoop(hello, weakref.ref(state), parameters)
    finished_phases[link.run_id] = hello.phase
