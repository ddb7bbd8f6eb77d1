import contextlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

from outlast.cli import main

from . import incubator
from .waiting import wait_until

SCRIPTS = Path(__file__).parents[1] / "scripts"
OUTLAST = [sys.executable, "-m", "outlast.cli"]


def outlast(*arguments):
    """A verb that starts no rank, run in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(argument) for argument in arguments])
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())


def listed(verb, url):
    result = outlast(verb, url, "--json")
    assert result.code == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def saved_steps(url):
    return [checkpoint["step"] for checkpoint in listed("checkpoints", url)]


def fault(what, step, rank=0, where="loss", times=1, node=None):
    """For scripts/train.py: injects `what` into `rank` in the attempt at `step`. None means any."""
    return {"what": what, "step": step, "rank": rank, "where": where, "times": times, "node": node}


class _Objects:
    """The JSON objects in a growing file, by the word in front of each. No line is parsed twice."""

    def __init__(self, path, pattern):
        self._path, self._pattern, self._offset = path, re.compile(pattern, re.M), 0
        self._found, self._lock = {}, threading.Lock()

    def after(self, word):
        with self._lock, self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().rpartition(b"\n")
            self._offset += len(lines[0] + lines[1])
            for said, text in self._pattern.findall(lines[0].decode(errors="replace")):
                self._found.setdefault(said, []).append(text)
            found = self._found.get(word, [])
            found[:] = [json.loads(each) if isinstance(each, str) else each for each in found]
            return list(found)


class Job:
    """One `outlast run`, or one plain `python`, whose output can be read while it goes on."""

    def __init__(self, command, url, folder, number, env, incubated):
        self.url, self.folder = str(url), folder
        self._out, self._err = folder / f"out-{number}.txt", folder / f"err-{number}.txt"
        self._said = _Objects(self._out, r"^(\w+) (\{.*)$")
        self._events = _Objects(self._err, r'^()(\{"time": .*\})$')
        with self._out.open("w") as out, self._err.open("w") as err:
            if incubated:
                self.process = incubator.Process(command, self._out, self._err, folder, os.environ | env)
                return
            self.process = subprocess.Popen(
                command, stdout=out, stderr=err, cwd=folder, env=os.environ | env, start_new_session=True
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def events(self, *kinds):
        return [event for event in self._events.after("") if not kinds or event["kind"] in kinds]

    def said(self, word):
        """What the script printed as `word {json}`."""
        return self._said.after(word)

    @property
    def name(self):
        return f"{socket.gethostname()}-{self.process.pid}"

    @property
    def faults(self):
        return [event["cause"] for event in self.events("fault")]

    @property
    def weights(self):
        """The hash of the final state, on which every rank must agree."""
        (digest,) = {end["hash"] for end in self.said("end")}
        return digest

    def pid_of(self, rank):
        return [event["pid"] for event in self.events("rank_started") if event["rank"] == rank][-1]

    def wait_for(self, condition, what="a condition"):
        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"the job ended before {what}:\n{self.stderr}"
            return result

        return wait_until(check, what)

    def wait_for_step(self, step):
        self.wait_for(lambda: any(seen["number"] >= step for seen in self.said("step")), f"step {step}")

    def wait_for_event(self, kind, step=None):
        def found():
            return [event for event in self.events(kind) if step in (None, event["step"])]

        return self.wait_for(found, f"the event {kind}")[0]

    def wait_for_gate(self, count=1):
        self.wait_for(lambda: len(self.said("gate")) >= count, "the gate")

    def open_gate(self, step):
        (self.folder / f"open-{step}").touch()

    def get(self, path):
        url = self.events("started")[0]["metrics_url"].removesuffix("/metrics") + path
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.*)$", self.get("/metrics")[1], re.M)
        return found and float(found[1])

    def finish(self, code=0):
        assert self.process.wait(timeout=400) == code, self.stderr
        return self

    def error(self, code):
        """The one error that the job ends with."""
        self.finish(code)
        assert len(re.findall("^error: ", self.stderr, re.M)) == 1, self.stderr
        return self.stderr[re.search("^error: ", self.stderr, re.M).start() :]


class Node:
    """Starts jobs in one folder, and makes sure that they end with the test."""

    def __init__(self, folder):
        self.folder, self.url = folder, folder / "the run"
        self._jobs = []

    def run(self, *flags, ranks=2, url=None, script="train.py", prefix=(), env=None, cold=False, **options):
        """A `cold` agent is a new interpreter, which imports torch itself."""
        url = url or self.url
        agent = [*OUTLAST, "run", f"--nproc-per-node={ranks}", f"--run-url={url}", "--metrics-port=0"]
        return self.start(
            [*prefix, *agent, *map(str, flags), str(SCRIPTS / script), json.dumps(options)],
            url,
            env,
            incubated=not (cold or prefix),
        )

    def python(self, url=None, env=None, **options):
        url = url or self.url
        command = [sys.executable, "-u", str(SCRIPTS / "train.py"), json.dumps(options)]
        return self.start(command, url, {"OUTLAST_RUN_URL": str(url), **(env or {})}, incubated=True)

    def start(self, command, url=None, env=None, incubated=False):
        self._jobs.append(Job(command, url, self.folder, len(self._jobs), env or {}, incubated))
        return self._jobs[-1]

    def close(self):
        for job in self._jobs:
            job.process.kill()
            job.process.wait()
