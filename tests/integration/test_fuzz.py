"""Our parsers, fed with real data in which one part has been replaced. Each must give an error of its own."""

import contextlib
import json
import os
import shutil
import socket
import ssl
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import torch
import xxhash
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from outlast.cli.commands import run
from outlast.cli.common.parsing import Parser
from outlast.cli.launch import run_flags
from outlast.daemon.net import protocol
from outlast.daemon.net.message_socket import MessageSocket
from outlast.daemon.net.trust import PublishedTrust
from outlast.ops import OutlastError, memfd
from outlast.ops.errors import UsageError
from outlast.ops.ipc import messages
from outlast.ops.ipc.framing import frame
from outlast.storage import Journal, open_store
from outlast.storage.checkpoint import codec
from outlast.storage.checkpoint.in_memory import BufferLayout, MemoryReader
from outlast.storage.checkpoint.manifest import Damaged, describe
from outlast.storage.checkpoint.reader import Reader
from outlast.storage.run.record import Peer
from rig.jobs import outlast

STORED_RUN = Path(__file__).parents[1] / "stored_runs/format-1"
EDGES = [-1, 0, 1, 2**31, 2**62, 2**63 - 1, -(2**63), 1e308, -1e308, "", "F64", "../x", "/etc/x", "a\0\n\x1b"]
TAGS = ["tensor", "complex", "array", "scalar", "int", "float", "bytes", "deque", "defaultdict", "dtype"]
TAGS += ["device", "size", "set", "tuple", "dict", "counter"]
values = st.recursive(
    st.sampled_from([None, True, *EDGES]) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(TAGS), inner, max_size=1),
    max_leaves=4,
)


pytestmark = pytest.mark.fuzz


def examples(count):
    """`make soak` sets FUZZ_FACTOR. Shrinking would take minutes."""
    return settings(max_examples=count * int(os.environ.get("FUZZ_FACTOR", 1)), phases=[Phase.generate])


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate(data, value):
    """Most often with a value of the same type, which gets past the decoder."""
    parent, key = data.draw(st.randoms(use_true_random=True)).choice(list(places(value)))
    alike = [each for each in EDGES if type(each) is type(parent[key])]
    change = data.draw(st.sampled_from(["alike", "alike", "other", "drop"]))
    if change == "drop":
        del parent[key]
    else:
        parent[key] = data.draw(st.sampled_from(alike) if alike and change == "alike" else values)
    return value


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


@contextlib.contextmanager
def copy_of_run():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(shutil.copytree(STORED_RUN, f"{folder}/run"))


@examples(100)
@given(st.data(), st.sampled_from(["journal", "journal", "nodes", "events", "history"]))
def test_every_reading_command_explains_a_bad_record(data, folder):
    with copy_of_run() as url:
        lines = (path := max((url / folder).iterdir())).read_bytes().splitlines()
        number = data.draw(st.integers(0, len(lines) - 1))
        stored = mutate(data, json.loads(lines[number]))
        if "record" in stored and "record_hash" in stored:
            stored["record_hash"] = xxhash.xxh3_64_hexdigest(compact(stored["record"]))
        path.write_bytes(b"\n".join([*lines[:number], compact(stored), *lines[number + 1 :]]))
        for verb, *flags in (["status"], ["events"], ["checkpoints"], ["report", "-o", url / "report.html"]):
            result = outlast(verb, url, *flags)
            assert result.code == 0 or (result.code in (2, 70) and result.err.startswith("error: "))


def read_altered(url, alter_manifest, alter_file=lambda data: data):
    """With hashes that match, as a program other than ours might write them."""
    store = open_store(url)
    ref = Journal(store).read().checkpoints[-1]
    manifest = json.loads(store.read(f"{ref.folder}/manifest.json"))
    name = min(manifest["files"])
    store.write(f"{ref.folder}/{name}", data := alter_file(store.read(f"{ref.folder}/{name}")))
    manifest["files"][name] = msgspec.to_builtins(describe(data))
    store.write(f"{ref.folder}/manifest.json", data := compact(alter_manifest(manifest)))
    return Reader(store, replace(ref, manifest_hash=describe(data).hash)).read()


@examples(100)
@given(st.data(), st.booleans())
def test_a_bad_manifest_or_tensor_file_is_called_damaged(data, in_file):
    def alter_file(file):
        end = 8 + int.from_bytes(file[:8], "little")
        header = compact(mutate(data, json.loads(file[8:end])))
        return len(header).to_bytes(8, "little") + header + file[end:]

    with copy_of_run() as url, contextlib.suppress(Damaged):
        read_altered(url, *[lambda same: same, alter_file] if in_file else [lambda each: mutate(data, each)])


@pytest.mark.parametrize(
    "name", ["../../outside.safetensors", "/outside.safetensors", "a/b.safetensors", ".."]
)
def test_a_manifest_cannot_name_a_file_outside_its_run(name):
    def renamed(manifest):
        return json.loads(json.dumps(manifest).replace(min(manifest["files"]), name))

    with copy_of_run() as url, pytest.raises(Damaged, match="outside its checkpoint"):
        read_altered(url, renamed)


def test_a_manifest_cannot_claim_memory_that_its_files_do_not_hold():
    def inflated(manifest):
        entry = manifest["tensors"][min(manifest["tensors"])]
        entry["shape"], file = [2**40], entry["pieces"][0][0]
        entry["pieces"], manifest["files"][file]["size"] = [[file, [0], [2**40]]], 2**50
        return manifest

    with copy_of_run() as url, pytest.raises(Damaged, match="size"):
        read_altered(url, inflated)


def test_a_journal_cannot_name_a_folder_outside_its_run():
    with copy_of_run() as url:
        record = (journal := Journal(open_store(url))).read()
        journal.append(replace(record, checkpoints=(replace(record.checkpoints[0], folder="../other"),)))
        assert "outside the run" in outlast("verify", url).err


@examples(500)
@given(values | st.builds(lambda tag, body: {tag: body}, st.sampled_from(TAGS), values))
def test_the_codec_gives_a_value_or_a_value_error(tree):
    with contextlib.suppress(ValueError):
        codec.decode(compact(tree), {"": torch.ones(3, dtype=torch.bfloat16)}.__getitem__)


POSITION = messages.Position(0, 1, 2)
LABEL = messages.Label(run_id="", source="salvage", position=POSITION, phase=0, skips=(), splits=(), shards=1)
MESSAGES = [
    protocol.RankMessage(0, messages.Ready(position=POSITION, served_step=1, skips=(messages.Span(1, 2),))),
    protocol.RankMessage(
        0, messages.StepDone(1, {"step": 1, "loss": 0.5}, (messages.ComputeTime(1, 1.0),), 0.0)
    ),
    protocol.Failed(0, messages.Fault(kind="crash", step=1, message="")),
    protocol.Peers((Peer("a", "b", "c", 1),)),
    protocol.Successors(Peer("a", "b", "c", 1), 1, (Peer("d", "e", "f", 2),)),
    protocol.SendToRank(
        0, messages.Plan(run_id="", term=1, generation=1, world_size=1, position=POSITION, action="train")
    ),
    protocol.JobStatus(),
    protocol.Idle(1, (messages.Held(LABEL, 0),)),
]


@examples(100)
@given(st.data(), st.sampled_from(MESSAGES), st.binary(max_size=12))
def test_a_message_socket_delivers_what_came_before_a_bad_message_and_then_closes(data, message, noise):
    body = msgspec.msgpack.encode(mutate(data, msgspec.msgpack.decode(frame(message)[4:])))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = MessageSocket(ours, protocol.FromNode | protocol.ToNode, max_bytes=4096)
        theirs.sendall(frame(message) + len(body).to_bytes(4, "little") + body + noise + b"\xff" * 5000)
        assert channel.receive()[0] == message
        assert channel.is_garbled and not channel.is_open


def without_tuples(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))


@examples(200)
@given(st.data())
def test_a_bad_index_of_a_snapshot_in_memory_is_called_damaged(data):
    tree, tensors = codec.encode({"weight": torch.ones(2, 3), "step": torch.tensor(7)})
    layout = BufferLayout(tensors)
    body = msgspec.msgpack.encode((tree, b"null", mutate(data, without_tuples(layout.entries))))

    def open_buffer(_):
        os.ftruncate(fd := memfd.create("snapshot"), layout.size)
        return fd

    with contextlib.suppress(Damaged):
        MemoryReader(1, 0, lambda _: xxhash.xxh3_64_digest(body) + body, open_buffer).read()


@examples(100)
@given(st.integers(0, 400), st.integers(0, 40), st.binary(max_size=8), st.booleans())
def test_a_damaged_certificate_raises_nothing(start, length, noise, is_server):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        ours, theirs = (PublishedTrust(open_store(folder), name * 12) for name in "ab")
        good = theirs.me.certificate
        open_store(folder).write(
            f"agents/{theirs.me.name}.pem", good[:start] + noise + good[start + length :]
        )
        context = ours.context_for(theirs.me.name, is_server)
        assert context is None or context.verify_mode == ssl.CERT_REQUIRED


URL_PARTS = ["/", "//", "@", ":", "?", "..", " ", "%2F", "\n", "é", "bucket", "-", "a.dfs.core.windows.net"]


@examples(300)
@given(st.sampled_from(["s3", "gs", "GCS", "az", "abfss"]), st.lists(st.sampled_from(URL_PARTS), max_size=6))
def test_a_url_gives_a_bucket_and_a_plain_prefix_or_is_refused(scheme, parts):
    def opened(*names):
        return names[-2:]

    # No cloud's client is imported, let alone started.
    stores = SimpleNamespace(S3Store=opened, GcsStore=opened, AzureStore=opened)
    modules = {f"outlast.storage.backends.{name}": stores for name in ("s3", "gcs", "azure")}
    with mock.patch.dict(sys.modules, modules), contextlib.suppress(UsageError):
        bucket, prefix = open_store(f"{scheme}://{''.join(parts)}")
        assert bucket.isascii() and not set(bucket) & set("/@:?% ")
        assert prefix.isprintable() and not (prefix and {"", ".", ".."} & set(prefix.split("/")))


typed = st.text(max_size=20) | st.text("0123456789:,=.-e smhGi[]~/", max_size=12)
typed |= st.sampled_from(
    ["9" * 5000, "1e999", "nan", "inf", "--", "~nobody-here", "a\0", "1" * 200 + "x", "٣", "²"]
)


@examples(500)
@given(st.sampled_from([flag for flag in (*run_flags.OWN, *run_flags.TORCHRUN) if flag.metavar]), typed)
def test_any_value_of_any_flag_is_taken_or_refused_by_name(flag, text):
    try:
        run.settings_of(
            run_flags.parse_flags(Parser(prog="outlast run"), [f"--{flag.name}={text}", __file__])
        )
    except OutlastError as error:
        assert error.exit_code == 2 and f"--{flag.name}" in str(error)
