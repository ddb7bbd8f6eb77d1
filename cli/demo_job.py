"""The job that `outlast demo` runs: a small byte-level GPT, trained on the text of Python's own help."""

import argparse
import os
import signal
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import xxhash
from torch import nn

from ..trainer import Batches, Trainer, init

CONTEXT, WIDTH, HEADS, LAYERS = 48, 64, 4, 2


class Windows:
    def __init__(self, text: bytes) -> None:
        self._bytes = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()

    def __len__(self) -> int:
        return len(self._bytes) - CONTEXT

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._bytes[index : index + CONTEXT + 1]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.05))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(
            *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("steps", type=int)
    parser.add_argument("--faults", type=Path, help="a folder in which to note the faults that have fired")
    options = parser.parse_args()

    device = init(seed=0)
    model = Gpt().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=options.steps, pct_start=0.1)
    text = " ".join(" ".join(topics.values()).split()).encode()
    data = Batches(Windows(text), size=32, micro_size=16)

    def strikes(fault: str, rank: int, quarter: int) -> bool:
        is_due = trainer.rank == rank and scheduler.last_epoch == options.steps * quarter // 4 + 2
        if not (options.faults and is_due) or (options.faults / fault).exists():
            return False
        (options.faults / fault).touch()
        return True

    def loss(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
        if strikes("kill", rank=1, quarter=1):
            os.kill(os.getpid(), signal.SIGKILL)
        if strikes("hang", rank=0, quarter=3):
            time.sleep(3600)
        value = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        return value * float("nan") if strikes("nan", rank=1, quarter=2) else value

    trainer = Trainer(
        model, optimizer, loss, data, scheduler=scheduler, save_every=max(1, options.steps // 5)
    )
    for step in trainer.steps(options.steps):
        if trainer.is_main:
            print(f"step {step.number} {step.loss}")
    if trainer.is_main:
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
        print(f"weights {xxhash.xxh3_128_hexdigest(weights)}")
        print(f"sample {write(model, b'The class ', 64)}")


@torch.no_grad()
def write(model: nn.Module, prompt: bytes, length: int) -> str:
    torch.manual_seed(0)
    tokens = list(prompt)
    for _ in range(length):
        logits = model.eval()(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.5).softmax(-1), 1)))
    return bytes(tokens).decode("ascii", errors="replace")


if __name__ == "__main__":
    main()
