"""The job that `outlast demo` runs: a small byte-level GPT, trained on the text of Python's own help."""

import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

from ...trainer import Batches, Trainer, init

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


def loss(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def main(steps: int) -> None:
    device = init(seed=0)
    model = Gpt().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    text = " ".join(" ".join(topics.values()).split()).encode()
    data = Batches(Windows(text), size=30, micro_size=10)
    trainer = Trainer(model, optimizer, loss, data, scheduler=scheduler, save_every=steps // 5)
    trainer.fit(steps)
    if trainer.is_main:
        print(f"The model writes: {write(model, b'The class ', 64)!a}")


@torch.no_grad()
def write(model: nn.Module, prompt: bytes, length: int) -> str:
    torch.manual_seed(0)
    tokens = list(prompt)
    for _ in range(length):
        logits = model.eval()(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.5).softmax(-1), 1)))
    return bytes(tokens).decode("ascii", errors="replace")


if __name__ == "__main__":
    main(int(sys.argv[1]))
