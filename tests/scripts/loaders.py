"""A Guard around DDP, with BatchNorm and dropout, that reads one of the loaders that people have."""

import random

import torch
from faults import say
from frameworks import RANK, WORLD_SIZE, option, say_end, strike
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from outlast.trainer import Guard, init

ROWS, KIND, ACCUMULATE = option("rows", 48), option("kind"), option("accumulate")
init(seed=1)
INPUTS = torch.randn(ROWS, 4)
SETTINGS = {"batch_size": option("size") or 12 // WORLD_SIZE, **option("loader", {})}


class Rows(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        say("loaded", row=row)
        return {"inputs": INPUTS[row] + option("noise", 0) * (torch.randn(4) + random.random()), "row": row}


class ShuffledStream(IterableDataset):
    """It shares its rows among the ranks and the workers itself, and draws from a global generator."""

    def __iter__(self):
        info = get_worker_info()
        self.rows = list(range(RANK, ROWS, WORLD_SIZE))[
            info.id if info else 0 :: info.num_workers if info else 1
        ]
        return self

    def __next__(self):
        if not self.rows:
            raise StopIteration
        return Rows()[self.rows.pop(random.randrange(len(self.rows)))]


class OwnLoader:
    def __iter__(self):
        return iter(DataLoader(Rows(), sampler=DistributedSampler(Rows()), **SETTINGS))


def hub_stream():
    import datasets

    rows = datasets.Dataset.from_dict({"inputs": INPUTS.tolist(), "row": range(ROWS)})
    stream = rows.to_iterable_dataset(num_shards=option("shards", 4))
    return (stream.shuffle(seed=2, buffer_size=6) if option("shuffles") else stream).with_format("torch")


def make_loader():
    if KIND == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader
        from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

        return StatefulDataLoader(Rows(), sampler=StatefulDistributedSampler(Rows()), **SETTINGS)
    if KIND.startswith("accelerate"):
        from accelerate import Accelerator, DataLoaderConfiguration

        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(**option("prepared", {}))
        )
        is_stream = KIND == "accelerate_stream"
        return accelerator.prepare(
            DataLoader(hub_stream() if is_stream else Rows(), shuffle=not is_stream, **SETTINGS)
        )
    if KIND == "hub_stream":
        from datasets.distributed import split_dataset_by_node

        return DataLoader(split_dataset_by_node(hub_stream(), RANK, WORLD_SIZE), **SETTINGS)
    if KIND in ("own_stream", "own_loader"):
        return DataLoader(ShuffledStream(), **SETTINGS) if KIND == "own_stream" else OwnLoader()
    sampler = DistributedSampler(Rows()) if WORLD_SIZE > 1 else None
    return DataLoader(Rows(), sampler=sampler, shuffle=sampler is None, **SETTINGS)


layers = [torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)]
if not option("smooth"):
    layers[1:1] = [torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
average = torch.nn.Linear(4, 8).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
best = {"loss": 9.0, "steps": 0}
state = {"model": model, "optimizer": optimizer, "best": best, "average": average}
guard = Guard(state, data=make_loader(), accumulate=ACCUMULATE, save_every=option("save_every", 100))

for step in guard.steps(epochs=option("epochs", 3)):
    if guard.restored and RANK == 0:
        say("restored", step=step)
    if option("averages_early"):
        average.weight.data.lerp_(layers[0].weight.data, 0.1)
    optimizer.zero_grad()
    for batch, factor in guard.micro_batches() if ACCUMULATE else [(guard.batch, 1)]:
        if factor:
            say("pass", step=step, rank=RANK, rows=batch["row"].tolist())
        loss = (model(batch["inputs"]) - batch["inputs"][:, :1].sin()).square().mean()
        loss = strike("loss", step, model, loss, len(batch["row"]))
        (loss * factor).backward()
        guard.check(loss=loss)
    optimizer.step()
    best.update(loss=min(best["loss"], 1 / step), steps=best["steps"] + 1)
    if RANK == 0:
        say("step", number=step)
say_end(torch.nn.ModuleList([model, average]), best=best)
