"""Picks a rank's link: to its agent if one started it, and else to a control core of its own."""

import functools
import os
import warnings

from ...ops.errors import UsageError
from ...ops.ipc.agent_channel import agent_channel
from ...ops.ipc.messages import RankEvent
from ...storage.backends.urls import open_store
from .link import AgentLink, Link
from .solo import SoloLink


def link_to(run_url: str | os.PathLike[str] | None) -> Link:
    link = _agent_link()
    if link is None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError(
                "a loop on several ranks needs its agent.\nStart it with `outlast run`, not torchrun."
            )
        return SoloLink(run_url)
    if run_url and (named := open_store(run_url).url) != link.url:
        message = f"run_url={named} is ignored under `outlast run`, which saves to {link.url}"
        warnings.warn(message, stacklevel=3)
        if os.environ.get("RANK") == "0":
            link.send(RankEvent("warning", link.progress.step, {"message": message}))
    return link


@functools.cache
def _agent_link() -> AgentLink | None:
    channel = agent_channel()
    return AgentLink(channel) if channel else None
