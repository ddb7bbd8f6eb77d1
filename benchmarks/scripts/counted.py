"""Counts the operations and the reads of one step, and times the steps, in a Trainer or a tuned loop."""

import contextlib
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset
from workloads import build, loss, options, stamp

from outlast.trainer import Batches, Ema, Trainer, init

COUNTED_STEP, PASSES = 5, 2
_READS = {"item", "tolist", "cpu", "__float__", "__int__", "__bool__"}


class Operations(TorchDispatchMode):
    """Those that would launch a kernel. Views and allocations do not."""

    count = 0

    def __torch_dispatch__(self, function, _types, arguments=(), named=None):
        is_free = function.is_view or "empty" in function.__name__ or function.namespace != "aten"
        self.count += not (is_free or "_local_scalar_dense" in function.__name__)
        return function(*arguments, **named or {})


class Reads(TorchFunctionMode):
    """Those that would wait for the device. Messages and indices are integers on the host."""

    count = 0

    def __torch_function__(self, function, _types, arguments=(), named=None):
        self.count += getattr(function, "__name__", "") in _READS and arguments[0].is_floating_point()
        return function(*arguments, **named or {})


def plain_steps():
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    parameters = list(model.parameters())
    averages = [each.detach().clone() for each in parameters]
    for _ in range(options.steps):
        for number in range(PASSES):
            with wrapped.no_sync() if number + 1 < PASSES else contextlib.nullcontext():
                (
                    value := loss(wrapped, (x[:micro_size].to(device), y[:micro_size].to(device))) / PASSES
                ).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1e-3, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averages, parameters, 0.001)
        yield value.item()


def trainer_steps():
    data = Batches(
        TensorDataset(x, y), PASSES * dist.get_world_size() * micro_size, micro_size, drop_last=True
    )
    trainer = Trainer(model, optimizer, loss, data, clip_norm=1e-3, ema=Ema(), save_every=options.steps - 5)
    return iter(trainer.steps(options.steps))


device = init(seed=0)
model, _, x, y, micro_size = build()
optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
steps = trainer_steps() if options.has_trainer else plain_steps()
for step in range(1, options.steps + 1):
    started = time.monotonic()
    with contextlib.ExitStack() as modes:
        counters = [modes.enter_context(kind()) for kind in (Operations, Reads) if step == COUNTED_STEP]
        next(steps)
    for counter in counters:
        stamp(type(counter).__name__.lower(), value=counter.count)
    stamp("step", step, value=time.monotonic() - started)
next(steps, None)
