import torch
import torch.nn.functional as F
from torch import nn

from outlast.trainer import Batches, Trainer, init

device = init(seed=0)
x = torch.randn(10_000, 20)
dataset = torch.utils.data.TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)).to(device)
optimizer = torch.optim.AdamW(model.parameters())


def loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


data = Batches(dataset, size=256, micro_size=64)
trainer = Trainer(model, optimizer, loss, data, save_every=100)
for step in trainer.steps(1000):
    if trainer.is_main and step.number % 100 == 0:
        print(f"step {step.number} loss {step.loss:.3f}")
