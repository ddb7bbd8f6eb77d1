"""Stands in for the agent's rank processes, and for their health checks."""

import collections
import signal
from types import SimpleNamespace

from outlast.daemon.health import failures
from outlast.daemon.net.message_socket import MessageSocket
from outlast.daemon.net.protocol import NodeStatus
from outlast.daemon.workers.node import Exit
from outlast.daemon.workers.tracked_rank import TrackedRank
from outlast.ops.ipc.messages import Crashed
from outlast.ops.ipc.rank_progress import RankProgress

from .rank import ModelRank, PeerLost
from .scheduler import Process

# A pass of the agent's loop takes time, or one that spins would stop the clock.
_TICK_S = 0.0005
# With many connections it takes longer, so that a large job's coordinator reads its messages in batches.
_SOCKET_S = 0.00002


class SimulatedRank(TrackedRank):
    pid = 0

    def __init__(self, node, number, in_world, slot_fd, is_late):
        super().__init__(number, in_world, slot_fd, is_late)
        self._node, self.progress = node, RankProgress()
        self._process = Process(f"rank {number}", node.host)
        self._model = ModelRank(node.job, node.host, self.progress, slot_fd, self._report)
        node.job.scheduler.spawn(self._run, self._process)

    def send(self, message):
        self.remember(message)
        if not self._process.is_dead:
            self._node.job.trace(self._node.host, f"to rank {self.number}", message)
            self._model.deliver(message)

    def signal(self, number):
        self._exit(-number)

    def _run(self):
        try:
            self._exit(self._model.run())
        except PeerLost:
            self._report(
                Crashed(
                    message="Connection closed by peer", traceback="", out_of_memory=False, exit_code=None
                )
            )
            self._exit(1)

    def _report(self, message):
        self._node.job.trace(self._node.host, f"from rank {self.number}", message)
        self._node.inbox.append((self, message))
        self._node.wake()

    def _exit(self, code):
        if not self._process.is_dead:
            self._process.is_dead = True
            self._report(Exit(code))
            if self._model.group and code:
                self._model.group.close()


class SimulatedNode:
    can_launch = True

    def __init__(self, job, host, size):
        self.job, self.host = job, host
        self.ranks, self.restarts, self.store = {}, 0, ("", 0)
        self.inbox, self._is_woken = collections.deque(), False
        self.memory = SimpleNamespace(held=(), port=0, admit_run=lambda run_id: None)
        # The next pass of the agent's loop blocks for this long, as in a stack dump.
        self.stall_s = 0
        self._slots = [job.new_slot() for _ in range(size)]

    @property
    def active(self):
        return [rank for rank in self.ranks.values() if rank.is_active]

    @property
    def is_empty(self):
        return all(rank.exit_code is not None for rank in self.ranks.values())

    def start(self, environments, is_late):
        for number, environment in environments.items():
            self._launch(number, environment["RANK"], is_late)

    def replace(self, rank):
        return self._launch(rank.number, rank.in_world, is_late=True)

    def kill(self, rank):
        rank.is_exit_expected = True
        rank.signal(signal.SIGKILL)

    def wake(self):
        self._is_woken = True
        self.host.activity.notify()

    def poll(self, timeout_s, others):
        if stall_s := self.stall_s:
            self.job.scheduler.block(stall_s)
            self.stall_s = 0
        sockets = [each.socket if isinstance(each, MessageSocket) else each for each in others]

        def has_input():
            return self._is_woken or any([each.is_readable() for each in sockets])  # noqa: C419

        if has_input() or timeout_s < _TICK_S:
            self.job.scheduler.block(_TICK_S)
        else:
            self.host.activity.wait_for(has_input, timeout_s)
        if (pass_s := len(sockets) * _SOCKET_S) > _TICK_S:
            self.job.scheduler.block(pass_s)
        self._is_woken = False
        while self.inbox:
            rank, message = self.inbox.popleft()
            if isinstance(message, Exit):
                rank.exit_code = message.code
            yield rank, message

    def _launch(self, number, in_world, is_late):
        self.ranks[number] = SimulatedRank(self, number, in_world, self._slots[number], is_late)
        return self.ranks[number]


class SimulatedHealth:
    """It finds no hang, so every wait has to end through the protocol alone."""

    def __init__(self, node):
        self._node = node

    def diagnose(self, rank, ending):
        return failures.crash(rank, ending.message if isinstance(ending, Crashed) else str(ending))

    def check(self, job_status, now):
        return None

    def status(self, unreachable, is_stopping):
        step = min((rank.progress.step for rank in self._node.ranks.values()), default=0) - 1
        return NodeStatus(step=max(0, step), unreachable=unreachable)
