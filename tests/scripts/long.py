"""A Trainer whose steps cost next to nothing."""

import json
import sys

import torch

from outlast.trainer import Batches, Trainer, init
from outlast.trainer.checkpoint import cadence

options = json.loads(sys.argv[1])
cadence._UPLOAD_WAIT_S = 120  # However slow the machine, no checkpoint is then left out.
init(seed=0)
model = torch.nn.Linear(4, 1)
trainer = Trainer(
    model,
    torch.optim.SGD(model.parameters(), lr=0.01),
    lambda model, batch: model(batch[0]).square().mean(),
    Batches(torch.utils.data.TensorDataset(torch.randn(1000, 4)), size=4),
    save_every=options["save_every"],
)
trainer.fit(options["steps"])
