"""Made a stored run of each loop, which was then rolled back. A test resumes them, so it must not change."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

STEPS = 10


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        # No random numbers, which another release of torch may draw otherwise.
        for parameter in self.parameters():
            parameter.data.copy_(torch.arange(1.0, parameter.numel() + 1).cos().view_as(parameter))

    def forward(self, x):
        return {"loss": nn.functional.mse_loss(self.layers(x), x.sum(1, keepdim=True))}


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def phases(rows):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from outlast.trainer import Batches, Guard, Trainer, init

    init(seed=0)
    model = Model()
    data = Batches(rows, size=8, micro_size=4)
    Trainer(model, momentum(model), lambda model, batch: model(**batch)["loss"], data).fit(3)

    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = momentum(model)
    loader = DataLoader(rows, batch_size=2, sampler=DistributedSampler(rows, shuffle=False))
    guard = Guard({"model": model, "optimizer": optimizer}, data=loader, save_every=5)
    for _ in guard.steps(STEPS):
        optimizer.zero_grad()
        model(**guard.batch)["loss"].backward()
        optimizer.step()


def hugging_face(rows):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        output_dir="output",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=0.02,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(Model(), arguments, train_dataset=rows).train()


def lightning(rows):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return momentum(self)

    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=STEPS,
        logger=False,
        enable_checkpointing=False,
        use_distributed_sampler=False,
    )
    sampler = DistributedSampler(rows, trainer.world_size, trainer.global_rank, shuffle=False)
    trainer.fit(Module(), DataLoader(rows, batch_size=2, sampler=sampler))


LOOPS = {"phases": phases, "hugging-face": hugging_face, "lightning": lightning}
LOOPS[sys.argv[1]]([{"x": row} for row in torch.arange(128.0).view(32, 4).sin()])
