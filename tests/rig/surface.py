"""Lists the public surface as facts, one a line, to compare with those that have been released.

At a release, run `python -m rig.surface` in `tests`. It adds the new facts to the file, and removes none.
"""

import argparse
import ast
import contextlib
import dataclasses
import dis
import functools
import http.client
import inspect
import json
import os
import re
import shutil
import socket
import tempfile
import tomllib
from importlib import import_module
from pathlib import Path
from unittest import mock

import msgspec

from outlast import ops, trainer
from outlast.cli.common.parsing import Parser
from outlast.cli.launch.run_flags import MAX_VALUE_CHARACTERS, parse_flags
from outlast.daemon.control.run_state import ending
from outlast.daemon.health.reporter import Reporter
from outlast.daemon.net.protocol import HandshakeReply, HandshakeRequest
from outlast.ops.errors import ExitCode, UsageError
from outlast.ops.ipc.framing import frame
from outlast.ops.schema.events import CAUSES
from outlast.ops.schema.stored import CheckpointRef, Split
from outlast.ops.schema.tally import Tally
from outlast.ops.telemetry.figures import JobFigures, NodeFigures
from outlast.ops.telemetry.metrics import Metrics
from outlast.storage import Journal, open_store
from outlast.trainer.common.seeding import Purpose, derive

from .isolation import isolate
from .jobs import listed, outlast
from .servers import ROOT
from .trainers import make_trainer, mean_square

RELEASED = ROOT / "tests/released/surface.txt"
# What a caller, or an old run, must supply. This list may shrink, and must not grow.
NEEDS = " needs only:"
STORED = {
    "ops.schema.stored": "CheckpointRef FrozenRef Piece Ranking Span Split TensorEntry",
    "ops.schema.tally": "Tally",
    "storage.checkpoint.manifest": "FileEntry Manifest",
    "storage.run.heartbeat": "Heartbeat Progress",
    "storage.run.journal": "_Entry",
    "storage.run.outsiders": "Outsider",
    "storage.run.record": "Answer Budget Peer RunRecord",
    "storage.run.requests": "Request",
    "trainer.data.streams": "Mark",
}
# The calls that take an event's kind as their first argument.
EMITTERS = {"emit", "_emit", "new_event", "note", "RankEvent"}


def facts_of(section):
    return {f"{section.__name__} {fact}" for fact in section()}


def assert_nothing_lost(section):
    released = [fact for fact in RELEASED.read_text().splitlines() if fact.split()[0] == section.__name__]
    assert released, f"{RELEASED.name} has no section {section.__name__}"
    facts = facts_of(section)
    if lost := [fact for fact in released if not _holds(fact, facts)]:
        raise AssertionError("\n  ".join(["These were released, and are gone or have changed:", *lost]))


def _holds(fact, facts):
    subject, needs, names = fact.partition(NEEDS)
    if not needs:
        return fact in facts
    now = [each.partition(NEEDS)[2] for each in facts if each.startswith(subject + NEEDS)]
    return any(set(each.split()) <= set(names.split()) for each in now)


def _needs(subject, names):
    return " ".join([subject + NEEDS, *names])


def python():
    for name, target in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"].items():
        module, _, function = target.partition(":")
        if callable(getattr(import_module(module), function, None)):
            yield f"entry point {name} = {target}"
    if issubclass(getattr(ops, "OutlastError", object), Exception):
        yield "outlast.ops exports OutlastError"
    for name in trainer.__all__:
        yield f"outlast.trainer exports {name}"
        thing = getattr(trainer, name)
        members = _members(thing) if inspect.isclass(thing) else []
        # Users implement a protocol, so a new method would break their classes.
        yield from [_needs(name, members)] if name == "Logger" else _signature(name, thing)
        for member in members:
            if inspect.isfunction(method := getattr(thing, member, None)):
                yield from _signature(f"{name}.{member}", method)
            else:
                yield f"{name}.{member}"


def _members(cls):
    names = {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}
    if cls in (trainer.Trainer, trainer.Guard):
        names |= {each.argval for each in dis.get_instructions(cls.__init__) if each.opname == "STORE_ATTR"}
    return sorted(name for name in names if not name.startswith("_") or name == "__len__")


def _signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for position, each in enumerate(parameters):
        place = position if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        place = f"{position}, {place}" if each.kind is each.POSITIONAL_ONLY else place
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({place}: {each.name}{default})"
        if not default and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            required.append(each.name)
    yield _needs(f"{name}()", required)


def command():
    top = _parser_of()
    yield from _arguments(top)
    (verbs,) = [action.choices for action in top._actions if action.choices]
    facts = {verb: set(_arguments(_parser_of(verb))) for verb in verbs}
    for verb in facts.keys() & {"run", "drill"}:
        facts[verb] |= set(_other_spellings(verb))
    if facts.get("drill", set()) >= facts["run"]:
        facts["drill"] = facts["drill"] - facts["run"] | {"takes all that run takes"}
    for name, text in parse_flags(Parser(), ["train.py"]).resolved.items():
        facts["run"].add(f"--{name} defaults to {text}")
    for verb in verbs:
        yield from (f"{verb} {fact}" for fact in facts[verb])
        with mock.patch.dict(os.environ, OUTLAST_RUN_URL="the-url"):
            if _parser_of(verb).get_default("url") == "the-url":
                yield f"{verb} URL from OUTLAST_RUN_URL"
    for _, _, call in _calls():
        text = call.args and getattr(call.args[0], "value", None)
        if _name_of(call) == "setting":
            yield f"plain python reads OUTLAST_{text}"
        elif text == "TORCH_ELASTIC_SHUTDOWN_TIMEOUT":
            yield f"run --shutdown-timeout from {text}"


def _parser_of(verb=None):
    """Stops the command at the moment when it would read its arguments."""
    parse, found = argparse.ArgumentParser.parse_args, []

    def intercept(parser, *arguments):
        if verb and parser.prog == "outlast":
            return parse(parser, *arguments)
        found.append(parser)
        raise UsageError("seen")

    with mock.patch.object(argparse.ArgumentParser, "parse_args", intercept):
        outlast(verb or "--help")
    return found[0]


def _arguments(parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    for position, action in enumerate(positionals):
        yield f"argument {position}: {_long_name(action)}{' ...' * (action.nargs == '...')}"
    for action in parser._actions:
        for flag in action.option_strings:
            name = _long_name(action)
            yield f"{flag} is {name}" if flag != name else flag + " VALUE" * (action.nargs != 0)
            if action.nargs != 0 and action.default is not None:
                yield f"{name} defaults to {action.default}"
    required = [action for action in parser._actions if action.required and action.nargs != "..."]
    yield _needs("call", map(_long_name, required))


def _long_name(action):
    long_flags = [flag for flag in action.option_strings if flag.startswith("--")]
    return (long_flags or action.option_strings or [action.metavar or action.dest])[0]


def _other_spellings(verb):
    """A spelling is read if a bad value in it is refused by name. The script is missing, so no run starts."""
    bad, script = "?" * (MAX_VALUE_CHARACTERS + 1), "/no/such/script.py"
    for flag in [_long_name(action) for action in _parser_of(verb)._actions if action.option_strings]:
        key = flag[2:].replace("-", "_")
        if "_" in key and f"{flag}: " in outlast(verb, f"--{key}={bad}", script).err:
            yield f"--{key} is {flag}"
        for variable in (f"OUTLAST_{key.upper()}", f"PET_{key.upper()}"):
            with mock.patch.dict(os.environ, {variable: bad}):
                if variable in outlast(verb, script).err:
                    yield f"{flag} from {variable}"


def exit_code():
    for code in ExitCode:
        yield f"{code.value} is {code.name}, with the event {ending(code, '')[1]}"
    yield f"{ops.OutlastError.exit_code:d} after an OutlastError"
    yield f"{outlast('--no-such-flag').code} after bad usage"


def metric():
    metrics = Metrics(NodeFigures(name="a", memory_limit_bytes=1), int)
    figures = dict.fromkeys((field.name for field in dataclasses.fields(JobFigures)), 1) | {
        "state": "training",
        "row": dict.fromkeys(["loss", "grad_norm", "lr/0", "train/a", "peak_memory_bytes"], 1),
        "validation": {"loss": 1},
        "faults": {},
        "checkpoint": CheckpointRef(folder="", step=1, cursor=1, time=1, size=1, manifest_hash=""),
        "slowdowns": {("a", 0): 2},
        "tally": Tally(useful_s=1),
    }
    metrics.job = JobFigures(**figures)
    for family in metrics.collect():
        for sample in family.samples:
            # The values of these labels are Outlast's own words, which queries name.
            labels = [
                f"{name}={value}" if name in ("cause", "phase", "state") else name
                for name, value in sorted(sample.labels.items())
            ]
            yield f"{sample.name}{{{','.join(labels)}}} {family.type}"


def event():
    """Read from the source, because most kinds need several nodes or a fault."""
    yield from (f"fault cause={cause}" for cause in CAUSES)
    endings = {ending(code, reason)[1] for code in ExitCode for reason in ("", "why")}
    calls = [
        (path, scope, call) for path, scope, call in _calls() if _name_of(call) in EMITTERS and call.args
    ]
    # A wrapper, such as `note`, adds fields of its own. A private one serves only its own file.
    added = {
        (scope.name, scope.name.startswith("_") and path): _fields(scope, call)
        for path, scope, call in calls
        if ast.unparse(call.args[0]) == "kind"
    }
    for path, scope, call in calls:
        name, first = _name_of(call), call.args[0]
        if isinstance(first, ast.Constant):
            kinds = {first.value}
        else:
            kinds = endings if "ending(" in ast.unparse(scope) else ()
        fields = _fields(scope, call) | added.get((name, name.startswith("_") and path), set())
        yield from kinds
        yield from (f"{kind} {field}" for kind in kinds for field in fields)


def _fields(scope, call):
    dicts = [each for each in call.args if isinstance(each, ast.Dict)]
    spread = {ast.unparse(each.value) for each in call.keywords if not each.arg}
    for node in ast.walk(scope) if spread else ():
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in spread:
            dicts.append(node.value)
    keys = [key for each in dicts for key in getattr(each, "keys", ()) if isinstance(key, ast.Constant)]
    return {each.arg for each in call.keywords if each.arg} | {key.value for key in keys}


@functools.cache
def _calls():
    """Each call in the package, with its file and the function that makes it."""
    return [
        (path, scope, node)
        for part in ("cli", "daemon", "ops", "storage", "trainer")
        for path in (ROOT / part).rglob("*.py")
        for scope in ast.walk(ast.parse(path.read_text()))
        if isinstance(scope, ast.FunctionDef)
        for node in ast.walk(scope)
        if isinstance(node, ast.Call)
    ]


def _name_of(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def stored():
    for module, names in STORED.items():
        for name in names.split():
            struct = msgspec.inspect.type_info(getattr(import_module(f"outlast.{module}"), name))
            yield f"{name} is {'an array' if struct.array_like else 'an object'}, tag={struct.tag}"
            yield _needs(name, [field.encode_name for field in struct.fields if field.required])
            for position, field in enumerate(struct.fields):
                yield f"{name}{f'[{position}]' * struct.array_like}.{field.encode_name}"
                for value in getattr(field.type, "values", ()):
                    yield f"{name}.{field.encode_name} may be {value}"


def seed():
    for purpose in Purpose:
        yield f"Purpose.{purpose.name} = {purpose.value}"
        for base, number in ((0, 0), (7, 2**40), (-1, 3)):
            yield f"derive({base}, {purpose.name}, {number}) = {derive(base, purpose, number)}"


def handshake():
    yield f"request {frame(HandshakeRequest(name='a', coordinator='b', term=3, traits={'c': 'd'}))}"
    yield f"welcome {frame(HandshakeReply(is_coordinator=True))}"
    yield f"refusal {frame(HandshakeReply(is_coordinator=False, refusal='no'))}"


def route():
    listener = socket.create_server(("127.0.0.1", 0))
    reporter = Reporter("a", mock.Mock(), None, int)
    reporter.serve(listener)
    reporter.show(is_ready=True)
    text = (ROOT / "docs/reference/monitoring.md").read_text() + RELEASED.read_text()
    for path in set(re.findall(r"^(?:\| `|route GET )(/[\w/-]+)", text, re.M)):
        with contextlib.closing(http.client.HTTPConnection(*listener.getsockname(), timeout=30)) as client:
            client.request("GET", path)
            if client.getresponse().status == 200:
                yield f"GET {path}"


def output():
    """The fields that each command prints under --json."""
    with tempfile.TemporaryDirectory() as folder:
        url = shutil.copytree(ROOT / "tests/stored_runs/format-1", f"{folder}/stored")
        journal = Journal(open_store(url))
        journal.append(msgspec.structs.replace(journal.read_existing(), splits=(Split(12, 2),)))
        for verb in ("status", "checkpoints", "verify", "save", "stop", "doctor", "rollback"):
            flags = ["--step=8"] * (verb == "rollback")
            for line in map(json.loads, outlast(verb, url, "--json", *flags).out.splitlines()):
                yield from (f"{verb} {field}" for field in _keys(line))
                if verb == "doctor":
                    yield f"doctor check={line.get('check')}"
        # Not the stored run's events, which `events` prints back whatever the code would write today.
        for each in listed("events", _eventful_run(Path(folder))):
            if each["kind"] not in ("save_delayed", "warning"):  # They come and go with the machine's load.
                yield from (f"events {each['kind']} {field}" for field in each)


def _keys(line):
    for key, value in line.items():
        yield key
        for item in value if isinstance(value, list) else ():
            yield from (f"{key}[].{inner}" for inner in item)


def _eventful_run(folder):
    def loss(model, batch):
        return mean_square(model, batch) * (float("nan") if model.training and 7 in batch[2] else 1)

    first = make_trainer(folder, url="first")
    first.fit(1)
    # No gain is as large as this `min_delta`, so patience runs out at the second validation.
    held_out = trainer.Batches(first.samples, 25)
    validation = trainer.Validation(held_out, every=4, best="loss", patience=1, min_delta=1000)
    for steps in (4, 12):
        second = make_trainer(folder, loss=loss, validation=validation, pretrained=str(first.url))
        second.fit(steps)
    return second.url


DECLARED = (python, command, exit_code, metric, event, stored, seed, handshake)
OBSERVED = (route, output)


def release():
    isolate()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    released = set(RELEASED.read_text().splitlines())
    new = {fact for section in (*DECLARED, *OBSERVED) for fact in facts_of(section)} - released
    RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(released | new)))
    print(f"added {len(new)} facts to {RELEASED}")


if __name__ == "__main__":
    release()
