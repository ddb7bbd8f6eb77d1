"""Callers that are not the run's agents, at the ports of a job that is training."""

import contextlib
import socket
from pathlib import Path

import pytest

from outlast.daemon.net.connections import NotAdmitted, Untrusted, connect
from outlast.daemon.net.protocol import HandshakeRequest
from outlast.daemon.net.trust import PublishedTrust
from outlast.ops.ipc.framing import frame
from outlast.storage import Journal, open_store
from outlast.storage.run.run import new_peer


def test_strangers_change_nothing_and_leave_one_warning(cluster, node):
    job = cluster("2", url=node.url)
    job.start(2)
    job.wait_for_training(2)
    store = open_store(job.url)
    record, coordinator = Journal(store).read(), job.coordinator
    address, (follower,) = ("127.0.0.1", record.coordinator.port), job.followers
    follower_id = next(peer.id for peer in record.nodes if peer.name == follower.name)

    with pytest.raises(NotAdmitted):
        connect(PublishedTrust(store, new_peer().id), address, 30)
    with pytest.raises(Untrusted):
        connect(PublishedTrust(store, follower_id), address, 30)
    in_the_clear = frame(HandshakeRequest("stranger", record.coordinator.id, record.term, {}))
    for data in (in_the_clear, b"GET / HTTP/1.1\r\n\r\n"):
        with socket.create_connection(address, 30) as caller, contextlib.suppress(ConnectionResetError):
            caller.sendall(data)
            assert coordinator.name.encode() not in caller.makefile("rb").read()
    job.wait_for_metric("outlast_node_refused_connections_total", 4)

    with contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection(address))
        job.kill(follower)
        job.add()
        job.wait_for_training(2, on=job.living)
    job.finish()
    stored = b"".join(path.read_bytes() for path in Path(job.url).rglob("*") if path.is_file())
    assert [event["term"] for event in job.events("elected")] == [1] and job.faults == ["node_lost"]
    (warning,) = job.events("warning")
    assert "refused a connection from 127.0.0.1" in warning["message"]
    assert b"BEGIN CERTIFICATE" in stored and b"PRIVATE KEY" not in stored + job.logs().encode()
    assert store.keys("agents") == [f"agents/{follower_id}.pem"]  # It was killed.
