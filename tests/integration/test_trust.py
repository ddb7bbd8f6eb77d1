"""Mutual TLS between agents, on real sockets: who gets in, and what the others get."""

import contextlib
import select
import socket
import struct
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.daemon.control.election import HandshakeFailure
from outlast.daemon.control.run_state import Rules
from outlast.daemon.net import connections
from outlast.daemon.net.connections import NotAdmitted, TlsListener, Untrusted, connect
from outlast.daemon.net.discovery import JournalDiscovery
from outlast.daemon.net.message_socket import MessageSocket, close_gracefully
from outlast.daemon.net.network import RunNetwork
from outlast.daemon.net.protocol import HandshakeReply, HandshakeRequest, LogEvent
from outlast.daemon.net.trust import PublishedTrust, SecretTrust
from outlast.daemon.settings import Command, Pool, Settings
from outlast.ops.errors import RunInUse
from outlast.ops.ipc import framing
from outlast.storage import open_store
from outlast.storage.backends.store import StorageError
from outlast.storage.run.record import Retention
from outlast.storage.run.run import new_peer
from rig.waiting import wait_until

TIMEOUT_S = 30


class Server:
    def __init__(self, trust):
        self.trust, self.refusals = trust, []
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.listener = TlsListener(listener, trust, lambda _, why: self.refusals.append(why))
        self.address = "127.0.0.1", self.listener.port

    def accept(self):
        assert select.select([self.listener], [], [], TIMEOUT_S)[0]
        return self.listener.accept()[0]

    def admits(self, trust):
        with connect(trust, self.address, TIMEOUT_S) as ours, self.accept() as theirs:
            ours.sendall(b"hello")
            return theirs.recv(5) == b"hello" and theirs.version() == "TLSv1.3"

    def has_admitted_nobody(self):
        return not select.select([self.listener], [], [], 0)[0]


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "run")


@pytest.fixture
def serve():
    servers = []
    yield lambda trust: servers.append(Server(trust)) or servers[-1]
    for server in servers:
        server.listener.close()


def member(store):
    trust = PublishedTrust(store, new_peer().id)
    trust.publish()
    return trust


def break_storage(store):
    def fail(*_):
        raise StorageError("it is down", refused=False)

    store.read = store.keys = fail


def test_only_a_published_certificate_gets_in(store, serve):
    server, friend = serve(member(store)), member(store)
    with pytest.raises(NotAdmitted):
        connect(PublishedTrust(store, new_peer().id), server.address, TIMEOUT_S)
    with pytest.raises(Untrusted):  # It has a member's name, and a key of its own.
        connect(PublishedTrust(store, friend.me.name), server.address, TIMEOUT_S)
    wait_until(lambda: len(server.refusals) == 2, "both refusals")
    assert sorted(server.refusals) == [
        "its TLS handshake failed",
        "its certificate is not published in the run",
    ]
    assert server.has_admitted_nobody() and server.admits(friend)


@pytest.mark.parametrize("takes_a_members_name", [False, True])
def test_a_server_that_is_no_member_is_not_talked_to(store, serve, takes_a_members_name):
    name = member(store).me.name if takes_a_members_name else new_peer().id
    impostor = serve(PublishedTrust(store, name))
    with pytest.raises(Untrusted):
        connect(member(store), impostor.address, TIMEOUT_S)
    assert impostor.has_admitted_nobody()


@pytest.mark.parametrize("content", [b"", b"nonsense", b"\xff" * 10, b"-----BEGIN CERTIFICATE-----\n" * 999])
def test_a_damaged_certificate_admits_nobody(store, serve, content):
    server, damaged = serve(member(store)), member(store)
    store.write(f"agents/{damaged.me.name}.pem", content)
    with pytest.raises(NotAdmitted):
        connect(damaged, server.address, TIMEOUT_S)


def test_a_secret_admits_only_those_who_have_it(serve):
    server = serve(SecretTrust(b"the one that the job has"))
    for other in (b"", b"another one"):
        with pytest.raises(Untrusted):
            connect(SecretTrust(other), server.address, TIMEOUT_S)
    assert server.has_admitted_nobody() and server.admits(SecretTrust(b"the one that the job has"))


def test_known_agents_connect_while_storage_is_down(store, serve):
    server, has_met, has_learned, new = serve(member(store)), member(store), member(store), member(store)
    assert server.admits(has_met)
    server.trust.learn([has_learned.me.name], [], after_s=0)
    has_learned.learn([], [server.trust.me.name], after_s=0)
    wait_until(lambda: has_learned.me.name in server.trust._known and has_learned._known, "the reads")
    break_storage(store)
    assert server.admits(has_met) and server.admits(has_learned)
    with pytest.raises(ConnectionResetError):
        connect(new, server.address, TIMEOUT_S)
    assert not server.refusals


def test_a_caller_that_resets_its_connection_before_the_handshake_is_an_ordinary_error(store):
    context = member(store).context_for_strangers()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as caller:
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            plain = listener.accept()[0]
        assert select.select([plain], [], [], TIMEOUT_S)[0]
        with plain, pytest.raises(OSError):
            context.wrap_socket(plain, server_side=True)


def test_callers_do_not_pile_up_while_storage_hangs(store, serve, monkeypatch):
    monkeypatch.setattr("outlast.daemon.net.trust._MAX_WAIT_S", 0.1)
    monkeypatch.setattr(connections, "_TIMEOUT_S", 3600)
    server, new, keys, may_answer = serve(member(store)), member(store), store.keys, threading.Event()
    store.keys = lambda folder: may_answer.wait() and keys(folder)
    with contextlib.ExitStack() as held:
        held.callback(may_answer.set)
        callers = [held.enter_context(socket.create_connection(server.address)) for _ in range(20)]
        for caller in callers:
            framing.send(caller, connections._introduction(new))
        wait_until(lambda: len(select.select(callers, [], [], 0)[0]) == 19, "all but one to be turned away")
    assert server.admits(new)


def test_idle_and_stalled_connections_do_not_keep_a_member_out(store, serve, monkeypatch):
    monkeypatch.setattr(connections, "_TIMEOUT_S", 3600)
    server, friend = serve(member(store)), member(store)
    stalls = [b"", b"\x40", framing.frame(connections._introduction(friend))]
    with contextlib.ExitStack() as held:
        for number in range(2 * connections._MAX_PENDING):
            held.enter_context(socket.create_connection(server.address)).sendall(stalls[number % 3])
        assert server.admits(friend)


def test_made_up_names_share_their_requests_to_storage(store, serve):
    server, requests = serve(member(store)), []
    keys, read, may_answer = store.keys, store.read, threading.Event()
    store.keys = lambda *what: (requests.append(what), may_answer.wait(), keys(*what))[-1]
    store.read = lambda *what: (requests.append(what), read(*what))[-1]
    with contextlib.ExitStack() as held:
        callers = [held.enter_context(socket.create_connection(server.address)) for _ in range(50)]
        for caller in callers:
            framing.send(caller, HandshakeRequest(new_peer().id, "", 0, connections._USES_TLS))
        wait_until(lambda: len(server.listener._pending) == len(callers), "all to wait")
        may_answer.set()
        for caller in callers:
            framing.receive(caller, HandshakeRequest)
    assert set(requests) == {("agents",)} and len(requests) < 10


@pytest.mark.fuzz
def test_garbage_gets_nothing(store, serve):
    server, friend = serve(member(store)), member(store)
    names = st.sampled_from([friend.me.name, "../journal/0", ""]) | st.text()
    introductions = names.map(
        lambda name: framing.frame(HandshakeRequest(name, "", 0, connections._USES_TLS))
    )

    @given(st.just(b"") | introductions, st.binary())
    def send(start, rest):
        with socket.create_connection(server.address, TIMEOUT_S) as caller, contextlib.suppress(OSError):
            caller.sendall(start + rest)
            caller.shutdown(socket.SHUT_WR)
            while caller.recv(1 << 16):
                pass

    send()
    assert server.refusals and server.has_admitted_nobody() and server.admits(friend)


def test_large_messages_cross_while_another_thread_sends_and_survive_a_close(store, serve):
    server = serve(member(store))
    ours = MessageSocket(connect(member(store), server.address, TIMEOUT_S), LogEvent)
    theirs = MessageSocket(server.accept(), LogEvent)
    messages = [LogEvent({"number": number, "data": bytes(number % 7 * 50_000)}) for number in range(100)]
    sender = threading.Thread(target=lambda: [ours.send(message) for message in messages])
    sender.start()
    received, echoed = [], []

    def pump():
        for message in theirs.receive():
            received.append(message)
            theirs.send(message)
        echoed.extend(ours.receive())
        return len(echoed) == len(messages)

    wait_until(pump, "all messages", every_s=0)
    sender.join()
    assert received == echoed == messages
    theirs.send(messages[1])
    ours.finish_sending()
    assert wait_until(ours.receive, "the last message") == [messages[1]]
    close_gracefully([ours, theirs], TIMEOUT_S)


def test_an_agent_without_tls_is_told_why(store, serve):
    server = serve(member(store))
    with socket.create_connection(server.address, TIMEOUT_S) as old:
        framing.send(old, HandshakeRequest("node", server.trust.me.name, 1, {"Outlast": "0.1.0"}))
        assert "needs TLS" in framing.receive(old, HandshakeReply)[0].refusal
    assert server.has_admitted_nobody()


class TestCallingTheCoordinator:
    @pytest.fixture(autouse=True)
    def node(self, store):
        rules = Rules(script="train", retention=Retention())
        settings = Settings(
            command=Command("script", "train"), run_url=store.url, rules=rules, pool=Pool(max_nodes=2)
        )
        self.me = new_peer("127.0.0.1", 1)
        self.discovery = JournalDiscovery(
            settings, store, self.me, {}, RunNetwork(store, self.me, print), print
        )

    def call(self, peer):
        return self.discovery._connect(peer, 1, TIMEOUT_S)

    @contextlib.contextmanager
    def answering(self, data):
        def answer():
            with listener.accept()[0] as caller:
                framing.receive(caller, HandshakeRequest)
                caller.sendall(data)

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=answer).start()
            yield new_peer(*listener.getsockname())

    @pytest.mark.parametrize(
        "answer",
        [
            b"HTTP/1.1 400 Bad Request\r\n",
            *map(
                framing.frame, (HandshakeReply(False), HandshakeReply(True), HandshakeReply(True, "go away"))
            ),
        ],
    )
    def test_an_answer_in_the_clear_neither_deposes_it_nor_ends_the_node(self, store, answer):
        with self.answering(answer) as peer:
            PublishedTrust(store, peer.id).publish()
            assert self.call(peer) is HandshakeFailure.UNTRUSTED

    def test_one_of_an_older_release_ends_the_node_with_the_upgrade_step(self):
        with (
            self.answering(framing.frame(HandshakeReply(True, "torch differs"))) as peer,
            pytest.raises(RunInUse, match=r"(?s)older release.*Stop all"),
        ):
            self.call(peer)

    def test_a_node_publishes_its_certificate_again_if_it_was_deleted(self, store, serve):
        server = serve(member(store))
        store.delete(key := f"agents/{self.me.id}.pem")
        assert self.call(new_peer(*server.address)) is HandshakeFailure.UNTRUSTED
        assert store.read(key)
