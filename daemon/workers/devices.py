"""The check that a node passes before it joins a job. It runs as a script, in a process of its own."""

import json
import sys

import torch

from ...ops.errors import OutlastError

_SIZE = 256


def check(device: torch.device) -> None:
    # Small whole numbers, so that the product is exact in any order and at any precision that torch picks.
    matrix = torch.randint(-2, 3, (_SIZE, _SIZE), generator=torch.Generator().manual_seed(0))
    on_device = matrix.to(device, torch.float32)
    if not torch.equal(torch.matmul(on_device, on_device).cpu().long(), matrix @ matrix):
        raise OutlastError(f"{device} multiplied two matrices wrongly")


if __name__ == "__main__":
    if sys.argv[1:] and torch.cuda.device_count() < int(sys.argv[1]):
        raise OutlastError(f"torch sees {torch.cuda.device_count()} GPUs, and --min-gpus is {sys.argv[1]}")
    check(torch.device("cpu"))
    for index in range(torch.cuda.device_count()):
        check(torch.device("cuda", index))
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(json.dumps({"torch": torch.__version__, "gpus": gpus}))
