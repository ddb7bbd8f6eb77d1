"""Layers, optimizers and schedulers that plain PyTorch trains, and whose state is awkward to bring back."""

import collections
import dataclasses
import enum
import math
import random

import numpy as np
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Muon, lr_scheduler

LAYERS, OPTIMIZERS, SCHEDULERS = {}, {}, {}


def listed_in(table):
    return lambda each: table.setdefault(each.__name__, each)


class Layer(nn.Linear):
    """Its output depends on its odd state, so a loss of that shows in the weights."""

    def __init__(self):
        super().__init__(4, 4)
        self.build()

    def build(self):
        pass

    def forward(self, x):
        return super().forward(self.bend(x)).tanh()


def mean(x):
    return x.detach().mean(0)


@listed_in(LAYERS)
class LateBuffer(Layer):
    def build(self):
        self.register_buffer("centre", None)

    def bend(self, x):
        if self.centre is None:
            self.centre = mean(x)
            self.register_buffer("mask", torch.tensor([0, 0, 0, -math.inf]))
        self.centre.lerp_(mean(x), 0.1)
        return x - self.centre + (x + self.mask).softmax(1)


@listed_in(LAYERS)
class GrowingBuffer(Layer):
    def build(self):
        self.register_buffer("seen", torch.empty(0, 4))
        self.register_buffer("resized", torch.zeros(1))

    def bend(self, x):
        self.seen = torch.cat([self.seen, mean(x)[None]])
        self.resized.resize_(len(self.seen) % 3 + 1).fill_(mean(x)[0])
        return x - self.seen.mean(0) + self.resized.sum().item()


@listed_in(LAYERS)
class VanishingBuffer(Layer):
    def build(self):
        self.calls, same = 0, torch.ones(4)
        self.register_buffer("warm", torch.ones(4))
        self.register_buffer("one", same)
        self.register_buffer("other", same)

    def bend(self, x):
        self.calls += 1
        self.warm = self.warm if self.calls < 3 else None
        self.one, self.other = self.one * 0.9, self.other + mean(x)
        return x * self.one + self.other / 9 + (0 if self.warm is None else self.warm)


@listed_in(LAYERS)
class NonPersistent(Layer):
    def build(self):
        self.register_buffer("average", torch.zeros(4), persistent=False)
        self.register_buffer("wide", torch.zeros(20_000), persistent=False)

    def bend(self, x):
        self.average.data.lerp_(mean(x), 0.3)
        self.wide[:4] += mean(x)
        return x - self.average + self.wide[:4] / 9


@listed_in(LAYERS)
class Attributes(Layer):
    def build(self):
        self.calls, self.scale, self.last, self.total = 0, 1.0, None, np.zeros(2)
        self.recent, self.by_size = collections.deque(maxlen=3), {}
        self.alias = self.sums = torch.zeros(4)

    def bend(self, x):
        self.calls, self.scale = self.calls + 1, self.scale * 0.97
        self.total += 0.1
        self.sums += mean(x) / 4
        self.recent.append(mean(x))
        self.by_size.setdefault(self.calls % 2, mean(x))
        shift = sum(self.recent) + sum(self.by_size.values()) + self.alias + float(self.total[0])
        last, self.last = self.last, x.mean(0)
        return x * self.scale + shift / self.calls + (0 if last is None else last.detach())


class Meter:
    def __init__(self):
        self.count, self.total = 0, torch.zeros(4)


@listed_in(LAYERS)
class Helper(Layer):
    def build(self):
        self.meter = Meter()

    def bend(self, x):
        self.meter.count += 1
        self.meter.total += mean(x)
        return x - self.meter.total / self.meter.count


@listed_in(LAYERS)
class OwnNoise(Layer):
    def build(self):
        self.generator, self.numpy = torch.Generator().manual_seed(2), np.random.default_rng(3)

    def bend(self, x):
        return x + torch.rand(4, generator=self.generator) * self.numpy.random()


@listed_in(LAYERS)
class Cache(Layer):
    def build(self):
        self.view = self.weight.detach()[0]

    def bend(self, x):
        if not hasattr(self, "turned"):
            self.turned, self.column = torch.outer(mean(x), mean(x) + 1).t(), x.detach().repeat(1, 3)[0, ::3]
        return x @ self.turned + self.column + self.view.clone()


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Tally:
    count: int
    phase: Phase


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


@listed_in(LAYERS)
class NestedHelpers(Layer):
    def build(self):
        self.meters, self.slotted = {"all": [Meter(), Meter()]}, Slotted()
        self.meters["all"][0].inner = Meter()

    def bend(self, x):
        first, second = self.meters["all"]
        first.inner.count += 1
        second.total += mean(x)
        self.slotted.count += 2
        return x / self.slotted.count - second.total / first.inner.count


@listed_in(LAYERS)
class TypedAttributes(Layer):
    def build(self):
        self.phase, self.pair, self.left = Phase.EARLY, Pair(1, torch.zeros(4)), np.ma.array(np.arange(99.0))

    def bend(self, x):
        x = x * self.phase.value + self.pair.high / self.pair.low + float(self.left.mean()) / 50
        self.left[self.pair.low] = np.ma.masked
        self.phase, self.pair = Phase.LATE, Pair(self.pair.low + 1, mean(x))
        return x


@listed_in(LAYERS)
class ExtraState(Layer):
    def build(self):
        self.tally, self.steps = Tally(0, Phase.EARLY), 0

    def bend(self, x):
        self.steps += 1
        self.tally.count += 2
        self.tally.phase = Phase.LATE if self.steps > 2 else Phase.EARLY
        return x * self.tally.phase.value / self.steps + self.tally.count / 20

    def get_extra_state(self):
        return {"tally": self.tally, "steps": Pair(self.steps, range(self.steps))}

    def set_extra_state(self, state):
        self.tally, self.steps = state["tally"], state["steps"].low


@listed_in(LAYERS)
class Strides(Layer):
    def build(self):
        self.weight = nn.Parameter(self.weight.detach().t())
        self.register_buffer("row", torch.rand(1, 4).expand(3, 4))
        self.register_buffer("windows", torch.rand(7).unfold(0, 4, 1))
        self.register_buffer("turned", torch.rand(4, 4).t())

    def bend(self, x):
        self.row[0] += mean(x) / 9
        self.turned.mul_(0.9)
        return x @ (self.windows + self.turned).clone() / 4 + self.row[2]


@listed_in(LAYERS)
class LazyFlags(Layer):
    def build(self):
        self.register_buffer("phase", torch.randn(4, dtype=torch.cfloat).conj())
        self.register_buffer("negated", torch.randn(4, dtype=torch.cfloat).conj().imag)
        self.register_buffer("narrow", torch.rand(4).to(torch.float8_e4m3fnuz))

    def bend(self, x):
        self.phase.mul_(1j)
        self.negated.add_(0.1)
        self.late = (self.phase * 2).conj()
        return x + self.late.imag + self.negated + self.narrow.float()


@listed_in(LAYERS)
class Sparse(Layer):
    def build(self):
        twice = torch.sparse_coo_tensor([[0, 0, 2], [1, 1, 3]], torch.rand(3), (4, 4), check_invariants=True)
        self.register_buffer("edges", twice)
        self.register_buffer("rows", torch.rand(4, 4).tril().to_sparse_csr())
        self.register_buffer("growing", torch.eye(4).to_sparse())

    def bend(self, x):
        self.growing += torch.diag(mean(x)[:3], 1).to_sparse()
        self.rows.values().mul_(0.9)
        return x @ (self.edges.to_dense() + self.rows.to_dense() + self.growing.to_dense() / 4)


@listed_in(LAYERS)
class LateParameter(Layer):
    def bend(self, x):
        if not hasattr(self, "shift"):
            self.shift = nn.Parameter(mean(x), requires_grad=False)
        return x + self.shift


@listed_in(LAYERS)
def normed():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))


def matrices(model):
    return [each for each in model.parameters() if each.dim() == 2]


def vectors(model):
    return [each for each in model.parameters() if each.dim() != 2]


class Odd:
    """An optimizer or several, those that a scheduler can be given, and what a script does around a step."""

    def __init__(self, given, scheduled=None, before=None, after=None):
        self.given, self.all = given, given if isinstance(given, list) else [given]
        self.scheduled = self.all if scheduled is None else scheduled
        self.before, self.after = before or (lambda step: None), after or (lambda step: None)


@listed_in(OPTIMIZERS)
def adagrad(model):
    return Odd(Adagrad(model.parameters(), 0.05))


@listed_in(OPTIMIZERS)
def listed(model):
    return Odd([Muon(matrices(model), 0.02), AdamW(vectors(model), 0.01)])


class Both:
    def __init__(self, model):
        self.first, self.second = SGD(matrices(model), 0.05, 0.9), AdamW(vectors(model), 0.01)
        self.param_groups, self.tally = (
            self.first.param_groups + self.second.param_groups,
            Tally(0, Phase.EARLY),
        )

    def step(self):
        self.tally.count += 1
        self.param_groups[-1]["eps"] = 0.001 * self.tally.count
        self.first.step(), self.second.step()

    def state_dict(self):
        return {"first": self.first.state_dict(), "second": self.second.state_dict(), "n": self.tally.count}

    def load_state_dict(self, saved):
        self.first.load_state_dict(saved["first"]), self.second.load_state_dict(saved["second"])
        self.tally.count = saved["n"]


@listed_in(OPTIMIZERS)
def both(model):
    return Odd(wrapper := Both(model), [wrapper.first, wrapper.second])


class Chain:
    def __init__(self, *chained):
        self.chained, self.param_groups = chained, [group for each in chained for group in each.param_groups]

    def step(self):
        for group in self.param_groups:
            group["lr"] *= 0.95
        for each in self.chained:
            each.step()

    def state_dict(self):
        return [each.state_dict() for each in self.chained]

    def load_state_dict(self, saved):
        for each, state in zip(self.chained, saved, strict=True):
            each.load_state_dict(state)


@listed_in(OPTIMIZERS)
def chain(model):
    return Odd(wrapper := Chain(Adam(matrices(model), 0.01), Adam(vectors(model), 0.02)), wrapper.chained)


class Masters:
    def __init__(self, model):
        self.live = list(model.parameters())
        self.flat = nn.Parameter(torch.cat([each.detach().double().flatten() for each in self.live]))
        self.inner = Adam([self.flat], 0.01)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        self.flat.grad = torch.cat([each.grad.double().flatten() for each in self.live])
        self.inner.step()
        for each, part in zip(self.live, self.flat.split([each.numel() for each in self.live]), strict=True):
            each.copy_(part.view(each.shape))


@listed_in(OPTIMIZERS)
def masters(model):
    return Odd(wrapper := Masters(model), [wrapper.inner])


class Lookahead(torch.optim.Optimizer):
    """Keys its slow weights by address, and has a load_state_dict that fails."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.slow, self.first_norm = inner, inner.param_groups, {}, None

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for each in self.param_groups[0]["params"]:
            self.first_norm = self.first_norm or float(each.norm())
            each.copy_(self.slow.setdefault(id(each), each.clone()).lerp_(each, 1 / (1 + self.first_norm)))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow}


@listed_in(OPTIMIZERS)
def lookahead(model):
    return Odd(wrapper := Lookahead(Adam(model.parameters(), 0.02)), [wrapper.inner])


class Remembering(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "shape": math.tanh})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        self.state["total"] = self.state.get("total", 0) + self.steps
        (group,) = self.param_groups
        for each in group["params"]:
            state = self.state[each]
            state.setdefault("recent", collections.deque(maxlen=2)).append(each.grad.double())
            state["sign"] = "same" if state.get("sign") == "other" else "other"
            factor = group["shape"](self.state["total"] / 9) / len(state["sign"])
            each.sub_(sum(state["recent"]).float() * group["lr"] * factor)


@listed_in(OPTIMIZERS)
def remembering(model):
    return Odd(Remembering(model.parameters()))


@listed_in(OPTIMIZERS)
def tensor_settings(model):
    rate, betas = torch.tensor(0.02), (torch.tensor(0.9), torch.tensor(0.99))
    optimizer = Adam(model.parameters(), rate, betas)
    (group,) = optimizer.param_groups

    def before(step):
        rate.mul_(0.9), betas[0].fill_(0.9 / step)
        group["eps"] *= 4

    return Odd(optimizer, before=before)


@listed_in(OPTIMIZERS)
def rates_from_a_table(model):
    table = torch.tensor([0.05, 0.03, 0.01])
    optimizer = SGD(model.parameters(), table[0])
    return Odd(optimizer, [], before=lambda step: optimizer.param_groups[0].update(lr=table[step % 3]))


@listed_in(OPTIMIZERS)
def added_groups(model):
    first, second, *rest = model.parameters()
    optimizer = Adam(rest, 0.02)
    return Odd(
        optimizer,
        [],
        before=lambda step: step == 2 and optimizer.add_param_group({"params": first, "lr": 0.01}),
        after=lambda step: step == 5 and optimizer.param_groups[0]["params"].append(second),
    )


@listed_in(SCHEDULERS)
def none(optimizer):
    return None


@listed_in(SCHEDULERS)
def sequential(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.3), lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]
        self.then = self.then or lr_scheduler.ExponentialLR(self.optimizer, 0.7)
        self.then.step()
        return self.then.get_last_lr()


@listed_in(SCHEDULERS)
def nested(optimizer):
    return WarmUp(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 9))


@listed_in(SCHEDULERS)
def nested_late(optimizer):
    return WarmUp(optimizer, None)


@listed_in(SCHEDULERS)
class Jittered(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.python, self.numpy = random.Random(1), np.random.default_rng(2)
        self.curve, self.phase, self.opt = lambda step: 1 / (1 + step), self.rise, optimizer
        super().__init__(optimizer)

    def rise(self):
        self.phase = self.fall if self.last_epoch == 2 else self.phase
        return self.python.random()

    def fall(self):
        return self.curve(self.last_epoch) + self.numpy.random()

    def get_lr(self):
        factor = self.phase()
        return [rate * factor for rate in self.base_lrs]


def build(layers, optimizer, scheduler):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(4, 4), *(LAYERS[name]() for name in layers), nn.Linear(4, 1))
    odd = OPTIMIZERS[optimizer](model)
    return model, odd, [each for each in map(SCHEDULERS[scheduler], odd.scheduled) if each]


def samples():
    return torch.randn(96, 4, generator=torch.Generator().manual_seed(0))


def loss_of(model, x):
    return (model(x) - x[:, :1]).square().mean()
