"""A Trainer under FSDP2 or HSDP. `pace_s` pads each step, as a stand-in for the work of a GPU."""

import time

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import AdamW
from torch.utils.data import TensorDataset
from workloads import build, loss, options, stamp

from outlast.trainer import Batches, Trainer, init

init(seed=0)
model, _, x, y, micro_size = build()
world_size = dist.get_world_size()
shape, names = ((world_size // 2, 2), ("replicate", "shard")) if options.is_hybrid else ((world_size,), None)
mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
for module in (*model[2:-1:16], model):
    fully_shard(module, mesh=mesh)
data = Batches(TensorDataset(x, y), 2 * micro_size, micro_size)
trainer = Trainer(model, AdamW(model.parameters(), fused=True), loss, data, save_every=options.save_every)
began = [0.0]


@trainer.before_step
def begin(step):
    began[0] = time.monotonic()


@trainer.after_update
def end(step):
    time.sleep(max(0, began[0] + options.pace_s - time.monotonic()))
    stamp("step", step, world_size, value=time.monotonic() - began[0])


trainer.fit(options.steps)
