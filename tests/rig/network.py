"""Hosts in network namespaces of their own, joined by a bridge, with a firewall between any two."""

import os
import shutil
import subprocess
import uuid

from .servers import lacking

HUB_ADDRESS = "10.77.0.254"


def _run(*command, text=None):
    subprocess.run(command, input=text, text=True, check=True)


class Network:
    def __init__(self, is_hub=False):
        """With `is_hub`, the bridge goes in this process's namespace, which must be a private one."""
        if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
            lacking("this test needs root, iproute2 and nftables")
        self._stem, self._names = f"outlast-{uuid.uuid4().hex[:8]}", []
        self.hub = [] if is_hub else self._add_namespace("hub")
        _run(*self.hub, "ip", "link", "add", "switch", "up", "type", "bridge")
        _run(*self.hub, "ip", "address", "add", f"{HUB_ADDRESS}/24", "dev", "switch")
        self._hosts, self._cut_hosts = {HUB_ADDRESS: self.hub}, set()

    def add_host(self):
        """Its address, and the command prefix that runs a program on it."""
        number = len(self._hosts)
        address, inside = f"10.77.0.{number}", self._add_namespace(number)
        peer = ["peer", "name", "eth0", "netns", self._names[-1]]
        _run(*self.hub, "ip", "link", "add", f"port{number}", "up", "master", "switch", "type", "veth", *peer)
        _run(*inside, "ip", "address", "add", f"{address}/24", "dev", "eth0")
        _run(*inside, "ip", "link", "set", "eth0", "up")
        self._hosts[address] = inside
        return address, inside

    def cut(self, source, target, how="drop"):
        """In one direction, and where the packets arrive, so that the sender learns nothing."""
        rule = f"ip saddr {source} meta l4proto tcp {how}"
        table = f"table ip cuts {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
        _run(*self._hosts[target], "nft", "-f", "-", text=table)
        self._cut_hosts.add(target)

    def heal(self):
        while self._cut_hosts:
            _run(*self._hosts[self._cut_hosts.pop()], "nft", "flush", "ruleset")

    def close(self):
        for name in self._names:
            _run("ip", "netns", "delete", name)

    def _add_namespace(self, suffix):
        _run("ip", "netns", "add", name := f"{self._stem}-{suffix}")
        self._names.append(name)
        inside = ["ip", "netns", "exec", name]
        _run(*inside, "ip", "link", "set", "lo", "up")
        return inside
