"""Two agents' memory on loopback, with the rank's side of it driven by hand."""

import os
import socket

import pytest

from outlast.daemon.memory import transfers
from outlast.daemon.memory.service import MemoryService
from outlast.daemon.net.network import SecretNetwork
from outlast.ops.ipc.messages import Held, InMemory, Label, Plan, Position
from outlast.storage.checkpoint.manifest import Damaged
from outlast.trainer.runtime.memory_client import MemoryClient
from rig.waiting import wait_until

SIZE = 5000
NETWORK = SecretNetwork(b"", print)


class Agent:
    def __init__(self, limit_bytes=None):
        self.warnings, self._listener = [], socket.create_server(("127.0.0.1", 0))
        self.service = MemoryService(lambda _: 2**30, limit_bytes, self.warnings.append)
        self.service.serve_nodes(NETWORK, self._listener)
        self.service.admit_run("run")
        self.address = "127.0.0.1", self.service.port

    @property
    def steps(self):
        return sorted(each.label.position.step for each in self.service.held)

    def start_rank(self, generation=1, keep=None):
        client = MemoryClient(self.service.connect(), lambda: None)
        client.follow(
            Plan(run_id="run", term=1, generation=generation, world_size=1, position=at(0), action="train")
        )
        client.keep = keep
        return client


def at(step):
    return Position(0, step, step)


def held_at(step, source="snapshot"):
    return Held(
        Label(run_id="run", source=source, position=at(step), phase=0, skips=(), splits=(), shards=1), 0
    )


def put(client, step, copy_to=None, buffer=None):
    number, fd = buffer = buffer or client.reserve(held_at(step), SIZE)
    os.pwrite(fd, bytes([step]) * SIZE, 0)
    client.seal(number, held_at(step), b"index", copy_to and copy_to.address)
    wait_until(lambda: not client.is_sealing(), "the seal")
    return buffer


def read(client, step, *holders):
    state = InMemory(
        held_at(step).label, (tuple(range(len(holders))),), tuple(each.address for each in holders)
    )
    assert client.read_index(state, 0) == b"index"
    return os.pread(client.open_buffer(state, 0), SIZE, 0)


def test_each_side_keeps_the_last_two_and_a_third_node_fetches_one():
    own, other, third = Agent(), Agent(), Agent()
    client = own.start_rank()
    first, second = put(client, 1, other), put(client, 2, other)
    put(client, 3, other, first)
    assert own.steps == other.steps == [2, 3] and first != second
    assert read(third.start_rank(), 3, other) == b"\3" * SIZE


def test_a_copy_that_is_cut_short_leaves_the_one_before(monkeypatch):
    own, other = Agent(), Agent()
    first = put(client := own.start_rank(), 1, other)
    put(client, 2, other)

    def send_half(connection, buffer):
        connection.sendall(buffer.data[: SIZE // 2])
        raise ConnectionResetError

    with monkeypatch.context() as patches:
        patches.setattr(transfers, "_send_bytes", send_half)
        put(client, 3, other, first)
    assert other.steps == [2]
    assert read(other.start_rank(2), 2) == b"\2" * SIZE


def test_a_flipped_bit_is_never_handed_out():
    own, other = Agent(), Agent()
    os.pwrite(put(own.start_rank(), 1, other)[1], b"\0", 77)
    assert read(own.start_rank(2), 1, own, other) == b"\1" * SIZE
    for agent in (own, other):
        agent.service.buffers.find(held_at(1))[0].data[9] ^= 4
    with pytest.raises(Damaged, match="checksum"):
        read(own.start_rank(3), 1, own, other)


def test_a_restart_keeps_what_it_was_restored_from_until_a_newer_state_is_whole():
    agent = Agent()
    put(client := agent.start_rank(), 1)
    put(client, 2)
    put(client := agent.start_rank(2, keep=at(1)), 3)
    assert agent.steps == [1, 3]
    client.keep = at(3)
    put(client, 4)
    assert agent.steps == [3, 4]


def test_a_salvage_that_a_rank_left_unfinished_is_made_by_the_next_and_only_once():
    agent, held = Agent(), held_at(5, "salvage")
    first, second, third = (agent.start_rank() for _ in range(3))
    assert first.reserve(held, SIZE)
    first._connection.close()
    second.seal(second.reserve(held, SIZE)[0], held, b"")
    assert third.reserve(held, SIZE) is None
    wait_until(lambda: agent.service.buffers.size == SIZE, "the first buffer to go")
    assert agent.service.held == (held,) and not agent.warnings


def test_too_little_room_is_reported_once():
    client = (agent := Agent(limit_bytes=SIZE)).start_rank()
    put(client, 1)
    assert [client.reserve(held_at(step), SIZE) for step in (2, 3)] == [None, None]
    assert len(agent.warnings) == 1 and agent.steps == [1]


def test_a_stranger_cannot_fetch_a_snapshot():
    with pytest.raises(transfers.Unavailable, match="certificate verify failed"):
        stranger = SecretNetwork(b"not the job's secret", print)
        transfers.fetch_index(stranger.connect, Agent().address, None)
