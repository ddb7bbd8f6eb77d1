"""An unchanged script in which rank 1 misses a collective, the first time that it runs."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from faults import say

dist.init_process_group("nccl", timeout=timedelta(seconds=5))
dist.all_reduce(ranks := torch.ones(1, device="cuda"))
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    time.sleep(3600)
dist.all_reduce(ranks)
say("end", hash=ranks.item())
dist.destroy_process_group()
