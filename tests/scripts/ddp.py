"""An ordinary torchrun script that keeps its own checkpoint, and knows nothing of Outlast."""

import gc
import json
import os
import sys
import time

was_warm = "torch" in sys.modules
had_preload = "wave" in sys.modules

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from faults import due, inject, say  # noqa: E402

options = json.loads(sys.argv[1])
faults, is_endless = options.get("faults", []), options.get("endless")
for what in due(faults, "start", 0, int(os.environ["RANK"])):
    inject(what, 0)
dist.init_process_group("gloo")
rank = dist.get_rank()
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
say(
    "start",
    warm=was_warm,
    earlier_keys=store.add(f"starts of rank {rank}", 1) - 1,
    preloaded=had_preload,
    draw=torch.rand(1).item(),
    env=dict(os.environ),
    path=sys.path[0],
)
print(f"rank {rank} on stderr", file=sys.stderr)

torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
done = 0
if os.path.exists("own.pt"):
    done, weights = torch.load("own.pt")
    net.load_state_dict(weights)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(done + 1, 10**6 if is_endless else options.get("steps", 12) + 1):
    for what in due(faults, "loss", step, rank):
        inject(what, step)
    optimizer.zero_grad()
    model(torch.full((2, 4), (step % 13 + rank) / 10)).square().mean().backward()
    optimizer.step()
    if rank == 0 and step % 4 == 0:
        torch.save((step, net.state_dict()), "own.tmp")
        os.replace("own.tmp", "own.pt")
    if is_endless:
        say("step", number=step, world_size=dist.get_world_size())
        time.sleep(0.05)
        dist.broadcast(stop := torch.tensor(int(os.path.exists("stop"))), 0)
        if stop:
            break
say("end", hash=str(net.weight.tolist()))
dist.barrier()
# With the model gone, destroying the group joins gloo's threads. Left running, they can abort Python's exit.
del model
gc.collect()
dist.destroy_process_group()
