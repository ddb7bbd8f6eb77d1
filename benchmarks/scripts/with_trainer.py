from torch.utils.data import TensorDataset
from workloads import before_transfer, build, loss, options, stamp, stamp_peak_memory

from outlast.trainer import Batches, Trainer, init

init(seed=0)
model, optimizer, x, y, micro_size = build()
data = Batches(TensorDataset(x, y), options.micro_batches * micro_size, micro_size, drop_last=True)
trainer = Trainer(model, optimizer, loss, data, save_every=options.save_every, exact=options.exact)
if options.touches_memory:
    trainer.after_update(lambda _: before_transfer())
trainer.after_update(lambda step: stamp("step", step, trainer.world_size))
before_transfer()
stamp("built")
for loop in range(1, options.loops + 1):
    trainer.fit(loop * options.steps)
    stamp("stored", loop * options.steps)
stamp_peak_memory()
