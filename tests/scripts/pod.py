"""Self-contained, as a script from a ConfigMap does. It trains until the file `stop` exists."""

import json
import os
import sys
import time

import torch

from outlast.trainer import Batches, Loss, Trainer, Validation, init

figure_name, steps, pace_s = sys.argv[1], int(sys.argv[2]), float(os.environ.get("PACE_S", 0))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
init(seed=2)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
samples = torch.randn(240, 4)


def is_told(word):
    try:
        os.remove(word)
    except FileNotFoundError:
        return False
    return True


def loss(model, x):
    time.sleep(pace_s * (2 if os.path.exists(f"slow-{os.environ.get('OUTLAST_LOCAL_ADDR')}") else 1))
    if is_told("hang"):
        time.sleep(3600)
    if is_told("raise"):
        raise ValueError(figure_name)
    value = (model(x) - x.sum(1, keepdim=True)).square().mean()
    return Loss(
        value * float("nan") if model.training and is_told("nan") else value, metrics={figure_name: 7}
    )


optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
validation = Validation(
    Batches(samples[:2], 2, 1), lambda model, x: {"loss": model(x).abs().mean()}, every=25
)
trainer = Trainer(model, optimizer, loss, Batches(samples, 24, 12), validation=validation, save_every=20)
for step in trainer.steps(steps):
    plan = trainer._session.plan
    said = {"number": step.number, "time": time.time(), "generation": [plan.term, plan.generation]}
    print("step", json.dumps(said | {"world_size": trainer.world_size}), flush=True)
    if trainer.is_main and os.path.exists("stop"):
        break
weights = [parameter.tolist() for parameter in model.parameters()]
print("end", json.dumps({"step": int(optimizer.state_dict()["state"][0]["step"]), "hash": str(weights)}))
