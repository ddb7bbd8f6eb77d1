"""What every node of a job must have in common, because any of them may train or coordinate."""

import contextlib
import importlib.machinery
import importlib.metadata
import os
import sys
from pathlib import Path

import xxhash

from ..settings import Command, Settings
from .protocol import PROTOCOL_VERSION


def traits_of(settings: Settings) -> dict[str, str]:
    pool, rules = settings.pool, settings.rules
    traits = {
        "Outlast": importlib.metadata.version("outlast"),
        "Outlast's protocol": PROTOCOL_VERSION,
        "torch": importlib.metadata.version("torch"),
        "script": settings.command.name,
        "script's checksum": _checksum_of(settings.command),
        "--nnodes": f"{pool.min_nodes}:{pool.max_nodes}",
        "--world-size-divides": pool.world_size_divides,
        "--heartbeat-timeout": settings.timeouts.heartbeat_s,
        "--max-restarts": rules.max_restarts,
        "--keep-last": rules.retention.keep_last,
        "--keep-every": rules.retention.keep_every,
        "--protect": settings.protect,
        "--save-every": settings.save_every,
        "--save-interval": settings.save_interval_s,
        "--rdzv-id": settings.rendezvous_id,
    }
    return {name: "none" if value is None else str(value) for name, value in traits.items()}


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _checksum_of(command: Command) -> str | None:
    """The checksum of the file that is run, without what it imports."""
    with contextlib.suppress(OSError):
        if path := _module_file(command.target) if command.kind == "module" else _script_file(command):
            return xxhash.xxh3_64_hexdigest(Path(path).read_bytes())
    return None


def _script_file(command: Command) -> str | None:
    if command.kind == "program":
        return None
    return os.path.join(command.target, "__main__.py") if os.path.isdir(command.target) else command.target


def _module_file(name: str) -> str | None:
    # Not importlib.util.find_spec, which would import the parent packages.
    find, folders = importlib.machinery.PathFinder.find_spec, [os.getcwd(), *sys.path]
    for part in (*name.split("."), "__main__"):
        spec = find(part, folders)
        if not spec or spec.submodule_search_locations is None:
            return spec and spec.origin
        folders = list(spec.submodule_search_locations)
    return None
