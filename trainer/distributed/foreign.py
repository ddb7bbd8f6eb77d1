"""Refuses a collective of the script's own inside a plain model's loss, where it cannot work.

The ranks run different numbers of micro-batches, and a replacement is not in torch's groups.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator

from ...ops.errors import UsageError
from ..common.torch_private import count_collectives
from ..runtime.link import Link

_CHECK_EVERY_S = 0.5


@contextlib.contextmanager
def refusing_collectives(link: Link) -> Iterator[None]:
    watchdog = _watchdog(link)
    watchdog.count = before = count_collectives()
    try:
        yield
    finally:
        watchdog.count = None
        # Also after an error, which is then most likely from a collective that its peers did not match.
        if count_collectives() != before:
            raise _refusal()


class _Watchdog:
    """Reports from another thread, because the collective may never return."""

    def __init__(self, link: Link) -> None:
        # The number of collectives when the loss was entered. None outside it.
        self.count: int | None = None
        threading.Thread(target=self._watch, args=[link], name="outlast-collectives", daemon=True).start()

    def _watch(self, link: Link) -> None:
        while True:
            time.sleep(_CHECK_EVERY_S)
            before = self.count
            if before is not None and count_collectives() != before and self.count == before:
                return link.report_fatal(_refusal())


_watchdog = functools.cache(_Watchdog)


def _refusal() -> UsageError:
    return UsageError(
        "the loss or the model called a collective of torch.distributed, such as all_gather. Under a "
        "Trainer, the ranks of a plain model do not run in step, so it would hang.\n"
        "Wrap the model in DistributedDataParallel, which gives every rank as many passes, or use a Guard."
    )
