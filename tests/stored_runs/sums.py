"""Prints a hash of weights that depend only on the order in which gradients are added, on any processor."""

import hashlib
import sys

import torch
from torch import nn

from outlast.trainer import Batches, Trainer, init

# Over 16 MiB, so that one node would cut them into buckets.
SIZES = (300_001, 7, 4_500_000, 270_003)
mode = sys.argv[1]
init(seed=0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size) for size in SIZES)

    def forward(self, numbers):
        """Each gradient comes from one division, which all processors round alike."""
        return sum(
            (each * (1 / (1 + (torch.arange(len(each)) + 37 * numbers[0]) % 1009))).sum()
            for each in self.weights
        )


net = Net()
model = nn.parallel.DistributedDataParallel(net) if mode == "ddp" else net
data = Batches(torch.arange(32), size=8, micro_size=1)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
Trainer(model, optimizer, lambda model, batch: model(batch), data, exact=mode != "all-reduce").fit(4)
print("weights", hashlib.sha256(torch.cat(list(net.weights)).detach().numpy()).hexdigest()[:16])
