"""A Lightning classifier with early stopping. The script has nothing of Outlast in it.

outlast run --protect --nproc-per-node 2 examples/lightning_classifier.py
"""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))

    def training_step(self, batch):
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs), labels)

    def validation_step(self, batch):
        inputs, labels = batch
        accuracy = (self.net(inputs).argmax(1) == labels).float().mean()
        self.log("accuracy", accuracy, prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


L.seed_everything(0)
x = torch.randn(5000, 20)
train, validation = random_split(TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long()), [0.8, 0.2])
trainer = L.Trainer(max_epochs=8, callbacks=[EarlyStopping("accuracy", mode="max")])
trainer.fit(Classifier(), DataLoader(train, 64, shuffle=True), DataLoader(validation, 256))
