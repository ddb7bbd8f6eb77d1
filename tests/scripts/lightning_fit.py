"""A Lightning script that saves nothing itself. It calls protect() only if `protect` is set."""

import importlib

import torch
import torchmetrics
from faults import say
from frameworks import RANK, option, say_end, say_step, strike
from torch.utils.data import DataLoader, Dataset, IterableDataset

pl = importlib.import_module(option("package", "lightning.pytorch"))
pl.seed_everything(5, workers=True, verbose=False)
ROWS = option("rows", 44)
INPUTS = torch.randn(ROWS, 6)


class Rows(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        noise = torch.randn(6) / 10 if option("noise") else 0
        return INPUTS[row] + noise, INPUTS[row, :1].sin(), row


class Stream(IterableDataset):
    def __iter__(self):
        return (Rows()[row] for row in range(RANK, ROWS, torch.distributed.get_world_size()))


def network():
    layers = [torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Dropout(option("dropout", 0.2))]
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 1))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.error = network(), torchmetrics.MeanAbsoluteError()

    @property
    def number(self):
        return self.global_step // len(self.trainer.optimizers) + 1

    def configure_model(self):
        if option("strategy") == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def loss_of(self, net, batch):
        inputs, targets, rows = batch["a"] if isinstance(batch, dict) else batch
        say("pass", step=self.number, rank=RANK, rows=rows.tolist())
        outputs = net(inputs)
        self.error(outputs.detach(), targets)
        loss = strike("loss", self.number, self, (outputs - targets).square().mean(), len(rows))
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=len(rows))
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch):
        return self.loss_of(self.net, batch)

    def on_train_batch_end(self, *_):
        if not self.trainer.fit_loop._should_accumulate():
            strike("step_end", self.number - 1)
            say_step(self, self.number - 1)

    def on_train_epoch_end(self):
        figures = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        if RANK == 0:
            say("epoch", number=self.current_epoch, **figures)

    def validation_step(self, batch):
        strike("evaluation", self.number - 1)
        self.log("val", (self.net(batch[0]) - batch[1]).square().mean(), sync_dist=True, batch_size=4)

    def on_save_checkpoint(self, checkpoint):
        strike("save", self.number - 1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=option("lr", 0.01))
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.02, self.trainer.estimated_stepping_batches + 99
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.other, self.automatic_optimization = network(), False

    def training_step(self, batch):
        first, second = self.optimizers()
        losses = (
            lambda: self.loss_of(self.net, batch),
            lambda: (self.other(batch[0]) - batch[1]).square().mean(),
        )
        for optimizer, loss in zip((first, second), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), lr=0.01) for each in (self.net, self.other)]


callbacks = []
if option("stops_early"):
    callbacks.append(pl.callbacks.EarlyStopping("val", min_delta=10, patience=2))
if option("averages"):
    callbacks.append(pl.callbacks.EMAWeightAveraging(decay=0.9))
if option("saves"):
    callbacks.append(pl.callbacks.ModelCheckpoint(monitor="val", save_last=True))
settings = {
    "accelerator": "cuda" if option("cuda") else "cpu",
    "devices": 2,
    "strategy": "ddp_find_unused_parameters_true" if option("manual") else option("strategy", "ddp"),
    "max_epochs": 3,
    "accumulate_grad_batches": 1 if option("manual") else 2,
    "enable_checkpointing": bool(option("saves")),
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "log_every_n_steps": 1,
    "callbacks": callbacks,
}
if option("strategy") == "fsdp2":
    settings["strategy"] = pl.strategies.ModelParallelStrategy(tensor_parallel_size=1, data_parallel_size=2)
if option("scaler"):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=3)
    settings["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
trainer = pl.Trainer(**settings | option("settings", {}))
if option("protect"):
    from outlast.trainer import protect

    protect(trainer, save_every=option("save_every", 100))
model = TwoOptimizers() if option("manual") else Model()
loader = (
    DataLoader(Stream(), 2)
    if option("stream")
    else DataLoader(Rows(), 2, shuffle=True, **option("loader", {}))
)
loader = {"a": loader, "b": DataLoader(Rows(), 4)} if option("two_loaders") else loader
for _ in range(option("trainings", 1)):
    trainer.fit(model, loader, DataLoader(Rows(), 4), ckpt_path=option("resume_from"))
    trainer.fit_loop.max_epochs += 1
best = trainer.checkpoint_callback and trainer.checkpoint_callback.best_model_score
say_end(model, step=trainer.global_step, best=best and best.item())
