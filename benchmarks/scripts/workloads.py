"""The models and data that every side trains, and the stamps by which it is timed."""

import itertools
import json
import os
import resource
import sys
import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from free_memory import touch_free_memory
from torch import nn

_DEFAULTS = {
    "steps": 10**9,
    "save_every": 10**9,
    "micro_batches": 2,
    "exact": True,
    "has_guard": False,
    "loops": 1,
    "bucket_mib": 25,
    "touches_memory": False,
    "has_trainer": False,
    "saves_with": "torch.save",
}
options = SimpleNamespace(**_DEFAULTS | json.loads(sys.argv[-1]))
_stamps = os.open(options.stamps, os.O_WRONLY | os.O_APPEND)


def stamp(kind, step=0, world_size=0, value=0):
    os.write(_stamps, f"{time.monotonic()} {os.getpid()} {kind} {step} {world_size} {value}\n".encode())


def before_transfer():
    if options.touches_memory:
        touch_free_memory()


def stamp_peak_memory():
    stamp("peak", value=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


class Gpt(nn.Module):
    def __init__(self, width=192, layers=4, vocabulary=512, context=64):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        heads = max(4, width // 64)
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, dropout=0, batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return self.head(self.blocks(self.tokens(x) + self.places.weight, mask, is_causal=True))


class Wait(torch.autograd.Function):
    """Stands in for a layer's work on a GPU, so that more ranks than cores fit on the machine."""

    @staticmethod
    def forward(_, x):
        time.sleep(0.01)
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        time.sleep(0.02)
        return gradient


class WaitingLayer(nn.Linear):
    def forward(self, x):
        return Wait.apply(super().forward(x))


def cnn():
    widths, layers = (3, 32, 64, 128, 256), []
    for narrow, wide in itertools.pairwise(widths):
        for inputs in (narrow, wide):
            layers += [nn.Conv2d(inputs, wide, 3, padding=1), nn.BatchNorm2d(wide), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * widths[-1], 10))


def mlp(width, depth):
    hidden = [module for _ in range(depth) for module in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(32, width), *hidden, nn.Linear(width, 10))


def build():
    """The model, its optimizer, the samples and their labels, and the size of a micro-batch."""
    torch.manual_seed(0)
    x, y = torch.randn(4096, 32), torch.randint(10, (4096,))
    match options.model:
        case "tiny":
            model, micro_size = mlp(32, 1), 16
        case "small":
            model, micro_size = mlp(256, 2), 64
        case "ten":  # 10 MiB of state.
            model, micro_size = mlp(528, 3), 4
        case "wide":  # With AdamW's moments, each layer is 12 MiB of state.
            model, micro_size = mlp(1024, round(options.gib * 1024 / 12)), 4
        case "waiting":  # Each layer has 1 MiB of gradients.
            model = nn.Sequential(*(WaitingLayer(512, 512, bias=False) for _ in range(16)))
            micro_size, x = 2, torch.randn(4096, 512)
        case "deep":
            model, micro_size = nn.Sequential(*(nn.Linear(32, 32) for _ in range(150))), 4
        case "cnn":
            model, micro_size, x = cnn(), 16, torch.randn(4096, 3, 32, 32)
        case "gpt":
            model, micro_size, (x, y) = Gpt(), 6, torch.randint(512, (2, 4096, 64))
        case "gpt-large":  # 163 million parameters, and 1.8 GiB of state.
            model, micro_size, (x, y) = Gpt(768, 12, 50304, 1024), 8, torch.randint(50304, (2, 4096, 1024))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), x, y, micro_size


def loss(model, batch):
    x, y = batch
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())
