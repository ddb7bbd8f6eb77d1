"""Distinguishes a rank's own failure from one that another rank's failure caused."""

import re

from ...ops.ipc.messages import Fault

_PEER_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo/transport"
    r"|DistNetworkError|DistBackendError|NCCL.*(abort|remote)"
)
_WAITING_FRAME = re.compile(r'File "[^"]*/torch/(distributed|autograd|nn/parallel)/')


def blames_a_peer(fault: Fault) -> bool:
    """Whether the fault is a failed or hung collective, most likely caused by another rank's failure."""
    if fault.kind == "hang":
        return is_waiting(fault.stack)
    return fault.kind == "crash" and bool(_PEER_ERROR.search(fault.message))


def is_waiting(stack: str) -> bool:
    """Whether the innermost frame is in one of torch's collectives."""
    top_frame = "".join(stack.splitlines()[1:2])
    return bool(_WAITING_FRAME.search(top_frame))
