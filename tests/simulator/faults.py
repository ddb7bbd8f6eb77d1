"""The faults that a schedule is drawn from. Each returns False if it found no target."""

import contextlib
import functools
import signal

from outlast.cli.commands.rollback import _roll_back
from outlast.cli.commands.stop import _stop
from outlast.cli.common.requests import ask, new_request
from outlast.ops.errors import UsageError

from .job import HEARTBEAT_TIMEOUT_S
from .scheduler import Process


def kill_rank(job, agent):
    if not agent.node.active:
        return False
    job.chance.choice(agent.node.active).signal(signal.SIGKILL)


def kill_agent(job, agent):
    agent.end()


def lose_machine(job, agent):
    agent.end(is_silent=True)


def preempt(job, agent):
    agent.signals.preempt("the cloud wants the machine back")


def preempt_all(job, _):
    for agent in job.agents:
        preempt(job, agent)


def kill_all(job, _):
    for agent in list(job.agents):
        agent.end()


def freeze(job, agent):
    agent.host.frozen_until = job.scheduler.now + _duration_s(job)


def freeze_journal_writer(job, _):
    job.store.freeze_writer_s = 2 * _duration_s(job)


def reset_link(job, agent):
    links = [each for each in agent.host.sockets if not each.is_closed and each.peer.host is not agent.host]
    if not links:
        return False
    job.chance.choice(links).reset()


def partition(job, agent):
    if not (others := [other for other in job.agents if other is not agent]):
        return False
    seconds = _duration_s(job)
    for other in job.chance.choice([others, others[:1]]):
        job.network.cut(agent.host, other.host, seconds)


def slow_storage(job, agent):
    job.store.disturb(job.chance.choice([agent.host, None]), _duration_s(job), delay_s=1.5)


def flaky_storage(job, agent):
    job.store.disturb(job.chance.choice([agent.host, None]), _duration_s(job), failure_rate=0.3)


def storage_outage(job, agent):
    job.store.disturb(job.chance.choice([agent.host, None]), 2 * _duration_s(job), failure_rate=1)


def add_node(job, _):
    job.start_agent()


def nan_once(job, _):
    job.nans.append("nan")


def poison_weights(job, _):
    if job.fired["poison_weights"] >= 2:  # The fault policy gives up at the fourth rollback in a row.
        return False
    job.nans.append("poisoned")


def bad_batch(job, _):
    if len(job.bad_batches) >= 2:
        return False
    job.bad_batches.add(job.furthest_batch + 1)


def operator_save(job, _):
    _ask(job, "save", lambda _: None)


def operator_stop(job, _):
    _ask(job, "stop", functools.partial(_stop, job.store))


def operator_rollback(job, _):
    if not (record := job.invariants.record) or not record.checkpoints:
        return False
    step = job.chance.choice(record.checkpoints).step
    _ask(job, "rollback", functools.partial(_roll_back, step), step)


def _duration_s(job):
    """Shorter than the heartbeat timeout, about as long, or longer."""
    return job.chance.choice([0.5, 1.2, 2]) * HEARTBEAT_TIMEOUT_S * (0.5 + job.chance.random() / 2)


def _ask(job, action, edit, step=0):
    def operate():
        # The run may refuse, and the command fails if storage does.
        with contextlib.suppress(UsageError):
            ask(job.store, new_request(action, step), edit, timeout_s=600)
        job.operators -= 1

    job.operators += 1
    job.scheduler.spawn(operate, Process("operator"))


FAULTS = (
    kill_rank,
    kill_agent,
    lose_machine,
    preempt,
    preempt_all,
    kill_all,
    freeze,
    freeze_journal_writer,
    reset_link,
    partition,
    slow_storage,
    flaky_storage,
    storage_outage,
    add_node,
    nan_once,
    poison_weights,
    bad_batch,
    operator_save,
    operator_stop,
    operator_rollback,
)
