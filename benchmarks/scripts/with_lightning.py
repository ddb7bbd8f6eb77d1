"""A Lightning script that resumes from its own checkpoints, if it is told to make any."""

import os

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset
from workloads import build, loss, options, stamp

net, optimizer, x, y, micro_size = build()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        value = loss(self.net, batch)
        self.log("loss", value, on_epoch=True)
        return value

    def on_train_batch_end(self, outputs, batch, number):
        if number % 2:
            stamp("step", self.global_step, self.trainer.world_size)

    def configure_optimizers(self):
        return optimizer


rows = torch.arange(4096 * micro_size) % len(x)
saves = L.pytorch.callbacks.ModelCheckpoint(
    ".", "last", every_n_train_steps=options.save_every, enable_version_counter=False
)
trainer = L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=-1,
    accumulate_grad_batches=2,
    callbacks=[saves],
    logger=False,
    enable_progress_bar=False,
)
loader = DataLoader(torch.utils.data.Subset(TensorDataset(x, y), rows.tolist()), micro_size, shuffle=True)
trainer.fit(Model(), loader, ckpt_path="last.ckpt" if os.path.exists("last.ckpt") else None)
