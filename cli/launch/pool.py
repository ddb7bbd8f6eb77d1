"""Turns the flags of `outlast run` into the settings by which its nodes find each other."""

import argparse
from pathlib import Path

from ...daemon.settings import Pool
from ...ops.errors import UsageError

_TORCHRUNS_PORTS = {"static": 29500, "c10d": 29400}
_SECRET_BYTES = range(16, 4097)


def pool_of(options: argparse.Namespace, ranks: int) -> Pool:
    (least, most), conf = options.nnodes, options.rdzv_conf or {}
    divides, node_rank = options.world_size_divides, options.node_rank
    if options.standalone and most > 1:
        raise UsageError("--standalone is for one node.\nLeave it out, or leave --nnodes out.")
    if node_rank is not None and node_rank >= most:
        raise UsageError(f"--node-rank {node_rank} must be less than --nnodes, which is at most {most}.")
    if divides and (divides % ranks if most == 1 else ranks + least - 1 > divides):
        raise UsageError(
            f"--world-size-divides {divides} cannot be met with --nproc-per-node {ranks} "
            f"and --nnodes {least}:{most}."
        )
    endpoint = _endpoint(options) if most > 1 and options.run_url is None else None
    is_static = options.rdzv_backend == "static" and node_rank is not None
    return Pool(
        min_nodes=least,
        max_nodes=most,
        world_size_divides=divides,
        local_addr=options.local_addr,
        node_rank=node_rank,
        last_call_s=conf.get("last_call_timeout", Pool.last_call_s),
        endpoint=endpoint,
        is_host=conf.get("is_host", node_rank == 0 if is_static else None),
        join_timeout_s=conf.get("join_timeout", Pool.join_timeout_s),
        secret=_read_secret(options.secret_file) if options.secret_file and endpoint else b"",
    )


def ranks_port(options: argparse.Namespace, pool: Pool) -> int:
    """The ranks' MASTER_PORT, or 0 for any free port. With several nodes, the agents use the given port."""
    if pool.max_nodes > 1:
        return 0
    if options.master_port is not None:
        return options.master_port
    is_static = options.rdzv_backend == "static" and not options.standalone
    return (options.rdzv_endpoint[1] or 0) if is_static and options.rdzv_endpoint else 0


def _endpoint(options: argparse.Namespace) -> tuple[str, int] | None:
    if options.rdzv_endpoint:
        host, port = options.rdzv_endpoint
    elif options.master_addr:
        host, port = options.master_addr, options.master_port
    else:
        return None
    if port == 0:
        raise UsageError("the coordinator's port is 0, so the other nodes could not find it.\nName a port.")
    return host, port or _TORCHRUNS_PORTS[options.rdzv_backend]


def _read_secret(path: Path) -> bytes:
    advice = "Make one with `openssl rand -hex 32 > FILE`, and copy it to every node."
    try:
        with path.open("rb") as file:
            content = file.read(_SECRET_BYTES.stop)
    except OSError as error:
        raise UsageError(f"cannot read --secret-file {path}: {error.strerror}.\n{advice}") from None
    if len(content) not in _SECRET_BYTES or len(content.strip()) not in _SECRET_BYTES:
        raise UsageError(
            f"--secret-file {path} must hold {_SECRET_BYTES[0]} to {_SECRET_BYTES[-1]} bytes.\n{advice}"
        )
    return content.strip()
