"""Distinguishes a rank's own failure from one that another rank's failure caused."""

import re

from ...ops.ipc.messages import Fault

_PEER_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo/transport"
    r"|DistNetworkError|DistBackendError|NCCL.*(abort|remote)"
)
# NCCL's calls return at once. A rank that waits for its peers then stops at its next read of the device.
_DEVICE_READS = (
    r'trainer/common/tensors\.py", line \d+ in (numbers_in|have_same_bits)',
    r'trainer/common/results\.py", line \d+ in unpack',
    r'trainer/distributed/gradients\.py", line \d+ in is_finite',
    r'trainer/(api/guard_workload|integrations/workload)\.py", line \d+ in (agree|<listcomp>)',
    r"torch/cuda/(__init__|streams)\.py\", line \d+ in synchronize",
)
_WAITING_FRAME = re.compile(
    rf'File "[^"]*/(torch/(distributed|autograd|nn/parallel)/|{"|".join(_DEVICE_READS)})'
)


def blames_a_peer(fault: Fault) -> bool:
    """Whether the fault is a failed or hung collective, most likely caused by another rank's failure."""
    if fault.kind == "hang":
        return is_waiting(fault.stack)
    return fault.kind == "crash" and bool(_PEER_ERROR.search(fault.message))


def is_waiting(stack: str) -> bool:
    """Whether the innermost frame is in one of torch's collectives, or waits for the device."""
    top_frame = "".join(stack.splitlines()[1:2])
    return bool(_WAITING_FRAME.search(top_frame))
