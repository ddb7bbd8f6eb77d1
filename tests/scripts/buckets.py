"""A model of many buckets, with unused, shared and half-precision parameters and short last batches."""

import json
import os
import sys
from types import SimpleNamespace

import torch
import xxhash
from faults import due, inject, say
from torch import nn
from torch.utils.checkpoint import checkpoint

from outlast.trainer import Batches, Ema, Loss, Trainer, init

defaults = {"faults": [], "exact": True, "steps": 14, "weighted": False, "observed": True}
options = SimpleNamespace(**defaults | json.loads(sys.argv[1]))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
init(seed=3)
WIDTH, coming, early = 512, [0], []


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.never = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.narrow, self.norm = nn.Linear(WIDTH, 3).bfloat16(), nn.BatchNorm1d(WIDTH)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        first, second, sometimes, shared, last = self.layers
        x = first(x).tanh()
        x.register_hook(meet_faults)
        x = self.norm(second(x)).tanh()
        x = sometimes(x) if x[0, 0] > 0 else x
        for _ in range(1 + (coming[0] >= 5)):  # Its gradient then comes in two parts.
            x = checkpoint(shared, x, use_reentrant=True).tanh()
        return self.narrow(last(x).bfloat16()).float()


def meet_faults(_gradient):
    """Most buckets have left by now."""
    for what in due(options.faults, "backward", coming[0], trainer.rank):
        inject(what, coming[0])


def loss(model, batch):
    value = model(batch).square().mean()
    return Loss(value, 1 + float(batch[0, 0].abs())) if options.weighted else value


if options.observed:
    import backends

    from outlast.trainer.distributed.group import Group

    backends.set_up([], lambda where: None, without=None)
    enqueue = Group.enqueue
    Group.enqueue = lambda *arguments: (early.append(arguments[-1]), enqueue(*arguments))

model = Net()
optimizer = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.dim() == n]} for n in (2, 1)])
data, ema = Batches(torch.randn(76, WIDTH), size=24, micro_size=4), Ema(0.9)
trainer = Trainer(model, optimizer, loss, data, clip_norm=0.05, ema=ema, exact=options.exact)
trainer.before_step(lambda step: coming.__setitem__(0, step))
for step in trainer.steps(options.steps):
    say(
        "step",
        number=step.number,
        rank=trainer.rank,
        early=sum(early),
        buckets=len(early),
        norm=step.grad_norm,
    )
    early.clear()
tensors = [*model.state_dict().values(), *ema._averages.values()]
say(
    "end",
    hash=xxhash.xxh3_64_hexdigest(b"".join(each.detach().float().numpy().tobytes() for each in tensors)),
)
