"""The address at which other nodes reach this one. The host's own name is never looked up."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable
from pathlib import Path

import psutil

from ...ops.errors import UsageError
from ..settings import Pool

LOOPBACK = "127.0.0.1"


def own_address(pool: Pool, warn: Callable[[str], None]) -> str:
    if pool.max_nodes == 1:
        return LOOPBACK
    if pool.local_addr:
        if address := resolve(pool.local_addr):
            if not is_local(address) or ipaddress.ip_address(address).is_unspecified:
                raise UsageError(f"--local-addr: {pool.local_addr} is not an address of this machine.")
            return address
        warn(f"--local-addr {pool.local_addr} does not resolve, so the address is taken from the routes")
    if pool.endpoint and names_loopback(pool.endpoint[0]):
        return LOOPBACK
    addresses = _addresses()
    chosen = [os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]]
    candidates = [
        *(address for name in chosen for address in addresses.get(name, ())),
        *_route_to(pool.endpoint),
        *(address for name in _default_interfaces() for address in addresses.get(name, ())),
        *(address for found in addresses.values() for address in found if not is_loopback(address)),
        LOOPBACK,
    ]
    if is_loopback(candidates[0]):
        warn(
            "this node tells the others to reach it on loopback, so only nodes on this machine can; "
            "give --local-addr to use another address"
        )
    return candidates[0]


def interface_of(address: str) -> str | None:
    if is_loopback(address):
        return "lo"
    return next((name for name, found in _addresses().items() if address in found), None)


def resolve(host: str) -> str | None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_local(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(_family(address)) as trial:
        trial.bind((address, 0))
        return True
    return False


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def names_loopback(host: str) -> bool:
    """Does not resolve `host`: Debian maps a machine's own name to loopback, which no user means by it."""
    with contextlib.suppress(ValueError):
        return is_loopback(host)
    return host == "localhost"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _addresses() -> dict[str, list[str]]:
    """The addresses of each interface that is up, IPv4 first, without link-local IPv6 ones."""
    stats = psutil.net_if_stats()
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and not entry.address.startswith("fe80:")
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name in stats and stats[name].isup
    }


def _route_to(endpoint: tuple[str, int] | None) -> list[str]:
    address = endpoint and resolve(endpoint[0])
    if endpoint and address and not is_loopback(address):
        # Connecting a datagram socket sends nothing.
        with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as trial:
            trial.connect((address, endpoint[1]))
            return [trial.getsockname()[0]]
    return []


def _default_interfaces() -> list[str]:
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    except OSError:
        return []
    return [route[0] for route in sorted(routes, key=lambda route: int(route[6])) if route[7] == "00000000"]
