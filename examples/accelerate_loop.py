"""A loop of its own under Accelerate. The Guard reads the prepared loader, and keeps its position.

outlast run --nproc-per-node 2 examples/accelerate_loop.py
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from outlast.trainer import Guard, init

device = init(seed=0)
accelerator = Accelerator(cpu=device.type == "cpu")
x = torch.randn(4000, 20)
loader = DataLoader(TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long()), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

guard = Guard({"model": model, "optimizer": optimizer}, data=loader, accumulate=2)
for step in guard.steps(epochs=5):
    for (inputs, labels), factor in guard.micro_batches():
        loss = F.cross_entropy(model(inputs), labels)
        guard.check(loss=loss)
        accelerator.backward(factor * loss)
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        accelerator.print(f"step {step} loss {loss:.3f}")
