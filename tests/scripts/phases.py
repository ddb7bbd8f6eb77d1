"""Three phases: a Trainer, another with a new head and other data, and a Guard. A kill is [phase, step]."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import nn

from outlast.trainer import Batches, Guard, Trainer, init

options = json.loads(sys.argv[1])
init(seed=0)


def after_step(phase, number, rank):
    print("step", json.dumps({"phase": phase, "number": number, "rank": rank}))
    mark = Path(f"killed-{phase}-{number}")
    if [phase, number] in options.get("kills", []) and rank == 0 and not mark.exists():
        mark.touch()
        time.sleep(1)  # For the upload of the checkpoint before.
        if options.get("with_agent"):
            os.kill(psutil.Process().parent().ppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


def loss(model, batch):
    return (model(batch) - batch[:, :1]).square().mean()


model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
first = Trainer(model, optimizer, loss, Batches(torch.randn(64, 4), 8, 4), save_every=4)
for step in first.steps(12):
    after_step(1, step.number, first.rank)

# All of this depends on the first phase's weights and on the generators, and is in no checkpoint.
teacher = model[0].weight.detach().clone()
data = Batches(torch.randn(48, 4) * teacher.mean(), 4, 2)
model[2] = nn.Linear(8, 2)
second = Trainer(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), loss, data, save_every=4)
for step in second.steps(8):
    after_step(2, step.number, second.rank)

noise, optimizer = torch.randn(4, 4), torch.optim.Adam(model[2].parameters(), 0.01)
third = Guard({"model": model, "optimizer": optimizer}, save_every=4)
for number in third.steps(8):
    optimizer.zero_grad()
    model.eval()(noise).square().mean().backward()
    optimizer.step()
    after_step(3, number, third.rank)

weights = b"".join(each.numpy().tobytes() for each in (*model.state_dict().values(), teacher))
print("end", json.dumps({"hash": hashlib.md5(weights).hexdigest()}))
