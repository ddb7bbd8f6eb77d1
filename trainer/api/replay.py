"""`outlast replay`: runs a saved incident's batch again, and says where it first goes non-finite."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from ...ops.errors import ExitCode, UsageError
from ...ops.ipc.agent_channel import REPLAY_VARIABLE
from ...ops.ipc.messages import FromRank, Plan, Ready
from ...ops.ipc.rank_progress import RankProgress
from ...ops.schema.stored import CheckpointRef, Span
from ...storage.backends.urls import open_store
from ...storage.checkpoint.reader import Reader
from ...storage.checkpoint.shards import local_of
from ..common.containers import tensors_in, to_device
from ..common.results import unpack
from ..common.seeding import Purpose, derive, seed_all
from ..runtime.link import Link
from ..step.stepper import Computation
from .trainer_workload import TrainerWorkload


class ReplayLink(Link):
    """A link that does not open the run, so that a replay writes nothing to it."""

    def __init__(self) -> None:
        order = msgspec.json.decode(os.environ[REPLAY_VARIABLE], type=tuple[str, CheckpointRef, str])
        # `receipt` is a file to create, which tells `outlast replay` that the script ran the replay.
        url, self.incident, self.receipt = order
        super().__init__(RankProgress(), -1, url, "replay")

    def send(self, message: FromRank) -> None:
        pass

    def next_plan(self, ready: Ready) -> Plan:
        raise UsageError("a replay does not train.")

    def on_signal(self, number: int) -> None:
        pass


def replay(computation: Computation, workload: TrainerWorkload, link: ReplayLink) -> int:
    saved = Reader(open_store(link.url), link.incident).read(templates=workload.state.templates())
    workload.state.enter_loop()
    try:
        workload.state.load(saved, without=("optimizer", "optimization"))
    except UsageError as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"{reason}\nA replay needs the parameters that the run had.") from None
    incident = saved["incident"]
    print(f"Replaying step {incident['step']}, where {incident['message']}.")

    def examine(batch: Any, span: Span, samples: list[Any]) -> list[str]:
        seed_all(derive(computation.seed, Purpose.BEFORE_STEP, incident["step"]), computation.device)
        with workload.hooks.attempting(incident["step"]):
            seed_all(derive(computation.seed, Purpose.MICRO_BATCH, span.start), computation.device)
            return _examine(computation, to_device(batch, computation.device, fresh=True), samples)

    found = False
    for micro_batch in incident["micro_batches"]:
        stored, samples = micro_batch["batch"], micro_batch["samples"]
        span = Span(micro_batch["cursor"], micro_batch["cursor"] + len(samples))
        findings = examine(workload.feed.read_now(span) if stored is None else stored, span, samples)
        if findings and stored is not None:
            with contextlib.suppress(Exception):  # The data may not be on this machine.
                if not examine(workload.feed.read_now(span), span, samples):
                    print(
                        f"The samples {samples} go non-finite as they were stored, but not as they are now."
                    )
                    continue
        for finding in findings:
            print(finding)
        found |= bool(findings)
    if not found:
        print("It no longer goes non-finite: the loss and every gradient are finite.")
    Path(link.receipt).touch()
    return ExitCode.GAVE_UP if found else ExitCode.OK


def _examine(computation: Computation, batch: Any, samples: list[Any]) -> list[str]:
    findings: list[str] = []
    if where := _flaws(batch, samples):
        findings.append(f"The batch itself is not finite, in {where}.")
    forward: list[str] = []
    backward: list[str] = []
    computation.model.zero_grad()
    with _watching(computation.model, samples, forward, backward), torch.enable_grad():
        with computation.precision.autocast():
            value, _, _ = unpack(computation.loss(computation.model, batch), len(samples))
        if value.requires_grad:
            value.backward()
    bad = [
        name
        for name, p in computation.model.named_parameters()
        if p.grad is not None and not local_of(p.grad).isfinite().all()
    ]
    if value.isfinite() and not bad:
        return []
    if forward:
        findings.append(f"The first module whose output is not finite is {forward[0]}.")
    elif not value.isfinite():
        findings.append(
            f"Every module's output is finite, and the loss function makes {float(value)} of them."
        )
    elif backward:
        findings.append(
            f"The forward pass is finite. Going back, the first gradient that is not reaches {backward[0]}."
        )
    else:
        findings.append(
            f"The forward pass is finite. The gradient of {bad[-1]} is not, for some of {samples}."
        )
    return findings


@contextlib.contextmanager
def _watching(
    model: torch.nn.Module, samples: list[Any], forward: list[str], backward: list[str]
) -> Iterator[None]:
    def watch(label: str) -> Any:
        def note(found: list[str], value: Any) -> None:
            if where := _flaws(value, samples):
                found.append(f"{label}, for {where}")

        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            note(forward, output)
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(lambda gradient: note(backward, gradient))

        return hook

    with contextlib.ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for name, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_hook(watch(f"{name or 'the model'} ({type(module).__name__})"))
            )
        yield


def _flaws(value: Any, samples: list[Any]) -> str | None:
    """Describes which samples are not finite, taking each tensor's first dimension for the batch."""
    flawed = [~tensor.detach().isfinite() for tensor in tensors_in(value) if not tensor.isfinite().all()]
    if not flawed:
        return None
    by_sample = [
        mask.reshape(len(samples), -1).any(1) for mask in flawed if mask.shape[:1] == (len(samples),)
    ]
    if not by_sample:
        return f"some of the samples {samples}"
    named = [sample for index, sample in enumerate(samples) if any(rows[index] for rows in by_sample)]
    return f"the samples {named}"
