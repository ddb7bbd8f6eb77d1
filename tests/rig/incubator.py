"""Starts agents from a process that has imported torch already, which would else be most of the tests' time.

They are still separate processes that run the real command. This file is also that process's script.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

_MAX_PACKET_BYTES = 2**20


class Process:
    """The part of Popen that the tests use."""

    def __init__(self, command, out, err, folder, env):
        self.args, self.returncode = list(map(str, command)), None
        self._exit_file = Path(f"{out}.exit")
        request = {"argv": self.args, "out": str(out), "err": str(err), "folder": str(folder), "env": env}
        _incubator().send(json.dumps(request).encode())
        self.pid = int(_incubator().recv(64))

    def poll(self):
        if self.returncode is None and self._exit_file.exists():
            self.returncode = int(self._exit_file.read_text())
        return self.returncode

    def wait(self, timeout=200):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _incubator():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-u", "-P", __file__, str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    atexit.register(lambda: (process.kill(), process.wait()))
    return ours


def _serve(requests):
    """Returns a request in each child."""
    exit_files = {}
    while True:
        if select.select([requests], [], [], 0.01)[0]:
            if not (packet := requests.recv(_MAX_PACKET_BYTES)):
                os._exit(0)
            request = json.loads(packet)
            if (pid := os.fork()) == 0:
                requests.close()
                return request
            exit_files[pid] = f"{request['out']}.exit"
            requests.send(str(pid).encode())
        while exit_files and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            staged = Path(f"{exit_files[ended[0]]}.partial")
            staged.write_text(str(os.waitstatus_to_exitcode(ended[1])))
            staged.replace(exit_files.pop(ended[0]))


def _become(request):
    if name := request["env"].get("NETWORK_NAMESPACE"):
        with open(f"/run/netns/{name}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.setsid()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["env"])
    for name, target in (("out", 1), ("err", 2)):
        with open(request[name], "a") as file:
            os.dup2(file.fileno(), target)


class _ForkServer:
    """Stands in for the first Popen of the agent's fork server. It is forked before the agent has threads."""

    def __init__(self):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid, self.returncode = os.fork(), None
        if self.pid == 0:
            self._channel.close()
            self._run(theirs)
        theirs.close()

    def start(self, argv, pass_fds, env, start_new_session):
        launcher.subprocess = subprocess
        with self._channel:
            socket.send_fds(self._channel, [json.dumps(env).encode()], pass_fds)
        return self

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode

    @staticmethod
    def _run(channel):
        os.setsid()
        with channel:
            packet, fds, _, _ = socket.recv_fds(channel, _MAX_PACKET_BYTES, 1)
        if not packet:
            os._exit(0)
        os.environ.update(json.loads(packet))
        sys.argv = ["-c", str(fds[0])]
        forkserver.main()
        sys.exit()


if __name__ == "__main__":
    gc.disable()
    import torch._dynamo
    import torch.distributed.fsdp  # noqa: F401

    import outlast.cli.commands.run
    import outlast.daemon.agent.elastic
    import outlast.storage.backends.s3
    import outlast.trainer
    from outlast.daemon.workers import forkserver, launcher

    gc.freeze()
    gc.enable()
    _become(wanted := _serve(socket.socket(fileno=int(sys.argv[1]))))
    if "outlast.cli" in wanted["argv"]:
        launcher.subprocess = types.SimpleNamespace(Popen=_ForkServer().start)
        sys.exit(outlast.cli.main(wanted["argv"][wanted["argv"].index("outlast.cli") + 1 :]))
    sys.argv = wanted["argv"][2:]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
