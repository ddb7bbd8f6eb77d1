"""Whether smaller micro-batches could help a rank that has run out of memory."""

from .rank_progress import Phase

_BEFORE_UPDATE = (Phase.WARMING_UP, Phase.LOADING, Phase.COMPUTING)
# An OOM here may be due to the forward pass, but peers may have finished the step, so split from the next.
_AFTER_COMPUTING = (Phase.EXCHANGING, Phase.AWAITING_PEERS, Phase.UPDATING, Phase.LOOP_BODY)


def first_step_to_split(phase: Phase, step: int) -> int | None:
    return step if phase in _BEFORE_UPDATE else step + 1 if phase in _AFTER_COMPUTING else None
