"""Tells a tensor on an accelerator from one on the host, and copies between the two."""

import torch


def accelerator_of(tensor: torch.Tensor) -> str | None:
    """The type of its device. A restarted rank may have a GPU of another number."""
    return None if tensor.is_cpu or tensor.is_meta else tensor.device.type


def moved_to(tensor: torch.Tensor, kind: str) -> torch.Tensor:
    """To the current device of that type. A run may resume on a machine that has none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return tensor.to(kind) if tensor.is_cpu and accelerator and accelerator.type == kind else tensor


def copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Not of the default priority, whose 32 streams torch hands out in turn, to NCCL's groups too."""
    return torch.cuda.Stream(device, priority=-1)
